"""The flags that commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from voxmesh.core.device_defaults import EXTRA_LARGE_CARD
from voxmesh.core.settings import Settings

Command = Callable[..., Any]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
STAGE_ONLY = ("stages", "stream_port", "metrics_port")
SERVING = "host http_port grpc_port api_key mesh_secret tls_cert tls_key allowed_origins media_hosts max_conversations"
SERVING += " idle_seconds drain_seconds max_requests expected_listeners only wyoming_port turn_model"
SERVING += " api_keys allow_anonymous stun_server max_voices"
REPEATABLE = ("voice", "only", "stages", "replicas", "batch_rows", "devices", "media_hosts", "allowed_origins")
SERVER_HELP = "A running gateway: its gRPC address as HOST:PORT, or its URL."


def _setting_option(name: str, field: FieldInfo, shown_default: str | None) -> Callable[[Command], Command]:
    default = ",".join(field.default) if isinstance(field.default, list) else field.default
    if name in EXTRA_LARGE_CARD:
        default = f"{default}; on a large GPU, up to {EXTRA_LARGE_CARD[name]}"
    default = shown_default or default
    return click.option(
        "--" + name.replace("_", "-"),
        help=f"{field.description}  [default: {default}]" if default else field.description,
        multiple=name in REPEATABLE,
        is_flag=field.annotation is bool or None,
        default=None,
    )


def settings_options(*left_out: str, **shown_defaults: str) -> Callable[[Command], Command]:
    """Add a flag for each setting. Values stay strings here, and `Settings` checks them.

    `shown_defaults` are what the help says of settings for which the command has a default of its own.
    """

    def decorate(command: Command) -> Command:
        for name, field in reversed(Settings.model_fields.items()):
            if name not in left_out:
                command = _setting_option(name, field, shown_defaults.get(name))(command)
        config = click.option("--config", type=FILE, envvar="VOXMESH_CONFIG", help="A YAML file of these options.")
        return config(command)

    return decorate


def access_options(command: Command) -> Command:
    command = click.option("--api-key", help="The key of --server; by default VOXMESH_API_KEY.")(command)
    return click.option(
        "--tls-ca",
        type=FILE,
        envvar="VOXMESH_TLS_CA",
        help="The PEM authority that signed the certificate of --server.",
    )(command)


def mesh_options(*left_out: str, **shown_defaults: str) -> Callable[[Command], Command]:
    """Add the flags of a command that either starts a mesh or uses the one at --server."""

    def decorate(command: Command) -> Command:
        command = access_options(settings_options(*left_out, **shown_defaults)(command))
        server = click.option("--server", envvar="VOXMESH_SERVER", help=f"{SERVER_HELP} By default a mesh is started.")
        return server(command)

    return decorate


def reply_options(command: Command) -> Command:
    output = click.Path(dir_okay=False, writable=True, path_type=Path)
    for option in (
        mesh_options(*SERVING.split(), *STAGE_ONLY),
        click.option("--seed", type=click.IntRange(-(2**63), 2**63 - 1), help="Makes the reply repeatable."),
        click.option(
            "-o", "--output", type=output, default="reply.wav", show_default=True, help="Where speech is saved."
        ),
    ):
        command = option(command)
    return command
