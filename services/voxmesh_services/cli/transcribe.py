"""`voxmesh transcribe`"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from voxmesh.client import Client, join_transcription
from voxmesh.core.settings import Settings
from voxmesh.errors import MeshError
from voxmesh.transcripts.subtitles import to_srt, to_vtt
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh_services.cli.options import mesh_options
from voxmesh_services.cli.replies import open_mesh
from voxmesh_services.gateway.api.verbose_json import verbose_json

FILES_AT_ONCE = 8
EARS_SETTINGS = ("model", "ears", "device", "dtype", "quantize", "cpu_isa", "threads", "replicas", "log_level")
SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
NOT_FOR_EARS = [name for name in Settings.model_fields if name not in EARS_SETTINGS]


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=click.Path(readable=False, path_type=Path))
@click.option("--format", "form", type=click.Choice(list(SUFFIXES)), default="text", show_default=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Save each transcript here, under its file's name. By default they are printed.",
)
@click.option("--language", default="", help="An ISO 639-1 code such as en. By default it is detected.")
@click.option("--prompt", default="", help="Text in the style and spelling that the transcript should have.")
@click.option("--translate", is_flag=True, help="Write English, whatever is spoken.")
@mesh_options(*NOT_FOR_EARS)
def transcribe(files: Sequence[Path], form: str, output: Path | None, server: str | None, **flags: Any) -> None:
    """Write transcripts or subtitles for audio and video files."""
    options = {name: flags.pop(name) for name in ("language", "prompt", "translate")}
    options["language"] = options["language"].partition("-")[0].lower()
    options["timestamps"] = "" if form == "text" else "segment"
    files = list(dict.fromkeys(files))
    targets = _targets(files, output, SUFFIXES[form]) if output else {}
    num_failed = 0
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    with open_mesh(server, None, flags, only=["transcription"]) as client, Progress(files) as progress:
        try:
            runs = [pool.submit(_transcribe_file, client, file, options, progress) for file in files]
            for file, run in zip(files, runs, strict=True):
                try:
                    whole = run.result()
                    text = _render(whole, form, options["translate"], file)
                    if output:
                        targets[file].write_text(text, "utf-8")
                    else:
                        is_named = len(files) > 1 and form != "json"
                        tqdm.write(f"==> {_shown(file)} <==\n{text}" if is_named else text, sys.stdout, end="")
                    for name in whole.ignored:
                        tqdm.write(f"{_shown(file)}: this recogniser takes no {name}, so it was ignored", sys.stderr)
                except (MeshError, OSError) as error:
                    tqdm.write(f"{_shown(file)}: {getattr(error, 'strerror', None) or error}", sys.stderr)
                    num_failed += 1
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    if num_failed:
        raise click.ClickException(f"{num_failed} of {len(files)} files could not be transcribed")


class Progress:
    """Each file counts as one, since its length is known only once it is begun."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._shares = dict.fromkeys(files, 0.0)
        self._bar = tqdm(total=len(files), bar_format=BAR, smoothing=0, disable=None)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, file: Path, share: float) -> None:
        self._shares[file] = share
        shares = list(self._shares.values())
        self._bar.n = sum(shares)
        self._bar.set_description_str(f"{shares.count(1)} of {len(shares)} files")


def _transcribe_file(client: Client, file: Path, options: dict[str, Any], progress: Progress) -> Transcription:
    parts = []
    try:
        for part in client.transcribe_stream(file, batch=True, **options):
            parts.append(part)
            progress.show(file, 0.99 * part.heard_seconds / (part.total_seconds or 1))
    finally:
        progress.show(file, 1)
    return join_transcription(parts)


def _render(whole: Transcription, form: str, translated: bool, file: Path) -> str:
    if form == "json":
        body = {"file": _shown(file)} | verbose_json(whole, ["segment", "word"], translated)
        return json.dumps(body, ensure_ascii=False) + "\n"
    if form == "text":
        return whole.text + "\n"
    return to_srt(whole.segments) if form == "srt" else to_vtt(whole.segments)


def _shown(file: Path) -> str:
    return click.format_filename(file)


def _targets(files: Sequence[Path], folder: Path, suffix: str) -> dict[Path, Path]:
    """talk.mp3 gives talk.srt, or talk.mp3.srt if there is a talk.wav too."""
    stems = Counter(file.stem.casefold() for file in files)
    targets = {}
    owners: dict[str, Path] = {}
    for file in files:
        name = (file.stem if stems[file.stem.casefold()] == 1 else file.name) + suffix
        if (other := owners.setdefault(name.casefold(), file)) != file:
            raise click.UsageError(f"{_shown(other)} and {_shown(file)} would both be saved as {_shown(folder / name)}")
        targets[file] = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    return targets
