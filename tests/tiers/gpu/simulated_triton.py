"""Stands for `kernels/triton_launch.py` on the simulated GPU: a launch is one op of the reference.

So the simulation takes the paths that CUDA takes. test_gpu_triton.py checks the real kernels.
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from simulated_gpu import NAME
from simulated_ops import launch

from torch_tiers.kernels import gpu, reference


def _rounded(x):
    """To int8 for each 32 columns. float32 takes as many terms as keep its precision."""
    with launch(x, result := x.new_empty(x.shape, dtype=torch.float32)) as (x, out):
        blocks = F.pad(x.float(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
        scales = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-120) / 127
        rounded = ((blocks / scales).round() * scales).flatten(1)[:, : x.shape[1]]
        out.copy_(x if x.dtype is torch.float32 else rounded)
    return result


class Kernels:
    def __init__(self, format, cols):
        self._format, self._cols = format, cols

    def _values(self, data, rows, dtype=torch.float32):
        reference.dequantize(
            data, self._format, values := torch.empty(rows, self._cols, dtype=dtype)
        )
        return values

    def unpack(self, data, rows, indices, out):
        with launch(data, indices, out) as (data, indices, out):
            assert out.is_contiguous() and (indices is None or indices.dtype == torch.int64)
            if indices is None:
                reference.dequantize(data, self._format, out)
            else:
                reference.gather(data, self._format, indices, out)

    def multiply(self, data, rows, x, tokens, bias, out, out_stride):
        x = _rounded(x.view(tokens, -1))
        with launch(data, x, bias, out) as (data, x, bias, out):
            product = x @ self._values(data, rows).t()
            target = out.as_strided((tokens, rows), (out_stride, 1))
            target.copy_(product if bias is None else product + bias)

    def grouped(self, data, x, ends, out):
        with launch(data, x, ends, out) as (data, x, ends, out):
            rows = out.zero_().shape[1]
            stack = self._values(data, len(ends) * rows).split(rows)
            for matrix, (start, stop) in zip(stack, itertools.pairwise([0, *ends]), strict=True):
                out[start:stop] = x[start:stop].float() @ matrix.t()


def kernels_for(format, cols, device):
    return Kernels(format, cols)


def install():
    tried = gpu._tried
    gpu._tried = lambda device, setting: (
        sys.modules[__name__] if device.type == NAME and not setting else tried(device, setting)
    )
