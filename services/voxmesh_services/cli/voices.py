"""`voxmesh voices`"""

from pathlib import Path

import click

from voxmesh.registry import BY_MODEL_TYPE
from voxmesh_services.cli.options import SERVER_HELP, access_options
from voxmesh_services.cli.replies import connect


@click.command()
@click.option("--server", envvar="VOXMESH_SERVER", help=SERVER_HELP)
@access_options
def voices(server: str | None, api_key: str | None, tls_ca: Path | None) -> None:
    """List the voices that --voice takes, or those of a running mesh."""
    row = "{:<44}{:<12}{}".format
    if server:
        with connect(server, api_key, tls_ca) as client:
            mesh = client.status()
        model = next((replica.model for replica in mesh.stages if replica.stage == "talker"), "")
        rows = [row(name, mesh.voice_languages.get(name, ""), model) for name in mesh.voices]
    else:
        rows = [row(*voice, model.name) for model in BY_MODEL_TYPE.values() for voice in model.list_voices().items()]
    click.echo("\n".join([row("VOICE", "LANGUAGE", "MODEL"), *rows]))
