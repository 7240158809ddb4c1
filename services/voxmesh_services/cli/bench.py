"""`voxmesh bench`"""

import asyncio
import json
import ssl
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import aiohttp
import click
from tqdm import tqdm

from voxmesh.core.extras import install_hint
from voxmesh.core.limits import MAX_RATE, MIN_RATE, OUTPUT_RATE
from voxmesh.errors import Unavailable
from voxmesh.media.audio import PcmStream, decode_audio
from voxmesh_services.bench.client import Json, LoadClient
from voxmesh_services.bench.load import LoadGenerator, find_capacity, meets_target
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.bench.report import HEAD, plot, table_row
from voxmesh_services.cli.options import FILE

POSITIVE = click.FloatRange(0, 1e6, min_open=True)
SPOKEN_PROMPTS = 32


def _json_object(text: str) -> Json:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return value


@click.command(context_settings={"show_default": True})
@click.option("--server", default="http://127.0.0.1:8000", envvar="VOXMESH_SERVER", help="The URL of a running server.")
@click.option("--api-key", default="", envvar="VOXMESH_API_KEY", help="The key of --server.")
@click.option("--tls-ca", type=FILE, envvar="VOXMESH_TLS_CA", help="The PEM authority that signed its certificate.")
@click.option(
    "--clients",
    type=click.IntRange(1),
    multiple=True,
    help="A closed loop of this many. Repeatable; by default 1 and 4.",
)
@click.option("--rate", type=POSITIVE, multiple=True, help="Poisson arrivals a second. Repeatable.")
@click.option(
    "--listeners",
    type=click.IntRange(1),
    multiple=True,
    help="This many, each asking again when its reply has played. Repeatable.",
)
@click.option(
    "--capacity", is_flag=True, help="Find the most listeners that are served well, starting from --listeners or 4."
)
@click.option(
    "--limit", type=POSITIVE, default=1.0, help="The p95 first audio, in seconds, that counts as served well."
)
@click.option("--seconds", type=POSITIVE, default=30.0, help="How long each run starts requests.")
@click.option("--prompt", multiple=True, help="A text prompt. Repeatable; by default 200 short questions.")
@click.option("--audio", type=FILE, multiple=True, help="A spoken prompt, in any common format. Repeatable.")
@click.option("--spoken", is_flag=True, help="Have the server speak the text prompts first, and send those.")
@click.option("--speech", is_flag=True, help="Send the texts to /audio/speech, and not to /chat/completions.")
@click.option("--model", help="By default the first that the server lists.")
@click.option("--voice", default="alloy", help="The voice to ask for.")
@click.option("--max-tokens", type=click.IntRange(1), default=48, help="The most tokens in a reply.")
@click.option(
    "--sample-rate", type=click.IntRange(MIN_RATE, MAX_RATE), default=OUTPUT_RATE, help="Of the server's PCM."
)
@click.option(
    "--extra",
    type=_json_object,
    default="{}",
    metavar="JSON",
    help='More fields of each request, as {"ignore_eos": true}.',
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="bench.json",
    help="The plot goes beside it, as .png.",
)
def bench(output: Path, **options: Any) -> None:
    """Put load on a running voxmesh, or on any server with OpenAI's API. Exits with 1 if a request failed."""
    if not output.parent.is_dir() or output.suffix == ".png":
        raise click.UsageError(f"cannot write {output}: give a .json file in a folder that exists")
    if sum(map(bool, (options["audio"], options["spoken"], options["speech"]))) > 1:
        raise click.UsageError("give only one of --audio, --spoken and --speech")
    saved_options = {name: value for name, value in options.items() if name != "api_key"}
    report: Json = {"options": saved_options, "runs": []}
    try:
        asyncio.run(_benchmark(report, **options))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable(f"cannot use {options['server']}; is it a running server's http:// URL? ({error})") from None
    finally:  # The finished runs are saved after Ctrl-C too.
        if report["runs"]:
            output.write_text(json.dumps(report, indent=1, default=str))
            if find_spec("matplotlib"):
                plot(report["runs"], options["limit"], output.with_suffix(".png"))
                click.echo(f"wrote {output} and {output.with_suffix('.png')}")
            else:
                click.echo(f"wrote {output}. For a plot too, {install_hint('plot')}")
    if any(run["failures"] for run in report["runs"]) and not options["capacity"]:
        raise SystemExit(1)


async def _benchmark(
    report: Json, server: str, api_key: str, tls_ca: Path | None, sample_rate: int, **options: Any
) -> None:
    url = server.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=tls_ca)),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=120),
        read_bufsize=2**24,  # A server-sent event is one line, which must fit.
    ) as session:
        if not (model := options["model"]):
            async with session.get(f"{url}/models", raise_for_status=True) as response:
                model = (await response.json())["data"][0]["id"]
        audio = {"voice": options["voice"], "format": "pcm16"}
        body = {"model": model, "audio": audio, "max_tokens": options["max_tokens"], **options["extra"]}
        client = LoadClient(session, url, body, options["speech"], sample_rate)
        texts = options["prompt"] or QUESTIONS
        clips = (decode_audio(file.read_bytes(), sample_rate) for file in options["audio"])
        client.prompts = [PcmStream(sample_rate).push(clip, sample_rate) for clip in clips] or texts
        if options["spoken"]:
            client.prompts = [
                await client.synthesize(text) for text in tqdm(texts[:SPOKEN_PROMPTS], "recording", leave=False)
            ]
        if (first := await client.ask()).error:
            raise Unavailable(f"the warm-up request failed: {first.error}")
        await _run_loads(report, LoadGenerator(client.ask, options["seconds"]), first.audio_seconds, **options)


async def _run_loads(
    report: Json, load: LoadGenerator, reply_seconds: float, limit: float, capacity: bool, **options: Any
) -> None:
    def record(run: Json) -> bool:
        report["runs"].append(run)
        click.echo(table_row(run))
        return meets_target(run, limit)

    async def run_listeners(count: int) -> bool:
        return record(await load.listeners(count, reply_seconds))

    click.echo(HEAD)
    clients, rates, listeners = (options[name] for name in ("clients", "rate", "listeners"))
    if not (clients or rates or listeners or capacity):
        clients = (1, 4)
    for count in clients:
        record(await load.closed_loop(count))
    for rate in rates:
        record(await load.poisson(rate))
    if capacity:
        report["capacity"] = await find_capacity(run_listeners, listeners[0] if listeners else 4)
        click.echo(
            f"capacity: {report['capacity']} listeners, with p95 first audio under {limit:g} s and 99% free of gaps"
        )
    else:
        for count in listeners:
            await run_listeners(count)
