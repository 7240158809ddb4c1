"""Lets Triton compile for a card that is not there."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

SHARED_BYTES = 99 * 1024  # A block may use this much shared memory on every card from Ampere on.


def use_card(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
