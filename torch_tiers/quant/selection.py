"""Which parameters are converted, and to which layout. Only names and shapes are read."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_tiers import kernels
from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs import FLOAT_FORMATS, FORMATS, Codec, find_format
from torch_tiers.quant.layout import LEAST_COLS, Layout, matrix_cols
from torch_tiers.quant.parameters import Slot

Skip = str | Iterable[str] | Callable[..., bool] | None
"""Names or globs of parameters or modules, or a predicate of `(name)` or `(name, parameter)`."""

Formats = str | Mapping[str, str]
"""A format, or one for each name or glob: `{"*.down_proj": "int8", "*": "q4"}`."""

VECTOR = "a vector"

_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Selection:
    """By each slot's first name: its layout, or why it stays as it is."""

    layouts: dict[str, Layout]
    skipped: dict[str, str]


def select(module: nn.Module, slots: list[Slot], format: Formats, skip: Skip = ()) -> Selection:
    skipped = dict.fromkeys(skipped_names(slots, skip), "named in skip")
    formats = _formats(slots, format)
    head, layouts = output_head(module), {}
    probed: dict[object, bool] = {}
    stacks = [slot for slot in slots if _is_stack(slot)]
    for slot in slots:
        if slot.name in skipped:
            continue
        tensor = slot.tensor
        if nn.parameter.is_lazy(tensor):
            skipped[slot.name] = "not initialised yet"
        elif tensor.dtype not in FLOAT_FORMATS or tensor.layout != torch.strided:
            skipped[slot.name] = "not a dense float tensor"
        elif tensor.ndim < 2:
            skipped[slot.name] = VECTOR
        elif slot.name not in formats:
            skipped[slot.name] = "matched by no pattern in format"
        elif not formats[slot.name][1] and _is_router(slot, stacks):
            skipped[slot.name] = "routes to experts"
        else:
            chosen, is_named = formats[slot.name]
            is_table = any(h is head or isinstance(h, _TABLES) for h, _ in slot.holders)
            if is_table and chosen.for_tables and not is_named:
                chosen = FORMATS[chosen.for_tables]
            transposed = chosen.packed and _multiplies_from_the_right(slot, probed)
            layout = Layout.of(tensor.shape, chosen, transposed)
            cols = matrix_cols(tensor.shape, transposed)
            if cols < LEAST_COLS or tensor.numel() // cols < kernels.PANEL:
                skipped[slot.name] = "too small or narrow"
            elif chosen.packed and layout.nbytes >= tensor.numel() * tensor.element_size():
                skipped[slot.name] = "no smaller when packed"
            else:
                layouts[slot.name] = layout
    return Selection(layouts, skipped)


def check_formats(format: Formats) -> None:
    """Raises for an unknown format, before any work is done."""
    for name in format.values() if isinstance(format, Mapping) else [format]:
        find_format(name)


def check_calibratable(format: Formats | None) -> None:
    names = format.values() if isinstance(format, Mapping) else [format]
    if not any(name == "auto" or (name and find_format(name).can_calibrate) for name in names):
        able = sorted((x for x in FORMATS.values() if x.can_calibrate), key=lambda x: x.bits)
        listed = ", ".join(x.name for x in able)
        raise FormatError(f"calibration is for {listed} or auto, not for {format!r}.")


def label(format: Formats) -> str:
    """How a report names the format that was asked for."""
    return "mixed" if isinstance(format, Mapping) else find_format(format).name


def _formats(slots: list[Slot], format: Formats) -> dict[str, tuple[Codec, bool]]:
    """Each slot's format, and whether a pattern singled the slot out. The first match counts."""
    found: dict[str, tuple[Codec, bool]] = {}
    by_name = {slot.name: slot for slot in slots}
    for pattern, name in format.items() if isinstance(format, Mapping) else [("*", format)]:
        chosen = find_format(name)
        matched = [by_name[pattern]] if pattern in by_name else matching(slots, pattern)
        if not matched and pattern != "*":
            raise _no_match("format", repr(pattern), slots)
        for slot in matched:
            found.setdefault(slot.name, (chosen, pattern != "*"))
    return found


def _no_match(argument: str, rule: str, slots: list[Slot]) -> FormatError:
    examples = ", ".join(slot.name for slot in slots[:2] + slots[2:][-1:])
    return FormatError(f"In {argument}, {rule} matches no parameter. Names look like {examples}.")


def is_lookup_table(slot: Slot) -> bool:
    """Whether only some of its rows are ever needed at a time."""
    return all(isinstance(holder, _TABLES) for holder, _ in slot.holders)


def skipped_names(slots: list[Slot], skip: Skip) -> list[str]:
    """The slots that `skip` names. A tied parameter is named by any of its names."""
    rules: list[Any] = [skip] if isinstance(skip, str) or callable(skip) else list(skip or ())
    found: dict[str, None] = {}
    for rule in rules:
        matched = _by_predicate(slots, rule) if callable(rule) else matching(slots, rule)
        if not matched:
            raise _no_match("skip", "the predicate" if callable(rule) else repr(rule), slots)
        found.update(dict.fromkeys(slot.name for slot in matched))
    return list(found)


def matching(slots: list[Slot], pattern: str) -> list[Slot]:
    """Slots at or below a name or glob. If it names nothing from the top, it may name an end."""
    if not isinstance(pattern, str):
        raise FormatError(f"{pattern!r} is neither a name, a glob nor a predicate.")
    for prefix in ("", "*."):
        globs = prefix + pattern, f"{prefix}{pattern}.*"
        found = [s for s in slots if any(fnmatchcase(n, g) for n in s.names for g in globs)]
        if found:
            break
    return found


def _by_predicate(slots: list[Slot], predicate: Callable[..., bool]) -> list[Slot]:
    required = [p for p in inspect.signature(predicate).parameters.values() if p.default is p.empty]
    count = 1 if len(required) < 2 else 2
    return [s for s in slots if any(predicate(*(name, s.tensor)[:count]) for name in s.names)]


def _is_stack(slot: Slot) -> bool:
    """Whether it is one matrix for each of several experts, and no convolution's filters."""
    if nn.parameter.is_lazy(slot.tensor) or slot.tensor.ndim != 3:
        return False
    is_filter = any(hasattr(holder, "kernel_size") for holder, _ in slot.holders)
    return not is_filter and min(slot.tensor.shape[1:]) >= LEAST_COLS


def _is_router(slot: Slot, stacks: list[Slot]) -> bool:
    """Whether it has a row for each expert of a stack nearby. A small error there flips routes."""
    shape, parent = slot.tensor.shape, slot.name.split(".")[:-2]
    return len(shape) == 2 and any(
        stack.tensor.shape[0] == shape[0]
        and shape[1] in stack.tensor.shape[1:]
        and stack.name.split(".")[: len(parent)] == parent
        for stack in stacks
    )


def output_head(module: nn.Module) -> nn.Module | None:
    find = getattr(module, "get_output_embeddings", None)
    return find() if callable(find) else None


def _multiplies_from_the_right(slot: Slot, probed: dict[object, bool]) -> bool:
    """Whether a leaf module computes `x @ weight`, as GPT-2's layers do, and not `x @ weight.T`."""
    (holder, attribute), shape = slot.holders[0], slot.tensor.shape
    if _is_stack(slot):
        # transformers' experts say so. Llama 4's do not, but their two stacks' shapes tell.
        return getattr(holder, "is_transposed", _has_inputs_first(holder)) is True
    if len(shape) != 2 or len(slot.holders) > 1 or next(holder.children(), None) is not None:
        return False
    if isinstance(holder, (nn.Linear, nn.RNNBase, *_TABLES)):
        return False
    key = type(holder), attribute, shape
    if key not in probed:
        probed[key] = _probe(holder, attribute)
    return probed[key]


def _has_inputs_first(holder: nn.Module) -> bool:
    """Whether its stacks are [experts, width, gates and ups] and [experts, hidden, width]."""
    up, down = (tensor_tables(holder)[0].get(name) for name in ("gate_up_proj", "down_proj"))
    if up is None or down is None or down.ndim != 3:
        return False
    count, hidden, width = down.shape
    return up.shape == (count, width, 2 * hidden)


class _Seen(Exception):
    """Ends a probe at the first product that involves the weight."""


class _Probe(TorchFunctionMode):
    _PRODUCTS = frozenset({"mm", "addmm", "matmul", "__matmul__"})

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._PRODUCTS and args and args[-1] is self.weight:
            raise _Seen
        return func(*args, **(kwargs or {}))


def _probe(holder: nn.Module, attribute: str) -> bool:
    """Runs a stand-in for the module on `meta`, so nothing is read and the module is untouched."""
    stand_in = copy.copy(holder)
    for key, value in vars(holder).items():
        if isinstance(value, (dict, list, set)):
            vars(stand_in)[key] = copy.copy(value)
    for name, tensor in (*holder.named_parameters(), *holder.named_buffers()):
        on_meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if name in tensor_tables(holder)[0]:
            on_meta = nn.Parameter(on_meta, requires_grad=False)
        setattr(stand_in, name, on_meta)
    weight = getattr(stand_in, attribute)
    try:
        with _Probe(weight):
            type(holder).forward(stand_in, weight.new_empty(1, weight.shape[0]))
    except Exception as outcome:
        # Any other error is an answer too: the module does not take such an input.
        return isinstance(outcome, _Seen)
    return False
