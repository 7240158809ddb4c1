"""`voxmesh plan`"""

import sys
from typing import Any

import click

from voxmesh.core.settings import load_settings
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
    from voxmesh.engine.memory import GIB, cache_tokens
    from voxmesh.registry.memory_plan import plan_cards

    settings = load_settings(**flags)
    card_bytes = int(card_gib * GIB)
    cards = plan_cards(settings, card_bytes)
    if not cards:
        raise click.UsageError("these options put no stage on a GPU")
    for device, card in cards.items():
        verdict = "fits" if card.least_bytes <= card_bytes else "does not fit"
        click.echo(f"{device}: {verdict}; it needs at least {card.least_bytes / GIB:.1f} of {card_gib:g} GiB")
        click.echo(ROW("GiB", "weights", "overhead", "KV cache", "tokens"))
        tokens = cache_tokens(card.shares, card_bytes, settings)
        for share in card.shares:
            sizes = (share.weights, share.overhead, tokens * share.per_token)
            click.echo(ROW(share.stage, *(f"{size / GIB:.1f}" for size in sizes), f"{tokens:,}" if sizes[2] else ""))
        for name in card.uncounted:
            click.echo(f"  not counted: the weights of {name}")
    if any(card.least_bytes > card_bytes for card in cards.values()):
        click.echo(
            "Try --quantize fp8, int8 or int4, other cards for some stages with --devices, or --tensor-parallel."
        )
        sys.exit(1)
