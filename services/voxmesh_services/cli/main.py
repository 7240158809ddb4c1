"""The `voxmesh` command."""

import json
import os
import signal
import ssl
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from voxmesh.client import DEFAULT_ADDRESS, Client, save_wav
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import STAGES, Settings, Stage, load_settings
from voxmesh.errors import InvalidInput, MeshError, StartupError, Unauthenticated, Unavailable
from voxmesh.v1.types_pb2 import Event
from voxmesh_services.host.monitoring import set_up_logs
from voxmesh_services.host.rpc import join_address
from voxmesh_services.host.supervision import Parent, Supervisor, run_service
from voxmesh_services.launch.launcher import Launcher

Command = Callable[..., Any]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
STAGE_ONLY = ("stages", "stream_port", "metrics_port")
SERVING = "host http_port grpc_port api_key mesh_secret tls_cert tls_key allowed_origins media_hosts max_conversations"
SERVING += " idle_seconds drain_seconds max_requests"
REPEATABLE = ("voice", "stages", "replicas", "batch_rows", "devices", "media_hosts", "allowed_origins")
SERVER_HELP = "A running gateway: its gRPC address as HOST:PORT, or its URL."


def settings_options(*left_out: str) -> Callable[[Command], Command]:
    """A flag for each setting. Values stay strings here, and `Settings` checks them."""

    def decorate(command: Command) -> Command:
        for name, field in reversed(Settings.model_fields.items()):
            if name not in left_out:
                default = ",".join(field.default) if isinstance(field.default, list) else field.default
                text = f"{field.description}" + (f"  [default: {default}]" if default else "")
                flag = "--" + name.replace("_", "-")
                switch = field.annotation is bool
                option = click.option(
                    flag, help=text, multiple=name in REPEATABLE, is_flag=switch or None, default=None
                )
                command = option(command)
        return click.option("--config", type=FILE, envvar="VOXMESH_CONFIG", help="A YAML file of these options.")(
            command
        )

    return decorate


def access_options(command: Command) -> Command:
    command = click.option("--api-key", help="The key of --server; by default VOXMESH_API_KEY.")(command)
    return click.option(
        "--tls-ca",
        type=FILE,
        envvar="VOXMESH_TLS_CA",
        help="The PEM authority that signed the certificate of --server.",
    )(command)


def reply_options(command: Command) -> Command:
    output = click.Path(dir_okay=False, writable=True, path_type=Path)
    for option in (
        settings_options(*SERVING.split(), *STAGE_ONLY),
        access_options,
        click.option("--seed", type=click.IntRange(-(2**63), 2**63 - 1), help="Makes the reply repeatable."),
        click.option("--server", envvar="VOXMESH_SERVER", help=f"{SERVER_HELP} By default a mesh is started."),
        click.option(
            "-o", "--output", type=output, default="reply.wav", show_default=True, help="Where speech is saved."
        ),
    ):
        command = option(command)
    return command


class Commands(click.Group):
    """`bench` is imported on demand, since every stage's process starts through this module."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted([*self.commands, "bench"])

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name == "bench":
            from voxmesh_services.cli.bench import bench

            return bench
        return super().get_command(context, name)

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


@main.command()
@click.argument("model", required=False)
@settings_options("model", *STAGE_ONLY)
def serve(**flags: Any) -> None:
    """Run a mesh, one process per stage.

    MODEL is `cascade` (the default), a hub name or a folder.
    """
    settings, started_at = load_settings(**flags), time.monotonic()

    def announce(mesh: Launcher) -> None:
        click.echo(f"ready in {time.monotonic() - started_at:.1f} s: {mesh.http_url}, gRPC {mesh.grpc_address}")

    _keep(Launcher(settings), settings, announce)


def _keep(launcher: Launcher, settings: Settings, announce: Callable[[Launcher], None]) -> None:
    """Until Ctrl-C, which stops it at once, or SIGTERM, which drains it."""
    set_up_logs("launcher", settings)
    with suppress(KeyboardInterrupt), launcher:
        try:
            announce(launcher)
            while True:
                time.sleep(3600)
        except SystemExit:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            launcher.drain()


@main.command()
@click.argument("name")
@click.argument("model", required=False)
@click.option("--supervised", is_flag=True, hidden=True)
@settings_options("model", "replicas")
def stage(name: str, supervised: bool, **flags: Any) -> None:
    """Run one of gateway, encoder, thinker, talker and vocoder.

    Several stages, as talker,vocoder, share this machine's cores or GPU, and take consecutive ports.
    """
    if supervised:
        parent = Parent()
        run_service(name, parent.settings, parent)
    settings, names = load_settings(**flags), name.split(",")
    if name in ("gateway", *STAGES):
        run_service(name, settings, Supervisor())
    if len(stages := [own for wanted in names for own in STAGES if own == wanted]) < len(names):
        raise click.UsageError(f"NAME is gateway, or one or more of {','.join(STAGES)}; got {name!r}")
    _keep(Launcher(settings, stages, gateway=False), settings, lambda _: _note("ready"))


@main.command()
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
    messages = [{"role": "system", "content": system}] if system else []
    stages = STAGES[0 if media else 1 : 2 if request["text_only"] else None]
    with _client(server, stages, output, flags) as (client, voice):
        _show(client.chat([*messages, {"role": "user", "content": text}], voice=voice, **request), output)


@main.command()
@click.argument("text")
@reply_options
def say(text: str, output: Path, server: str | None, seed: int | None, **flags: Any) -> None:
    """Speak a text."""
    if not text.strip():
        raise InvalidInput("the text is blank")
    with _client(server, ("talker", "vocoder"), output, flags) as (client, voice):
        _show(client.speak(text, voice=voice, seed=seed), output)


@main.command()
@click.option("--server", envvar="VOXMESH_SERVER", default=DEFAULT_ADDRESS, show_default=True, help=SERVER_HELP)
@access_options
def status(server: str, api_key: str | None, tls_ca: Path | None) -> None:
    """Show the state of a running mesh. Exits with 1 unless every replica serves."""
    with _connect(server, api_key, tls_ca) as client:
        mesh = client.status()
    row = "{:<9}{:<23}{:<9}{:<9}{:<8}{:<15}{}".format
    click.echo(row("STAGE", "ADDRESS", "PID", "SERVING", "ACTIVE", "LARGEST BATCH", "MODEL"))
    for r in mesh.stages:
        click.echo(
            row(
                r.stage,
                r.address,
                r.pid,
                "draining" if r.draining else "yes" if r.serving else "no",
                r.active,
                r.largest_batch,
                r.model,
            )
        )
    click.echo(f"voices: {', '.join(mesh.voices)}")
    sys.exit(0 if all(replica.serving for replica in mesh.stages) else 1)


@main.command()
@click.argument("model")
@click.option("--text", default="Say hello, and introduce yourself.", show_default=True)
@click.option("--audio", type=FILE)
@click.option("--image", type=FILE)
@click.option("--max-tokens", default=32, type=click.IntRange(2), show_default=True)
@click.option("--max-frames", default=50, type=click.IntRange(1), show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16"]), show_default=True)
def compare(model: str, device: str, dtype: str, **request: Any) -> None:
    """Check a Qwen3-Omni checkpoint against transformers, greedily. Exits with 1 if they differ."""
    from voxmesh_services.cli.compare import compare_with_transformers

    settings = load_settings(
        model=model, device=device, dtype=dtype, http_port=0, grpc_port=0, step_seconds=3600, stall_seconds=3600
    )
    sys.exit(0 if compare_with_transformers(settings, **request) else 1)


def _connect(server: str, api_key: str | None, tls_ca: Path | None) -> Client:
    api_key = (api_key or os.environ.get("VOXMESH_API_KEY", "")).strip()
    address, url = server, urllib.parse.urlsplit(server if "://" in server else "")
    try:
        if url.scheme in ("http", "https"):
            request = urllib.request.Request(
                f"{url.scheme}://{url.netloc}/v1/status", headers={"Authorization": f"Bearer {api_key}"}
            )
            with urllib.request.urlopen(
                request, timeout=10, context=ssl.create_default_context(cafile=tls_ca)
            ) as response:
                address = join_address(url.hostname or "", json.load(response)["grpc_port"])
        client = Client(address, api_key, tls_ca or url.scheme == "https")
        client.status()
        return client
    except (MeshError, OSError, ValueError, KeyError) as error:
        if isinstance(error, Unauthenticated) or getattr(error, "code", None) == 401:
            raise Unauthenticated(f"the mesh at {server} wants its --api-key") from None
        raise Unavailable(f"no mesh answers at {server} ({error!s:.120}); give its gRPC address or its URL") from None


@contextmanager
def _client(server: str | None, stages: Sequence[Stage], output: Path, flags: Any) -> Iterator[tuple[Client, str]]:
    """A client of `server` or of a mesh of just these stages, and the voice that --voice asks for."""
    if not output.parent.is_dir():
        raise click.UsageError(f"cannot write {output}: there is no folder {output.parent}")
    voice = Path(flags["voice"][0].partition(",")[0]).name.removesuffix(".onnx") if flags["voice"] else ""
    api_key, tls_ca = flags.pop("api_key"), flags.pop("tls_ca")
    if server and (unused := [name for name, value in flags.items() if value and name not in ("voice", "config")]):
        raise click.UsageError(f"--{unused[0].replace('_', '-')} sets up a new mesh, so it cannot go with --server")
    with ExitStack() as stack:
        if server is None:
            private: Any = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0, "tls_cert": "", "tls_key": ""}
            settings = load_settings(**flags, **private)
            settings.log_level, api_key, tls_ca = settings.log_level or "warning", settings.api_key, None
            _note(f"starting the gateway, {', '.join(stages)} ...")
            server = stack.enter_context(Launcher(settings, stages)).grpc_address
        yield stack.enter_context(_connect(server, api_key, tls_ca)), voice


def _show(events: Iterator[Event], output: Path) -> None:
    """Print the text as it comes, and save the speech, even if an error cuts it short."""
    started_at, first_audio_seconds, pcm, printed = time.monotonic(), 0.0, bytearray(), False
    try:
        for event in events:
            if event.HasField("heard"):
                _note(f"heard: {event.heard}")
            elif event.text:
                click.echo(event.text, nl=False)
                printed = True
            elif event.audio:
                first_audio_seconds = first_audio_seconds or time.monotonic() - started_at
                pcm += event.audio
    finally:
        if printed:
            click.echo()
        if pcm:
            save_wav(output, bytes(pcm))
            seconds = len(pcm) / 2 / OUTPUT_RATE
            _note(f"first audio after {first_audio_seconds * 1000:.0f} ms; {seconds:.1f} s of speech in {output}")


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)
