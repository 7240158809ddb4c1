"""The `voxmesh` command. Each subcommand is the function of its name in the file of its name."""

import importlib
import signal
import sys
from typing import Any

import click

from voxmesh.errors import MeshError, StartupError

COMMANDS = ("bench", "chat", "compare", "doctor", "plan", "say", "serve", "stage", "status", "transcribe", "voices")


class Commands(click.Group):
    """A command is imported on demand, so that none pays for another's libraries."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{name}"), name)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (MeshError, StartupError, OSError, UnicodeError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="voxmesh")
def main() -> None:
    """A serving mesh for models that listen, think and speak."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
