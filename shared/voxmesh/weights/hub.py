"""Downloads from the Hugging Face hub. A source is `NAME`, or `NAME@REVISION` with a commit, a tag or a branch.

The hub's cache has a folder, called a snapshot, for each commit. Its record of the main branch moves whenever any
program downloads from a newer commit, which leaves the files that are on disk in an older snapshot.
"""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub  # the package imports its submodules at first use

from voxmesh.errors import StartupError

log = logging.getLogger(__name__)
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SMALL_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    INDEX,
)
METADATA_TIMEOUT_SECONDS = 10


def split_revision(source: str) -> tuple[str, str | None]:
    name, at_sign, revision = source.partition("@")
    if at_sign and not revision:
        raise StartupError(f"{source} lacks a commit, a tag or a branch after the @")
    return name, revision or None


def pinned(source: str, revision: str | None) -> str:
    """Return the source's repository at `revision`, or with None at its main branch."""
    repository, _ = split_revision(source)
    return f"{repository}@{revision}" if revision else repository


def hub_file(source: str, name: str) -> Path:
    return hub_folder(source, name) / name


def hub_folder(source: str, *names: str) -> Path:
    """Return one snapshot that holds all these files, and download those that it lacks, with a progress bar.

    If they cannot be downloaded and `source` has no revision, the newest snapshot that has them all is used.
    """
    repository, revision = split_revision(source)
    first, *others = names
    try:
        snapshot = _download(source, first).parents[first.count("/")]
        for name in others:
            _download(pinned(source, snapshot.name), name)
        return snapshot
    except StartupError as error:
        for snapshot in [] if revision else _snapshots(repository):
            if all((snapshot / name).is_file() for name in names):
                log.warning("%s, which is on disk, is used: %s", pinned(source, snapshot.name), error)
                return snapshot
        raise


def model_folder(source: str) -> Path:
    """Return a snapshot with a model's config and those of the `SMALL_FILES` that it has. Weights are not fetched.

    The commit is that of the cached config, so a restart asks nothing of the hub. `snapshot_download` cannot do this
    job: it needs the listing of a commit's files, which some mirrors of the hub do not serve.
    """
    repository, revision = split_revision(source)
    snapshot = hub_folder(source, "config.json")
    absent_path = snapshot.parent.parent / f"voxmesh-absent-{snapshot.name}.txt"
    absent = set(absent_path.read_text().split()) if absent_path.is_file() else set()
    unknown = [name for name in SMALL_FILES if name not in absent and not (snapshot / name).is_file()]
    # The first of equals wins, so another snapshot stands in only if it has more of the model.
    fullest = snapshot if revision else max([snapshot, *_snapshots(repository)], key=_completeness)
    if not unknown and _share_of_weights(snapshot) >= _share_of_weights(fullest):
        return snapshot
    with ThreadPoolExecutor(len(SMALL_FILES)) as pool:
        try:
            # With no unknown file, the request only tells whether the missing weights can be downloaded.
            on_hub = list(pool.map(lambda name: _hub_has(repository, name, snapshot.name), unknown or ["config.json"]))
        except Exception as error:
            name = pinned(source, fullest.name)
            log.warning("cannot check that %s is whole, so the files on disk are used: %s", name, first_line(error))
            return fullest
        missing = [name for name, exists in zip(unknown, on_hub, strict=False) if exists]
        list(pool.map(lambda name: _download(pinned(source, snapshot.name), name), missing))
    with suppress(OSError):  # a read-only cache
        absent_path.write_text("\n".join(sorted(absent | set(unknown) - set(missing))))
    return snapshot


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _download(source: str, name: str) -> Path:
    repository, revision = split_revision(source)
    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub raises its HTTP library's errors, and that library depends on its version
        raise StartupError(f"cannot download {name} from {source}: {first_line(error)}") from None


def _hub_has(repository: str, name: str, commit: str) -> bool:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=commit), timeout=METADATA_TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return False
        raise
    return True


def _snapshots(repository: str) -> list[Path]:
    """Return the repository's snapshots, with the one that was written last first."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return sorted(folder.glob("*"), key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)


def _share_of_weights(snapshot: Path) -> float:
    shards = {SINGLE}
    with suppress(OSError, ValueError, KeyError):  # Loading reports a damaged index.
        shards = set(json.loads((snapshot / INDEX).read_bytes())["weight_map"].values()) or shards
    return sum((snapshot / shard).is_file() for shard in shards) / len(shards)


def _completeness(snapshot: Path) -> tuple[bool, float, int]:
    num_small_files = sum((snapshot / name).is_file() for name in SMALL_FILES)
    return (snapshot / "config.json").is_file(), _share_of_weights(snapshot), num_small_files
