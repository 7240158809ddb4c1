"""`voxmesh plan`"""

import sys
from typing import Any

import click

from voxmesh.core.settings import load_settings
from voxmesh.scheduling.memory import GIB
from voxmesh_services.cli.options import STAGE_ONLY, settings_options

ROW = "  {:<10}{:>9}{:>10}{:>10}{:>9}".format


@click.command()
@click.argument("model", required=False)
@click.option(
    "--card-gib",
    type=click.FloatRange(0, 10_000, min_open=True),
    required=True,
    help="The usable memory of each card, as `voxmesh doctor` shows it. An L40 of 48 GB has 44.4.",
)
@settings_options("model", *STAGE_ONLY)
def plan(card_gib: float, **flags: Any) -> None:
    """Show what `serve` would put on each GPU, from the model's config alone. Exits with 1 if it does not fit."""
    from voxmesh.registry.memory_plan import plan_cards

    settings = load_settings(**flags)
    cards = plan_cards(settings, int(card_gib * GIB))
    if not cards:
        raise click.UsageError("these options put no stage on a GPU")
    for device, card in cards.items():
        verdict = "fits" if card.fits else "does not fit"
        click.echo(f"{device}: {verdict}; it needs at least {card.min_bytes / GIB:.1f} of {card_gib:g} GiB")
        click.echo(ROW("GiB", "weights", "overhead", "KV cache", "tokens"))
        for memory in card.stages:
            cache_bytes = card.cache_tokens * memory.token_bytes
            sizes = [f"{size / GIB:.1f}" for size in (memory.weight_bytes, memory.overhead_bytes, cache_bytes)]
            click.echo(ROW(memory.stage, *sizes, f"{card.cache_tokens:,}" if cache_bytes else ""))
        for name in dict.fromkeys(memory.uncounted_model for memory in card.stages if memory.uncounted_model):
            click.echo(f"  not counted: the weights of {name}")
    if not all(card.fits for card in cards.values()):
        click.echo(
            "Try --quantize fp8, int8 or int4, other cards for some stages with --devices, or --tensor-parallel."
        )
        sys.exit(1)
