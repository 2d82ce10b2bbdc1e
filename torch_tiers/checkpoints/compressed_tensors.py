"""Checkpoints in compressed-tensors, which llm-compressor writes for vLLM."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_tiers.checkpoints import fp8
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.gptq import group_index
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import Parts, listed, matches, unread
from torch_tiers.checkpoints.scaled import (
    BLOCK,
    Expected,
    ScaledMatrix,
    fp8_holder,
    integer_holder,
    misfit,
    mxfp4_matrix,
    rows_in,
    unpack_along,
    unpacked_down,
)
from torch_tiers.errors import StorageError
from torch_tiers.quant.layout import Rows

_START = "The checkpoint is compressed-tensors"
_LAYOUTS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class _Scheme:
    """How one of the config's groups quantizes weights."""

    targets: list[str]
    is_float: bool
    bits: int
    is_symmetric: bool
    block: tuple[int, int] | None
    """The rows and columns that share a scale, unless those are a whole row or tensor."""
    is_shuffled: bool


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return (quantization or {}).get("quant_method") == "compressed-tensors"


def check(quantization: Mapping[str, Any]) -> None:
    _schemes(quantization)
    sparsity = _section(quantization, "sparsity_config").get("format", "dense")
    if sparsity != "dense" or quantization.get("moe_sparsity_config"):
        raise unread(f"{_START} with sparse weights")
    transforms = _section(_section(quantization, "transform_config"), "config_groups")
    for name in transforms:
        uses = _section(transforms, name).get("apply")
        if not isinstance(uses, list) or not all(map(_is_fused, uses)):
            raise unread(f"{_START} with a transform of activations ({name!r})")


def expect(quantization: Mapping[str, Any], module: str, ndim: int) -> Expected | None:
    if _is_named(module, listed(quantization, "ignore")):
        return None
    # A config names the layers of one expert, where the model has a stack.
    layer = f"{module}.0.down_proj" if ndim == 3 else module
    if not (schemes := _schemes_of(layer, _schemes(quantization))):
        return None
    scheme = schemes[0]
    size = scheme.block[1] if scheme.block else None
    if scheme.bits == 8:
        return Expected("FP8", fp8_holder(size)) if scheme.is_float else Expected("INT8")
    if scheme.is_float:
        return Expected("MXFP4", "mxfp4") if size == BLOCK else Expected("NVFP4", "nvfp4_scaled")
    return Expected(
        "INT4", None if scheme.is_shuffled else integer_holder(size, scheme.is_symmetric)
    )


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    parts, schemes = Parts(read_tensors(files)), _schemes(quantization)
    for name in [f"{module}.weight" for module in parts.before(".weight_scale")]:
        own = _schemes_of(name.removesuffix(".weight"), schemes) or schemes
        scales = parts.take(f"{name}_scale", *fp8.SCALE_DTYPES, ndim=(0, 1, 2))
        if own and not any(s.is_symmetric for s in own) and f"{name}_zero_point" not in parts.left:
            raise StorageError(f"The checkpoint lacks {name}_zero_point. Fetch it again.")
        packed = parts.left.get(f"{name}_packed")
        if packed is not None and packed.dtype == torch.uint8:
            parts.folded[name] = _fp4(parts, name, scales)
        elif packed is None and name in parts.left and parts.left[name].dtype in fp8.FP8_DTYPES:
            zeros = parts.left.pop(f"{name}_zero_point", None)
            codes = parts.take(name, *fp8.FP8_DTYPES)
            parts.folded[name] = fp8.scaled_matrix(name, codes, scales, _blocks(own), zeros)
        else:
            parts.folded[name] = _integers(parts, name, scales, own).lazy()
    for name, tensor in parts.left.items():
        if name.endswith(".weight") and tensor.itemsize == 1:
            raise StorageError(f"The checkpoint lacks {name}_scale. Fetch it again.")
    return parts.finish()


def _fp4(parts: Parts, name: str, scales: LazyTensor) -> LazyTensor:
    pairs = parts.take(f"{name}_packed", torch.uint8)
    if scales.dtype in fp8.EXPONENT_DTYPES:
        return mxfp4_matrix(name, pairs, scales)
    overall = parts.take(f"{name}_global_scale", ndim=(0, 1))
    return fp8.nvfp4_matrix(name, pairs, scales, overall, -1)


def _integers(parts: Parts, name: str, scales: LazyTensor, schemes: list[_Scheme]) -> ScaledMatrix:
    shape, bits, codes = _codes(parts, name, schemes)
    groups: int | Callable[[], Tensor]
    scale_rows, groups = fp8.spread(name, shape, scales, _blocks(schemes))
    if f"{name}_g_idx" in parts.left:
        index = parts.take(f"{name}_g_idx", torch.int32, torch.int64, ndim=(1,))
        # An index that was never filled in is all -1, and means groups in order.
        if int(index.read().max()) >= 0:
            groups = group_index(name, index, shape[1], -(-shape[1] // groups))
    elif all(scheme.is_shuffled for scheme in schemes):
        raise StorageError(f"The checkpoint lacks {name}_g_idx, which its actorder needs.")
    middle = 1 << bits - 1
    zeros: Rows | int = middle
    if f"{name}_zero_point" in parts.left:
        stored = parts.take(f"{name}_zero_point", torch.int32, torch.int8, ndim=(0, 1, 2))
        if stored.dtype == torch.int32 and stored.shape == (
            -(-shape[0] * bits // 32),
            *scales.shape[1:],
        ):
            zeros = unpacked_down(rows_in(stored), bits)
        elif stored.shape != scales.shape:
            raise misfit(name, shape, scales, stored)
        elif stored.read().any():
            signed, _ = fp8.spread(name, shape, stored, _blocks(schemes))
            zeros = lambda start, stop: signed(start, stop) + middle  # noqa: E731
    return ScaledMatrix(name, f"INT{bits}", shape, codes, scale_rows, groups, zeros, bits == 4)


def _codes(parts: Parts, name: str, schemes: list[_Scheme]) -> tuple[tuple[int, ...], int, Rows]:
    """A weight's shape, its bits, and its codes counted up from the lowest."""
    widths = {scheme.bits for scheme in schemes if not scheme.is_float}
    if f"{name}_packed" not in parts.left:
        levels, bits = parts.take(name, torch.int8), max(widths, default=8)

        def shifted(start: int, stop: int) -> Tensor:
            codes = levels.rows(start, stop).view(torch.uint8) + (1 << bits - 1)
            if int(codes.max()) >> bits:
                raise StorageError(f"{name} has codes of more than the config's {bits} bits.")
            return codes

        return tuple(levels.shape), bits, shifted
    words = parts.take(f"{name}_packed", torch.int32)
    sizes = parts.take(f"{name}_shape", torch.int64, torch.int32, ndim=(1,))
    rows, cols = sizes.read().tolist() if len(sizes) == 2 else (0, 0)
    fitting = [bits for bits in widths if words.shape == (rows, -(-cols * bits // 32))]
    if len(fitting) != 1:
        raise StorageError(
            f"{name}_packed has the shape {tuple(words.shape)}, which does not hold {rows} by "
            f"{cols} codes of the config's bits. Fetch the checkpoint again."
        )
    return (rows, cols), fitting[0], lambda a, b: unpack_along(words.rows(a, b), *fitting)[:, :cols]


def _blocks(schemes: list[_Scheme]) -> fp8.Blocks:
    return [scheme.block for scheme in schemes if scheme.block]


def _schemes_of(module: str, schemes: list[_Scheme]) -> list[_Scheme]:
    """A group that names the module goes before one that names its class."""
    named = [scheme for scheme in schemes if _is_named(module, scheme.targets)]
    return named or [scheme for scheme in schemes if "Linear" in scheme.targets]


def _is_named(module: str, targets: list[str]) -> bool:
    return any(matches(x[3:], module) if x.startswith("re:") else x == module for x in targets)


def _is_fused(use: Any) -> bool:
    return isinstance(use, dict) and use.get("location") in _FUSED_INTO_WEIGHTS


def _schemes(quantization: Mapping[str, Any]) -> list[_Scheme]:
    groups, schemes = _section(quantization, "config_groups"), []
    for group in (_section(groups, name) for name in groups):
        if not (weights := _section(group, "weights")):
            continue
        layout = group.get("format") or quantization.get("format")
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind not in ("int", "float") or type(bits) is not int or bits not in (4, 8):
            raise unread(f"{_START} of type {kind!r} in {bits!r} bits")
        if layout not in _LAYOUTS:
            raise unread(f"{_START} in the {layout!r} layout")
        size = weights.get("group_size")
        block = weights.get("block_structure") if size in (None, -1) else (1, size)
        scheme = _Scheme(
            listed(group, "targets"),
            kind == "float",
            bits,
            bool(weights.get("symmetric", True)),
            next(iter(fp8.named_blocks(block)), None),
            weights.get("actorder") in ("group", "dynamic", True),
        )
        schemes.append(scheme)
    return schemes


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, Mapping):
        raise StorageError(f"In quantization_config, {key!r} should be a JSON object.")
    return section
