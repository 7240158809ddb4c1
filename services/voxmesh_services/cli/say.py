"""`voxmesh say`"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click
from tqdm import tqdm

from voxmesh.core.limits import (
    MAX_AUDIO_SECONDS,
    MAX_SPEECH_CHARACTERS,
    OUTPUT_RATE,
    check_size,
    check_voice_sample_bytes,
)
from voxmesh.core.settings import Stage
from voxmesh.core.text_files import decode_text
from voxmesh.errors import InvalidInput
from voxmesh.media.voice_sample import decode_voice_sample
from voxmesh.v1.types_pb2 import Event, VoiceSample
from voxmesh_services.cli.options import FILE, reply_options
from voxmesh_services.cli.replies import open_client, show_reply

MAX_BYTES = 4 * MAX_SPEECH_CHARACTERS
CHARACTERS_PER_SECOND = 15
PROGRESS_DELAY_SECONDS = 1
BAR = "{n:.0f} of about {total:.0f} s of speech |{bar}| [{elapsed}<{remaining}]"


@click.command()
@click.argument("text", required=False)
@click.option("--file", type=click.File("rb"), help="A text or Markdown file to speak.")
@click.option("--encoding", help="Of the file or standard input, such as cp1252.  [default: UTF-8, or its BOM's]")
@click.option("--speed", type=click.FloatRange(0.25, 4), help="2 takes half as long.")
@click.option("--language", help="The text's language, such as de, which picks a loaded voice; or auto.")
@click.option("--instructions", help="How to speak, for a model that takes that, such as Qwen3-TTS VoiceDesign.")
@click.option("--clone", type=FILE, help="A recording in whose voice to speak, for a model such as Qwen3-TTS Base.")
@click.option("--clone-transcript", help="What the recording says. With it, the clone follows it more closely.")
@click.option("--transcribe-clone", is_flag=True, help="Let the recogniser supply --clone-transcript.")
@click.option("--text-format", type=click.Choice(["markdown", "plain"]), help="plain turns Markdown off.")
@reply_options
def say(
    text: str | None, file: IO[bytes] | None, encoding: str | None, output: Path, server: str | None, **flags: Any
) -> None:
    """Speak a text, a --file, or with neither, standard input."""
    options = {name: flags.pop(name) for name in ("seed", "speed", "language", "instructions", "text_format")}
    clone = _voice_sample(flags.pop("clone"), flags.pop("clone_transcript"), flags.pop("transcribe_clone"), output)
    if text is not None and file:
        raise click.UsageError("give a text or --file, and not both")
    if text is None or text == "-":
        text = _read_text(file or sys.stdin.buffer, encoding)
    if not text.strip():
        raise InvalidInput("the text is blank")
    check_size("the text", len(text), MAX_SPEECH_CHARACTERS, "characters")
    stages: list[Stage] = ["encoder", "talker", "vocoder"] if clone and clone.transcribe else ["talker", "vocoder"]
    with open_client(server, stages, output, flags) as (client, voice):
        seconds = len(text) / CHARACTERS_PER_SECOND / (options["speed"] or 1)
        show_reply(_with_progress(client.speak(text, voice=voice, clone=clone, **options), seconds), output)


def _voice_sample(recording: Path | None, transcript: str | None, transcribe: bool, output: Path) -> VoiceSample | None:
    if recording is None:
        if transcript or transcribe:
            raise click.UsageError("--clone-transcript and --transcribe-clone need --clone")
        return None
    if transcript and transcribe:
        raise click.UsageError("give --clone-transcript or --transcribe-clone, and not both")
    if output.exists() and output.samefile(recording):
        raise click.UsageError(f"the speech would replace the recording in {output}; name another file with -o")
    check_voice_sample_bytes(recording.stat().st_size)
    audio = recording.read_bytes()
    decode_voice_sample(audio, MAX_AUDIO_SECONDS)  # This refuses a useless recording before a model is loaded.
    return VoiceSample(audio=audio, transcript=transcript or "", transcribe=transcribe)


def _read_text(file: IO[bytes], encoding: str | None = None) -> str:
    data = file.read(MAX_BYTES + 1)
    check_size("the text", len(data), MAX_BYTES, "bytes")
    try:
        text = decode_text(data, encoding)
    except LookupError:
        raise InvalidInput(f"--encoding {encoding!r} is unknown; try a name such as cp1252") from None
    except ValueError as error:
        raise InvalidInput(f"{error}; save the file as UTF-8, or name its --encoding, such as cp1252") from None
    if "\0" in text:
        raise InvalidInput("the file is not plain text")
    return text


def _with_progress(events: Iterator[Event], expected_seconds: float) -> Iterator[Event]:
    with tqdm(total=expected_seconds, bar_format=BAR, delay=PROGRESS_DELAY_SECONDS, disable=None, leave=False) as bar:
        for event in events:
            seconds = len(event.audio) / 2 / OUTPUT_RATE
            bar.total = max(bar.total, bar.n + seconds + 0.01)
            bar.update(seconds)
            yield event
