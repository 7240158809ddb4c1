"""`voxmesh status`"""

import sys
from pathlib import Path

import click

from voxmesh.client import DEFAULT_ADDRESS
from voxmesh_services.cli.options import SERVER_HELP, access_options
from voxmesh_services.cli.replies import connect


@click.command()
@click.option("--server", envvar="VOXMESH_SERVER", default=DEFAULT_ADDRESS, show_default=True, help=SERVER_HELP)
@access_options
def status(server: str, api_key: str | None, tls_ca: Path | None) -> None:
    """Show the state of a running mesh. Exits with 1 unless every replica serves."""
    with connect(server, api_key, tls_ca) as client:
        mesh = client.status()
    row = "{:<9}{:<23}{:<9}{:<9}{:<8}{:<15}{}".format
    click.echo(row("STAGE", "ADDRESS", "PID", "SERVING", "ACTIVE", "LARGEST BATCH", "MODEL"))
    for replica in mesh.stages:
        serving = "yes" if replica.serving else "no"
        state = "draining" if replica.draining else serving
        load = replica.active, replica.largest_batch
        click.echo(row(replica.stage, replica.address, replica.pid, state, *load, replica.model))
        if num_failures := replica.gauges.get("upstream_failures_in_a_row"):
            click.echo(f"  its server is failing; requests in a row: {num_failures}")
    if mesh.turn_model.error:
        click.echo(f"turns end by silence, since the turn model cannot be loaded: {mesh.turn_model.error}")
    click.echo(f"voices: {', '.join(mesh.voices)}")
    sys.exit(0 if all(replica.serving for replica in mesh.stages) else 1)
