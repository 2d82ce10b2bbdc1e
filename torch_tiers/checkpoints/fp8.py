"""Checkpoints whose weights keep their names and have a scale beside them.

That is FP8 by block, channel or tensor, and what NVIDIA's ModelOpt writes, which is found even
where the config does not mention it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import Parts, is_left_float, unread
from torch_tiers.checkpoints.scaled import (
    Expected,
    ScaledMatrix,
    fp4_rows,
    fp8_holder,
    kept_as_fp8,
    kept_as_nvfp4,
    misfit,
    mxfp4_matrix,
    powers_of_two,
    rows_in,
)
from torch_tiers.errors import StorageError
from torch_tiers.quant.layout import Rows

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, *FP8_DTYPES, *EXPONENT_DTYPES)

_CODE_DTYPES = (*FP8_DTYPES, torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_MODELOPT = re.compile(r"FP8|INT8|(W4A16_)?NVFP4$|MXFP8|MIXED_PRECISION")
_NVFP4_GROUP = 16

Blocks = Collection[tuple[int, int]]
"""The rows and columns that share a scale, in each way that a config allows."""


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return (quantization or {}).get("quant_method") in ("fp8", "fbgemm_fp8", "modelopt")


def check(quantization: Mapping[str, Any]) -> None:
    named_blocks(quantization.get("weight_block_size"))
    algorithm = quantization.get("quant_algo")
    if algorithm is not None and not _MODELOPT.match(str(algorithm)):
        raise unread(f"The checkpoint is in ModelOpt's {algorithm!r}")


def expect(quantization: Mapping[str, Any], module: str, ndim: int) -> Expected | None:
    if is_left_float(quantization, module):
        return None
    if ndim == 3 and quantization.get("expert_dtype") == "fp4":
        return Expected("MXFP4", "mxfp4")
    algorithm = str(quantization.get("quant_algo"))
    if "NVFP4" in algorithm:
        return Expected("NVFP4", "nvfp4_scaled")
    if "INT8" in algorithm or "MXFP8" in algorithm:
        return Expected("INT8" if "INT8" in algorithm else "FP8")
    blocks = named_blocks(quantization.get("weight_block_size"))
    return Expected("FP8", fp8_holder(blocks[0][1] if blocks else None))


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """`quantization` is empty where the config has none. Most such checkpoints are floats."""
    parts, method = Parts(read_tensors(files)), quantization.get("quant_method")
    blocks = named_blocks(quantization.get("weight_block_size"))
    narrow = [name for name, x in parts.left.items() if x.dtype in _CODE_DTYPES and x.ndim > 1]
    for name in narrow:
        if name in parts.left and (scale := _scale_name(name, parts.left)) is not None:
            parts.folded[name] = _fold(parts, name, scale, method, blocks)
    unscaled = [name for name in narrow if name in parts.left and _is_weight(name, parts.left)]
    # Where no weight has a scale, FP8 is one more float dtype.
    is_plain = not (quantization or parts.folded or _has_other_scales(unscaled, parts.left))
    for name in unscaled:
        if not (is_plain and parts.left[name].dtype in FP8_DTYPES):
            raise unread(f"{name} is {parts.left[name].dtype} with a missing or unknown scale")
    return parts.finish() if quantization or parts.folded else parts.left


def _has_other_scales(weights: Sequence[str], names: Collection[str]) -> bool:
    """Whether a tensor seems to scale a weight, under a name that we do not read.

    One in a module without such a weight may be a norm's, unless its name says otherwise.
    """
    modules = {name.rpartition(".")[0] for name in weights}
    places = (name.rpartition(".") for name in names)
    return any(
        "scale" in leaf and (module in modules or "weight" in leaf or "fp8" in leaf)
        for module, _, leaf in places
    )


def _is_weight(name: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Older models keep masks as bytes."""
    return tensors[name].dtype != torch.uint8 or name.endswith(("weight", "_proj"))


def _scale_name(name: str, names: Collection[str]) -> str | None:
    found = [name + suffix for suffix in ("_scale_inv", "_scale", "_weight_scale")]
    if name.endswith(".weight"):
        found += [name.removesuffix("weight") + leaf for leaf in ("scale", "qscale_weight")]
    return next((scale for scale in found if scale in names), None)


def _fold(parts: Parts, name: str, scale_name: str, method: Any, blocks: Blocks) -> LazyTensor:
    # FBGEMM shuffles a stack of experts for its own kernel.
    codes = parts.take(name, *_CODE_DTYPES, ndim=(2,) if method == "fbgemm_fp8" else (2, 3))
    scales = parts.take(scale_name, *SCALE_DTYPES, ndim=range(5))
    if codes.dtype in FP8_DTYPES or (codes.dtype == torch.int8 and method != "fp8"):
        return scaled_matrix(name, codes, scales, blocks)
    if method == "fp8" and scales.dtype in EXPONENT_DTYPES:
        return mxfp4_matrix(name, codes, scales)
    if scales.dtype in FP8_DTYPES and codes.ndim == 2 and f"{scale_name}_2" in parts.left:
        return nvfp4_matrix(name, codes, scales, parts.take(f"{scale_name}_2", ndim=(0, 1)), 1)
    raise unread(f"{name} is {codes.dtype} with scales of {scales.dtype}")


def named_blocks(size: Any) -> list[tuple[int, int]]:
    """A config's block size, if it has one."""
    if size is None:
        return []
    if (
        not isinstance(size, (list, tuple))
        or [type(n) is int and n > 0 for n in size] != [True] * 2
    ):
        raise StorageError(f"In quantization_config, {size!r} is not the two sizes of a block.")
    return [(size[0], size[1])]


def scaled_matrix(
    name: str,
    codes: LazyTensor,
    scales: LazyTensor,
    blocks: Blocks,
    zeros: LazyTensor | None = None,
) -> LazyTensor:
    """FP8 or int8 codes, times a scale for the tensor, for each row or for each block."""
    shape = tuple(codes.shape)
    scale_rows, width = spread(name, shape, scales, blocks)
    if zeros is not None and zeros.shape != scales.shape:
        raise misfit(name, shape, scales, zeros)
    zero_rows = 0 if zeros is None else spread(name, shape, zeros, blocks)[0]
    kind = "FP8" if codes.dtype in FP8_DTYPES else "INT8"
    matrix = ScaledMatrix(name, kind, shape, rows_in(codes), scale_rows, width, zero_rows)
    # Such a stack lies as its model has it, which may be either way round.
    inputs_last = codes.ndim == 2
    is_plain = codes.dtype == torch.float8_e4m3fn and (
        zeros is None or not zeros.read().float().any()
    )
    if is_plain and fp8_holder(width if width < shape[-1] else None):
        return kept_as_fp8(matrix, inputs_last=inputs_last)
    return matrix.lazy(inputs_last=inputs_last)


def nvfp4_matrix(
    name: str, pairs: LazyTensor, scales: LazyTensor, overall: LazyTensor, power: int
) -> LazyTensor:
    """E2M1 codes, times a scale for each 16, times `overall` to the `power` of 1 or -1."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    if scales.shape != (*shape[:-1], shape[-1] / _NVFP4_GROUP) or overall.numel() != 1:
        raise misfit(name, shape, scales, overall)
    read = rows_in(scales)

    def both(start: int, stop: int) -> torch.Tensor:
        local, factor = read(start, stop).float(), overall.read().float()
        return local * factor if power > 0 else local / factor

    matrix = ScaledMatrix(name, "NVFP4", shape, fp4_rows(pairs), both, _NVFP4_GROUP)
    if scales.dtype != torch.float8_e4m3fn:
        return matrix.lazy()
    return kept_as_nvfp4(matrix, pairs, scales, lambda: overall.read().float() ** power)


def spread(name: str, shape: Sequence[int], scales: LazyTensor, blocks: Blocks) -> tuple[Rows, int]:
    """The scales of each row of a weight, and how many columns share one."""
    *stack, rows, cols = shape
    grid = _grid(shape, tuple(scales.shape))
    block = None if grid is None else _block((rows, cols), grid[-2:], blocks)
    if grid is None or block is None:
        raise misfit(name, shape, scales)
    read, height = rows_in(scales.reshape(grid)), block[0]  # type: ignore[arg-type]
    per_matrix = grid[-2] if stack and grid[0] > 1 else 0

    def of_rows(start: int, stop: int) -> torch.Tensor:
        row = torch.arange(start, stop, device="cpu")
        index = row // rows * per_matrix + row % rows // height
        first = int(index.min())
        held = read(first, int(index.max()) + 1)
        floats = powers_of_two(held) if held.dtype in EXPONENT_DTYPES else held.float()
        return floats[index - first]

    return of_rows, block[1]


def _grid(shape: Sequence[int], given: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the scales, with one size for each of the weight's."""
    if math.prod(given) == 1:
        return (1,) * len(shape)
    if given == (shape[0],):
        return given + (1,) * (len(shape) - 1)
    if len(shape) == 2 and len(given) == 4 and given[1::2] == (1, 1):
        return given[::2]
    return given if len(given) == len(shape) and given[:-2] == tuple(shape[:-2]) else None


def _block(sizes: Sequence[int], counts: Sequence[int], named: Blocks) -> tuple[int, int] | None:
    """A last block may be short, so the counts alone do not always tell the size of a block."""
    for block in named:
        if all(-(-size // n) == count for size, n, count in zip(sizes, block, counts, strict=True)):
            return block
    spans = [size // count for size, count in zip(sizes, counts, strict=True)]
    for size, count, span in zip(sizes, counts, spans, strict=True):
        is_regular = not named and span * count == size and span.bit_count() == 1
        if count not in (1, size) and not is_regular:
            return None
    return spans[0], spans[1]
