"""`voxmesh compare`"""

import sys
from typing import Any

import click

from voxmesh.core.settings import load_settings
from voxmesh_services.cli.options import FILE


@click.command()
@click.argument("model")
@click.option("--text", default="Say hello, and introduce yourself.", show_default=True, help="The prompt.")
@click.option("--audio", type=FILE, help="A recording to add to the prompt.")
@click.option("--image", type=FILE, help="A picture to add to the prompt.")
@click.option("--max-tokens", default=32, type=click.IntRange(2), show_default=True, help="The most text tokens.")
@click.option("--max-frames", default=50, type=click.IntRange(1), show_default=True, help="The most codec frames.")
@click.option("--device", default="cpu", show_default=True, help="The torch device of both runs.")
@click.option(
    "--dtype", default="float32", type=click.Choice(["float32", "bfloat16"]), show_default=True, help="Their precision."
)
def compare(model: str, device: str, dtype: str, **request: Any) -> None:
    """Check a Qwen3-Omni checkpoint against transformers, greedily. Exits with 1 if they differ."""
    from voxmesh_services.bench.compare import compare_with_transformers

    settings = load_settings(
        model=model, device=device, dtype=dtype, http_port=0, grpc_port=0, step_seconds=3600, stall_seconds=3600
    )
    sys.exit(0 if compare_with_transformers(settings, **request) else 1)
