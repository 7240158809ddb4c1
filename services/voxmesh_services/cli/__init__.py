"""The `voxmesh` command. The subcommand NAME is the function NAME in the module NAME."""

import importlib
import signal
import sys
from typing import Any

import click

from voxmesh.errors import MeshError, StartupError

COMMANDS = ("bench", "chat", "compare", "doctor", "plan", "say", "serve", "stage", "status", "transcribe", "voices")


class LazyGroup(click.Group):
    """A command is imported on demand, so that none loads the libraries of the others."""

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


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="voxmesh")
def main() -> None:
    """A serving mesh for models that listen, think and speak."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with SIGINT ignored.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
