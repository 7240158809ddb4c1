"""`voxmesh serve`"""

import time
from typing import Any

import click

from voxmesh.core.settings import load_settings
from voxmesh_services.cli.options import STAGE_ONLY, settings_options
from voxmesh_services.cli.running import run_until_stopped
from voxmesh_services.launch.launcher import Launcher


@click.command()
@click.argument("model", required=False)
@settings_options("model", *STAGE_ONLY)
def serve(**flags: Any) -> None:
    """Run a mesh, one process per stage.

    MODEL is `cascade` (the default), a hub name or a folder. A model that only speaks, such as Qwen3-TTS, is served
    alone. --ears adds a recogniser to it, and --thinker or --thinker-url the whole cascade.
    """
    settings = load_settings(**flags)
    started_at = time.monotonic()

    def announce(mesh: Launcher) -> None:
        wyoming = f"Wyoming {mesh.wyoming_address}, " if mesh.wyoming_address else ""
        seconds = time.monotonic() - started_at
        click.echo(f"ready in {seconds:.1f} s: {mesh.http_url}, {wyoming}gRPC {mesh.grpc_address}")

    run_until_stopped(Launcher(settings), settings, announce)
