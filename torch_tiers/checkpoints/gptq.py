"""GPTQ and AWQ checkpoints. Both hold a layer as `qweight`, `qzeros` and `scales`.

All three are stored with inputs first, so a run of a weight's rows is spread over all of each.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.units import MiB
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import Parts, is_left_float, unread
from torch_tiers.checkpoints.scaled import (
    Expected,
    ScaledMatrix,
    integer_holder,
    misfit,
    unpack_along,
    unpacked_down,
)
from torch_tiers.errors import StorageError
from torch_tiers.quant.layout import Rows

_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
_BITS = {"gptq": (4, 8), "awq": (4,)}
# Where in a word AWQ puts each of eight neighbouring outputs.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return (quantization or {}).get("quant_method") in ("gptq", "awq")


def check(quantization: Mapping[str, Any]) -> None:
    method, layout = quantization["quant_method"], _layout(quantization)
    start = f"The checkpoint is {method.upper()}"
    # GPTQModel lists the layers that have settings of their own.
    layers = dynamic.values() if isinstance(dynamic := quantization.get("dynamic"), dict) else ()
    own_bits = (own["bits"] for own in layers if isinstance(own, dict) and "bits" in own)
    for bits in (_bits(quantization), *own_bits):
        if bits not in _BITS[method]:
            raise unread(f"{start} of {bits!r} bits")
    if layout not in _LAYOUTS[method]:
        raise unread(f"{start} in the {layout!r} layout")
    for feature in ("rotation", "adapter"):
        if quantization.get(feature):
            raise unread(f"{start} with {feature} set")
    _group_size(quantization)


def expect(quantization: Mapping[str, Any], module: str, ndim: int) -> Expected | None:
    if is_left_float(quantization, module):
        return None
    method, size = quantization["quant_method"], _group_size(quantization)
    is_shuffled = size and quantization.get("desc_act") and not quantization.get("static_groups")
    if is_shuffled or _bits(quantization) != 4:
        return Expected(method.upper())
    is_symmetric = method == "gptq" and quantization.get("sym", True)
    return Expected(method.upper(), integer_holder(size, is_symmetric))


def read(
    files: Sequence[Path], quantization: Mapping[str, Any], groups_may_differ: bool = False
) -> dict[str, LazyTensor]:
    """Each layer as [outputs, inputs]. Zero points and groups are read, to find its format."""
    parts, bands = Parts(read_tensors(files)), (_Band(4 * MiB), _Band(MiB), _Band(MiB // 4))
    for module in parts.before(".qweight"):
        layer = _layer(parts, module, quantization, bands, groups_may_differ)
        parts.folded[f"{module}.weight"] = layer.lazy()
    return parts.finish()


def group_index(name: str, index: LazyTensor, cols: int, count: int) -> int | Callable[[], Tensor]:
    """The size of a group if `g_idx` has them in order, and otherwise a function that reads it."""
    groups = index.read().long()
    if groups.shape != (cols,) or not 0 <= int(groups.min()) <= int(groups.max()) < count:
        raise StorageError(f"The g_idx of {name} does not fit its {count} groups. Fetch it again.")
    size = max(int((groups == 0).sum()), 1)
    is_in_order = torch.equal(groups, torch.arange(cols, device="cpu") // size)
    return size if is_in_order and -(-cols // size) == count else lambda: index.read().long()


def _layer(
    parts: Parts,
    module: str,
    quantization: Mapping[str, Any],
    bands: Sequence[_Band],
    groups_may_differ: bool,
) -> ScaledMatrix:
    name, method = f"{module}.weight", quantization["quant_method"]
    words = parts.take(f"{module}.qweight", torch.int32)
    zeros, scales = parts.take(f"{module}.qzeros", torch.int32), parts.take(f"{module}.scales")
    count, rows = scales.shape
    # GPTQModel can give single layers other bits than the config's.
    fitting = (bits for bits in _BITS[method] if zeros.shape == (count, -(-rows * bits // 32)))
    if (bits := next(fitting, None)) is None:
        raise unread(f"{name} has about {32 * zeros.shape[1] // rows} bits, or parts that differ")
    is_awq = method == "awq"
    cols = len(words) if is_awq else len(words) * 32 // bits
    if words.shape[1] != (zeros.shape[1] if is_awq else rows):
        raise misfit(name, words.shape, scales, zeros)
    groups: int | Callable[[], Tensor] = min(_group_size(quantization) or cols, cols)
    if f"{module}.g_idx" in parts.left:
        index = parts.take(f"{module}.g_idx", torch.int32, torch.int64, ndim=(1,))
        groups = group_index(name, index, cols, count)
    elif quantization.get("desc_act") and count > 1 and not quantization.get("static_groups"):
        raise StorageError(f"The checkpoint lacks {module}.g_idx, which desc_act needs.")
    elif groups_may_differ and cols % count == 0:
        groups = cols // count
    elif isinstance(groups, int) and -(-cols // groups) != count:
        raise misfit(name, (rows, cols), scales)

    read_words, read_scales, read_zeros = map(_Band.transposed, bands, (words, scales, zeros))
    places, restore = _AWQ_PLACES if is_awq else None, _zero_points(quantization, bits)
    zero_rows = unpacked_down(lambda a, b: restore(read_zeros(a, b)), bits, places)

    def along(start: int, stop: int) -> Tensor:
        return unpack_along(read_words(start, stop), bits)

    middle = 1 << bits - 1
    is_symmetric = all(
        bool((unpack_along(restore(zeros.rows(0, stop)), bits) == middle).all())
        for stop in (1, count)
    )
    codes = unpacked_down(read_words, bits, places) if is_awq else along
    offsets = middle if is_symmetric else zero_rows
    shape = rows, cols
    return ScaledMatrix(name, method.upper(), shape, codes, read_scales, groups, offsets, bits == 4)


def _zero_points(quantization: Mapping[str, Any], bits: int) -> Callable[[Tensor], Tensor]:
    """Gives words of true zero points. GPTQ's first layout stores one less than each."""
    if _layout(quantization) != "gptq":
        return lambda words: words
    ones = 0x11111111 if bits == 4 else 0x01010101
    if "gptqmodel" in str(quantization.get("meta")).lower():
        # It subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        return lambda words: words + ones

    def each_alone(words: Tensor) -> Tensor:
        low = ones * ((1 << bits - 1) - 1)
        return ((words & low) + ones) ^ (words & ~low)

    return each_alone


class _Band:
    """The columns last read of some matrix. Without it, each tile would read the whole matrix.

    All layers of a checkpoint share one, so it holds about `nbytes` however they are read.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._held: tuple[Tensor, int, Tensor] | None = None

    def transposed(self, matrix: LazyTensor) -> Rows:
        flipped: Any = matrix.t()
        step = self._nbytes // (len(matrix) * matrix.itemsize)

        def rows(start: int, stop: int) -> Tensor:
            held, self._held = self._held, None
            if not (
                held and held[0] is matrix and 0 <= start - held[1] <= len(held[2]) + start - stop
            ):
                del held
                held = matrix, start, flipped.rows(start, max(stop, start + step))
            if stop < len(flipped):
                self._held = held
            return held[2][start - held[1] : stop - held[1]]

        return rows


def _layout(quantization: Mapping[str, Any]) -> str:
    method = quantization["quant_method"]
    if quantization.get("is_marlin_format"):
        return "marlin"
    if quantization.get("backend") == "llm-awq":
        return "llm-awq"
    keys = ("version", "checkpoint_format", "format")[method != "awq" :]
    named = next(filter(None, map(quantization.get, keys)), _LAYOUTS[method][0])
    return str(getattr(named, "value", named)).lower()


def _bits(quantization: Mapping[str, Any]) -> Any:
    return quantization.get("bits", quantization.get("w_bit", 4))


def _group_size(quantization: Mapping[str, Any]) -> int | None:
    """None where a whole row is one group."""
    size = quantization.get("group_size", quantization.get("q_group_size", 128))
    if type(size) is not int or (size <= 0 and size != -1):
        raise StorageError(f"In quantization_config, group_size={size!r} is not -1 or a size.")
    return None if size == -1 else size
