"""A `SnakeConvolution` in the frequency domain. csrc/snake_convolution.h describes the method."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voxmesh.kernels.cpu.packed import PackedMatrix, address
from voxmesh.kernels.reference import INSTANCE_NORM_EPS

FFT_SIZES = (8, 16, 32)


def norm_vectors(x: Tensor, vectors: Sequence[Tensor]) -> Tensor:
    """Check the vectors of a native instance norm, which takes one signal, and return them end to end."""
    assert all(vector.dtype == x.dtype == torch.float32 and vector.numel() == x.shape[1] for vector in vectors)
    return torch.cat([vector.flatten() for vector in vectors])


def _product_matrices(weight: Tensor, size: int) -> Tensor:
    """From [outputs, taps, inputs] to [outputs, products, inputs]. The transforms are linear, so this is a product."""
    spectrum = torch.fft.rfft(torch.eye(weight.shape[1]), size).T.conj() / size
    bins = spectrum[1:-1] / 2  # The kernel's complex bins come out doubled.
    complex_products = torch.stack([bins.real, bins.imag - bins.real, bins.real + bins.imag], 1).flatten(0, 1)
    return torch.cat([spectrum[[0, -1]].real, complex_products]) @ weight.float()


class FftConvolution:
    def __init__(
        self,
        pack: Callable[[Tensor], PackedMatrix],
        panel_outputs: int,
        weight: Tensor,
        bias: Tensor,
        dilation: int,
        alpha: Tensor,
    ) -> None:
        outputs, taps, inputs = weight.shape
        assert outputs == inputs and outputs % panel_outputs == 0 and taps % 2 and 2 * taps < FFT_SIZES[-1]
        # A longer window saves few more products, and takes more memory for its matrices.
        size = next(size for size in FFT_SIZES if size > 2 * taps)
        matrices = _product_matrices(weight, size).unflatten(0, (-1, panel_outputs))
        self._packed = pack(matrices.transpose(1, 2).reshape(-1, inputs))
        self._geometry = size, taps, dilation
        self._alpha = alpha
        self._bias = bias

    def __call__(
        self, x: Tensor, gain: Tensor, shift: Tensor, weights: Tensor | None = None, addends: Sequence[Tensor] = ()
    ) -> Tensor:
        packed = self._packed
        x = packed.check_input(x)
        y = torch.empty_like(x)
        vectors = norm_vectors(x, [gain, shift, self._alpha, self._bias])
        if weights is not None:
            assert weights.dtype == x.dtype and weights.shape == (1, len(x)) and weights.is_contiguous()
        addends = [addend.contiguous() for addend in addends]
        assert len(addends) <= 2 and all(term.shape == y.shape and term.dtype == y.dtype for term in addends)
        norm = x.data_ptr(), vectors.data_ptr(), address(weights), INSTANCE_NORM_EPS, len(x)
        output = *[*map(address, addends), None, None][:2], y.data_ptr()
        if packed.library.snake_convolution(packed.matrix, *self._geometry, *norm, *output, torch.get_num_threads()):
            raise MemoryError("no memory for a norm's statistics")
        return y
