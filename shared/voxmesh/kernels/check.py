"""The start-up comparison of a kernel or a graph with its reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voxmesh.errors import StartupError

ROUNDINGS = 4  # the tolerance, in units of the dtype's epsilon times the largest expected value


def stop_startup(advice: str, failure: str) -> None:
    raise StartupError(f"{failure}\n{advice}")


def agrees(
    name: str,
    dtype: torch.dtype,
    fast: Callable[[], Sequence[Tensor]],
    reference: Callable[[], Sequence[Tensor]],
    report: Callable[[str], None],
) -> bool:
    """Whether the results match, which for integers means exactly. A mismatch or an exception goes to `report`."""
    try:
        for actual, expected in zip(fast(), reference(), strict=True):
            tolerance = max(ROUNDINGS * torch.finfo(dtype).eps, 1e-4) if expected.is_floating_point() else 0
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        report(f"{name} failed its check: {type(error).__name__}: {error}")
        return False
    return True
