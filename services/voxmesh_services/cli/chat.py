"""`voxmesh chat`"""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from voxmesh.core.settings import Stage
from voxmesh_services.cli.options import FILE, reply_options
from voxmesh_services.cli.replies import open_client, show_reply


@click.command()
@click.argument("text", default="")
@click.option("--audio", type=FILE, help="A spoken question, in any common format.")
@click.option("--image", type=FILE, help="A picture, for a model that sees.")
@click.option("--video", type=FILE, help="A video, for a model that sees.")
@click.option("--use-audio-in-video", is_flag=True, help="Let the model hear the video too.")
@click.option("--system", help="A system prompt.")
@click.option("--text-only", is_flag=True, help="Do not speak the reply.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The most tokens in the reply.")
@click.option("--temperature", type=float, help="0 is greedy.")
@reply_options
def chat(text: str, output: Path, server: str | None, system: str | None, **flags: Any) -> None:
    """Get one reply, as text and speech."""
    request = {
        name: flags.pop(name)
        for name in ("audio", "image", "video", "use_audio_in_video", "text_only", "max_tokens", "temperature", "seed")
    }
    media = request["audio"] or request["image"] or request["video"]
    if not (text.strip() or media):
        raise click.UsageError("give a text that is not blank, or --audio")
    is_default_output = click.get_current_context().get_parameter_source("output") is ParameterSource.DEFAULT
    is_input = request["audio"] and output.exists() and output.samefile(request["audio"])
    if is_default_output and is_input and not request["text_only"]:
        raise click.UsageError(f"the reply would replace the question in {output}; name its file with -o")
    messages = [{"role": "system", "content": system}] if system else []
    stages: list[Stage] = ["encoder", "thinker"] if media else ["thinker"]
    if not request["text_only"]:
        stages += ["talker", "vocoder"]
    with open_client(server, stages, output, flags) as (client, voice):
        show_reply(client.chat([*messages, {"role": "user", "content": text}], voice=voice, **request), output)
