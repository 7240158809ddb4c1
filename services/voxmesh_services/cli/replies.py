"""Connecting to a mesh and showing its reply, for the commands that call one."""

import json
import os
import re
import ssl
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from voxmesh.client import Client
from voxmesh.core.device_defaults import with_defaults
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Stage, load_settings
from voxmesh.errors import InvalidInput, MeshError, Unauthenticated, Unavailable
from voxmesh.media.formats import Format, encode_file
from voxmesh.registry import plan_mesh
from voxmesh.v1.gateway_pb2 import MeshStatus
from voxmesh.v1.types_pb2 import Event, SkippedText
from voxmesh_services.host.addresses import join_address
from voxmesh_services.launch.launcher import Launcher

MAX_QUOTED_CHARACTERS = 80
EXTENSIONS: dict[str, Format] = {
    "": "wav",  # A path such as /dev/stdout has no extension.
    ".wav": "wav",
    ".mp3": "mp3",
    ".flac": "flac",
    ".ogg": "opus",
    ".opus": "opus",
    ".aac": "aac",
    ".m4a": "aac",
    ".pcm": "pcm",
}


def _grpc_address(url: urllib.parse.SplitResult, api_key: str, tls_ca: Path | None) -> str:
    """Ask the HTTP API at `url` for its gRPC port."""
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{url.scheme}://{url.netloc}/v1/status", headers=headers)
    with urllib.request.urlopen(request, timeout=10, context=ssl.create_default_context(cafile=tls_ca)) as response:
        return join_address(url.hostname or "", json.load(response)["grpc_port"])


def connect(server: str, api_key: str | None, tls_ca: Path | None) -> Client:
    api_key = (api_key or os.environ.get("VOXMESH_API_KEY", "")).strip()
    url = urllib.parse.urlsplit(server if "://" in server else "")
    try:
        address = _grpc_address(url, api_key, tls_ca) if url.scheme in ("http", "https") else server
        client = Client(address, api_key, tls_ca or url.scheme == "https")
        client.status()
        return client
    except (MeshError, OSError, ValueError, KeyError) as error:
        if isinstance(error, Unauthenticated) or getattr(error, "code", None) == 401:
            raise Unauthenticated(f"the mesh at {server} wants its --api-key") from None
        raise Unavailable(f"no mesh answers at {server} ({error!s:.120}); give its gRPC address or its URL") from None


def voice_name(source: str) -> str:
    """Requests name a voice without its file's folder and extension, and without its revision."""
    name, num_extensions = re.subn(r"\.(onnx|bin)\b", "", Path(source).name)
    return name if num_extensions or Path(source).exists() else Path(re.sub(r"@[^#]*", "", source)).name


@contextmanager
def open_client(server: str | None, stages: Sequence[Stage], output: Path, flags: Any) -> Iterator[tuple[Client, str]]:
    """Yield a client of `server` or of a new mesh of just these stages, and the voice that --voice asks for."""
    if not output.parent.is_dir():
        raise click.UsageError(f"cannot write {output}: there is no folder {output.parent}")
    _format_of(output)
    source = flags["voice"][0] if flags["voice"] else ""
    with open_mesh(server, stages, flags) as client:
        yield client, _requested_voice(source, client.status()) if source else ""


def _requested_voice(source: str, status: MeshStatus) -> str:
    """A --voice that names the talker's whole model asks for that model's first voice."""
    if source in status.voices:  # the name of a stored voice may look like a path or a list
        return source
    source = source.partition(",")[0]
    name = voice_name(source)
    models = {voice_name(replica.model) for replica in status.stages if replica.stage == "talker"}
    return "" if name in models and name not in status.voices else name


@contextmanager
def open_mesh(
    server: str | None, stages: Sequence[Stage] | None, flags: Any, defaults: Mapping[str, Any] = {}, **fixed: Any
) -> Iterator[Client]:
    """Without `stages`, a new mesh has those that its settings ask for.

    `defaults` are the command's own, for settings that the user has not set. `fixed` are settings that have no flag.
    """
    api_key = flags.pop("api_key")
    tls_ca = flags.pop("tls_ca")
    if server and (unused := [name for name, value in flags.items() if value and name not in ("voice", "config")]):
        raise click.UsageError(f"--{unused[0].replace('_', '-')} sets up a new mesh, so it cannot go with --server")
    with ExitStack() as stack:
        if server is None:
            private = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0, "tls_cert": "", "tls_key": ""}
            settings = with_defaults(load_settings(**flags, **fixed), defaults)
            settings = settings.with_own_key().model_copy(update=private)
            settings.log_level = settings.log_level or "warning"
            api_key = settings.api_key
            tls_ca = None
            stages = stages or list(plan_mesh(settings))
            note(f"starting the gateway, {', '.join(stages)} ...")
            server = stack.enter_context(Launcher(settings, stages)).grpc_address
        yield stack.enter_context(connect(server, api_key, tls_ca))


def show_reply(events: Iterator[Event], output: Path) -> None:
    """Print the text as it comes, and save the speech, even if an error cuts it short."""
    started_at = time.monotonic()
    first_audio_seconds = 0.0
    pcm = bytearray()
    printed = False
    skipped: list[SkippedText] = []
    try:
        for event in events:
            if event.HasField("heard"):
                note(f"heard: {event.heard}")
            elif event.text:
                click.echo(event.text, nl=False)
                printed = True
            elif event.audio:
                first_audio_seconds = first_audio_seconds or time.monotonic() - started_at
                pcm += event.audio
            elif event.HasField("skipped"):
                skipped.append(event.skipped)
            for piece in event.finish.unreadable:
                note(f"not heard, since the audio is damaged: {piece.start_seconds:.1f} to {piece.end_seconds:.1f} s")
    finally:
        if printed:
            click.echo()
        if pcm:
            _save(output, bytes(pcm))
            seconds = len(pcm) / 2 / OUTPUT_RATE
            note(f"first audio after {first_audio_seconds * 1000:.0f} ms; {seconds:.1f} s of speech in {output}")
        _note_skipped(skipped)
    if skipped and not any(pcm):
        raise InvalidInput("none of the text was spoken")


def _note_skipped(skipped: Sequence[SkippedText]) -> None:
    """Write one line for each cause, with the start of its text."""
    texts_by_cause = defaultdict(list)
    for part in skipped:
        cause = f"no voice reads {' or '.join(part.scripts)} script" if part.scripts else "it is code or markup"
        texts_by_cause[cause].append(part.text)
    for cause, texts in texts_by_cause.items():
        text = " ".join("".join(texts).split())
        click.echo(f"not spoken, since {cause}: {text[:MAX_QUOTED_CHARACTERS]!r} ({len(text):,} characters)", err=True)


def _format_of(output: Path) -> Format:
    if (name := EXTENSIONS.get(output.suffix.lower())) is None:
        raise click.UsageError(f"cannot write {output}: its extension must be one of {' '.join(EXTENSIONS).strip()}")
    return name


def _save(output: Path, pcm: bytes) -> None:
    output.write_bytes(encode_file(_format_of(output), pcm, output.suffix.lower() == ".m4a"))


def note(text: str) -> None:
    click.secho(text, err=True, dim=True)
