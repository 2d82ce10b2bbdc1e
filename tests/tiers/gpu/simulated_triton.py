"""Stands for `kernels/triton_launch.py` on the simulated GPU: a launch is one op of the reference.

So the simulation takes the paths that CUDA takes. test_gpu_triton.py checks the real kernels.
The kernels of a decoder program run in Triton's interpreter, but for its slow packed products.
"""

import ctypes
import functools
import itertools
import os
import sys
import weakref

import numpy as np
import simulated_gpu
import torch
import torch.nn.functional as F
from simulated_gpu import NAME
from simulated_ops import launch, over

from torch_tiers.kernels import gpu, gpu_ops, reference
from torch_tiers.kernels.layout import ALL_GRIDS

interprets_products = False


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


def _products(data, bias, rows, records, tokens, together, cols, grid, terms):
    from torch_tiers.kernels.triton_tiles import constants_of

    format = next(name for name, each in ALL_GRIDS.items() if constants_of(each) == grid)
    tiles, groups = -(-cols // 32), -(-tokens // together)
    own = records[: groups * tiles * terms * together * 48].view(groups, tiles, terms, together, 48)
    codes = own[..., :32].view(torch.int8).unflatten(-1, (4, 2, 4)).transpose(-2, -3).flatten(-3)
    x = (codes * own[..., 32:36].view(torch.float32)).sum(2).transpose(1, 2).flatten(2)
    data = data[: -(-rows // 16) * ALL_GRIDS[format].panel_bytes(cols)]
    reference.dequantize(data, format, values := torch.empty(rows, cols))
    # Token by token, so that none depends on the others.
    found = torch.stack([values @ token[:cols].clone() for token in x.flatten(0, 1)[:tokens]])
    return found if bias is None else found + bias[:rows]


def _packed_kernel(depth, arguments, cols, grid, terms, _, together, __, has_bias):
    out, _, tokens, records, _ = arguments[12:]
    for data, bias, rows, col in (arguments[i:12:3] for i in range(depth)):
        inputs = data, bias if has_bias else None, rows, records.view(-1), tokens, together
        out[:tokens, col : col + rows] = _products(*inputs, cols, grid, terms)


def _experts_kernel(depth, arguments, cols, grid, terms, _, rows, picks, shares_input, __):
    stack, bias, records, wide, route_col, out_col, _, slice_bytes, _ = arguments
    for pair in range(depth):
        token, pick = divmod(pair, picks)
        expert = int(wide[token, route_col + pick])
        out = wide[token, out_col + pick * rows :][:rows].zero_()
        is_whole = stack.dtype is torch.uint8
        if address := stack.data_ptr() + expert * slice_bytes if is_whole else int(stack[pair]):
            data = torch.frombuffer(
                bytearray(ctypes.string_at(address, slice_bytes)), dtype=torch.uint8
            )
            own = records.view(-1)[
                (token if shares_input else pair) * -(-cols // 32) * terms * 48 :
            ]
            biases = None if bias is None else bias[expert * rows :]
            out.copy_(_products(data, biases, rows, own, 1, 1, cols, grid, terms)[0])


def _unless_captured(run):
    """A graph gets the arguments' addresses, and does not keep their memory."""

    def weakly(value):
        if not isinstance(value, torch.Tensor):
            return lambda: value
        storage = weakref.ref(value.untyped_storage())
        form = value.dtype, value.storage_offset(), value.shape, value.stride()
        return lambda: over(storage(), *form)

    def run_or_record(*arguments, **options):
        if graph := simulated_gpu.gpu.is_capturing:
            kept = [*map(weakly, arguments)]
            graph.kernels.append(lambda: run(*(each() for each in kept), **options))
        else:
            run(*arguments, **options)

    return run_or_record


@functools.cache
def _interpret_programs():
    from torch_tiers.kernels import triton_launch, triton_matrices, triton_program

    stand_ins = {
        id(triton_matrices.packed_kernel): _packed_kernel,
        id(triton_matrices.experts_kernel): _experts_kernel,
    }
    interpret = triton_launch.Launcher.launch

    def run(launcher, programs, *arguments, depth=1):
        tensors = [each if isinstance(each, torch.Tensor) else None for each in arguments]
        with launch(*tensors) as in_ram, np.errstate(all="ignore"):
            given = [
                old if new is None else new for old, new in zip(arguments, in_ram, strict=True)
            ]
            if not interprets_products and (stand_in := stand_ins.get(id(launcher._kernel))):
                stand_in(depth, given, *launcher._constants)
            else:
                interpret(launcher, programs, *given, depth=depth)

    triton_launch.Launcher.launch = _unless_captured(run)
    return triton_program


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    gpu_ops.SPLITS = 2  # The interpreter's time goes by the count of programs.
    gpu.program_kernels = lambda device: gpu._triton(device) and _interpret_programs()
    tried = gpu._tried
    gpu._tried = lambda device, setting: (
        sys.modules[__name__] if device.type == NAME and not setting else tried(device, setting)
    )
