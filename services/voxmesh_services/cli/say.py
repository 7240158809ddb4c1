"""`voxmesh say`"""

from pathlib import Path
from typing import Any

import click

from voxmesh.errors import InvalidInput
from voxmesh_services.cli.options import reply_options
from voxmesh_services.cli.replies import open_client, show_reply


@click.command()
@click.argument("text")
@reply_options
def say(text: str, output: Path, server: str | None, seed: int | None, **flags: Any) -> None:
    """Speak a text."""
    if not text.strip():
        raise InvalidInput("the text is blank")
    with open_client(server, ("talker", "vocoder"), output, flags) as (client, voice):
        show_reply(client.speak(text, voice=voice, seed=seed), output)
