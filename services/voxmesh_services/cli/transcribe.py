"""`voxmesh transcribe`"""

import json
import os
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
from voxmesh.transcripts.speakers import has_several_speakers, to_dialogue
from voxmesh.transcripts.subtitles import to_srt, to_vtt
from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh_services.cli.options import mesh_options
from voxmesh_services.cli.replies import open_mesh
from voxmesh_services.gateway.api.transcriptions.verbose_json import losses_json, verbose_json

# Nobody waits for a first word here, so the default is the recogniser of all languages with the fewest errors.
DEFAULT_RECOGNIZER = "openai/whisper-large-v3-turbo"
DEFAULT_TRANSLATOR = "openai/whisper-small"  # The turbo model was not trained to translate.
FILES_AT_ONCE = 8
RECOGNIZER_SETTINGS = ("model", "ears", "device", "dtype", "quantize", "cpu_isa", "threads", "replicas", "log_level")
SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
LOSSES = {"unreadable": "the audio is damaged and was not heard", "cut_short": "the text met the token limit"}
BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
OTHER_SETTINGS = [name for name in Settings.model_fields if name not in RECOGNIZER_SETTINGS]


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=click.Path(readable=False, path_type=Path))
@click.option(
    "--format",
    "output_format",
    type=click.Choice(list(SUFFIXES)),
    default="text",
    show_default=True,
    help="What to write.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Save each transcript here, under its file's name. By default they are printed.",
)
@click.option("--overwrite", is_flag=True, help="Replace transcripts that are in that folder already.")
@click.option("--language", default="", help="An ISO 639-1 code such as en. By default it is detected.")
@click.option("--languages", default="", metavar="CODES", help="Detect only these languages, as in en,de,fr.")
@click.option(
    "--track",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="The sound track to hear, counted from 1. By default it is the one that the file marks as its default.",
)
@click.option("--prompt", default="", help="Text in the style and spelling that the transcript should have.")
@click.option("--translate", is_flag=True, help="Write English, whatever is spoken.")
@mesh_options(*OTHER_SETTINGS, ears=f"{DEFAULT_RECOGNIZER}; with --translate, {DEFAULT_TRANSLATOR}")
def transcribe(
    files: Sequence[Path], output_format: str, output: Path | None, overwrite: bool, server: str | None, **flags: Any
) -> None:
    """Write transcripts or subtitles for audio and video files."""
    options = {name: flags.pop(name) for name in ("language", "prompt", "translate", "track")}
    options["language"] = _without_region(options["language"])
    options["languages"] = [_without_region(tag) for tag in flags.pop("languages").replace(",", " ").split()]
    files = list(dict.fromkeys(files))
    output_paths = _output_paths(files, output, SUFFIXES[output_format]) if output else {}
    num_files = len(files)
    kept = {} if overwrite else {file: path for file, path in output_paths.items() if os.path.lexists(path)}
    for file, path in kept.items():
        click.echo(f"{_printable(file)}: {_printable(path)} exists; --overwrite replaces it", err=True)
    files = [file for file in files if file not in kept]
    if not files:
        raise click.ClickException("nothing was transcribed")
    num_failed = len(kept)
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    defaults = {"ears": DEFAULT_TRANSLATOR if options["translate"] else DEFAULT_RECOGNIZER}
    with open_mesh(server, None, flags, defaults, only=["transcription"]) as client, FileProgress(files) as progress:
        try:
            futures = [pool.submit(_transcribe_file, client, file, options, progress) for file in files]
            for file, future in zip(files, futures, strict=True):
                try:
                    transcription = future.result()
                    text = _render(transcription, output_format, options["translate"], file)
                    if output:
                        with output_paths[file].open("w" if overwrite else "x", encoding="utf-8") as saved:
                            saved.write(text)
                    else:
                        needs_heading = len(files) > 1 and output_format != "json"
                        tqdm.write(f"==> {_printable(file)} <==\n{text}" if needs_heading else text, sys.stdout, end="")
                    for warning in _warnings(transcription):
                        tqdm.write(f"{_printable(file)}: {warning}", sys.stderr)
                except (MeshError, OSError) as error:
                    tqdm.write(f"{_printable(file)}: {getattr(error, 'strerror', None) or error}", sys.stderr)
                    num_failed += 1
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    if num_failed:
        raise click.ClickException(f"{num_failed} of {num_files} files were not transcribed")


class FileProgress:
    """Each file is an equal part of the bar, since its length is unknown until its transcription starts."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._fractions_done = dict.fromkeys(files, 0.0)
        self._bar = tqdm(total=len(files), bar_format=BAR, smoothing=0, disable=None)

    def __enter__(self) -> "FileProgress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, file: Path, fraction_done: float) -> None:
        self._fractions_done[file] = fraction_done
        fractions = list(self._fractions_done.values())
        self._bar.n = sum(fractions)
        self._bar.set_description_str(f"{fractions.count(1)} of {len(fractions)} files")


def _transcribe_file(client: Client, file: Path, options: dict[str, Any], progress: FileProgress) -> Transcription:
    parts = []
    try:
        for part in client.transcribe_stream(file, batch=True, **options):
            parts.append(part)
            progress.show(file, 0.99 * part.heard_seconds / (part.total_seconds or 1))
    finally:
        progress.show(file, 1)
    return join_transcription(parts)


def _render(transcription: Transcription, output_format: str, translated: bool, file: Path) -> str:
    if output_format == "json":
        body = {"file": _printable(file)} | verbose_json(transcription, ["segment", "word"], translated)
        return json.dumps(body | losses_json(transcription), ensure_ascii=False) + "\n"
    segments = transcription.segments
    label_speakers = has_several_speakers(segments)
    if output_format == "text":
        return (to_dialogue(segments) if label_speakers else transcription.text) + "\n"
    return (to_srt if output_format == "srt" else to_vtt)(segments, label_speakers)


def _warnings(transcription: Transcription) -> list[str]:
    warnings = [f"this recogniser takes no {name}, so it was ignored" for name in transcription.ignored]
    for name, pieces in losses_json(transcription).items():
        warnings += [f"from {piece['start']:.2f} to {piece['end']:.2f} s, {LOSSES[name]}" for piece in pieces]
    return warnings


def _without_region(language_tag: str) -> str:
    return language_tag.partition("-")[0].lower()


def _printable(file: Path) -> str:
    return click.format_filename(file)


def _output_paths(files: Sequence[Path], folder: Path, suffix: str) -> dict[Path, Path]:
    """Name each transcript: talk.mp3 gives talk.srt, or talk.mp3.srt if there is a talk.wav too."""
    stems = Counter(file.stem.casefold() for file in files)
    output_paths = {}
    owners: dict[str, Path] = {}
    for file in files:
        name = (file.stem if stems[file.stem.casefold()] == 1 else file.name) + suffix
        if (other := owners.setdefault(name.casefold(), file)) != file:
            raise click.UsageError(
                f"{_printable(other)} and {_printable(file)} would both be saved as {_printable(folder / name)}"
            )
        output_paths[file] = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    return output_paths
