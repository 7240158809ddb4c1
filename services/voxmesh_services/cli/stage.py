"""`voxmesh stage`"""

from typing import Any

import click

from voxmesh.core.settings import STAGES, load_settings
from voxmesh_services.cli.options import settings_options
from voxmesh_services.cli.replies import note
from voxmesh_services.cli.running import run_until_stopped
from voxmesh_services.launch.entry import run_alone
from voxmesh_services.launch.launcher import Launcher


@click.command()
@click.argument("name")
@click.argument("model", required=False)
@settings_options("model", "replicas", "only")
def stage(name: str, **flags: Any) -> None:
    """Run one of gateway, encoder, thinker, talker and vocoder.

    Several stages, as talker,vocoder, share this machine's cores or GPU, and take consecutive ports.
    """
    settings = load_settings(**flags)
    if name in ("gateway", *STAGES):
        run_alone(name, settings)
    names = name.split(",")
    stages = [known for wanted in names for known in STAGES if known == wanted]
    if len(stages) < len(names):
        raise click.UsageError(f"NAME is gateway, or one or more of {','.join(STAGES)}; got {name!r}")
    run_until_stopped(Launcher(settings, stages, gateway=False), settings, lambda _: note("ready"))
