"""The start-up comparison of a fast piece with its reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voxmesh.errors import StartupError

ROUNDINGS = 4  # units of the dtype's precision between two results, relative to the largest value


def stop_startup(advice: str, failure: str) -> None:
    raise StartupError(f"{failure}\n{advice}")


def agrees(
    name: str,
    dtype: torch.dtype,
    fast: Callable[[], Sequence[Tensor]],
    reference: Callable[[], Sequence[Tensor]],
    report: Callable[[str], None],
) -> bool:
    """Integers must be equal. A piece that raises has failed too. `report` is told how it failed."""
    try:
        for actual, expected in zip(fast(), reference(), strict=True):
            allowed = max(ROUNDINGS * torch.finfo(dtype).eps, 1e-4) * expected.is_floating_point()
            torch.testing.assert_close(actual, expected, rtol=0, atol=allowed * float(expected.abs().max()))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        report(f"{name} failed its check: {type(error).__name__}: {error}")
        return False
    return True
