"""Merging a LoRA or DoRA adapter into a model whose weights have not been read yet."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from torch_tiers._base.paths import PathLike
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values
from torch_tiers.errors import FormatError
from torch_tiers.integrations.peft.adapter import Adapter, LowRank, plain_name
from torch_tiers.integrations.peft.starts import STARTS
from torch_tiers.integrations.peft.trained_base import packed_format, trained_base
from torch_tiers.quant.codecs import FLOAT_FORMATS, Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values, rows_of
from torch_tiers.tiers.module.install import set_tensor

Tensors = dict[str, torch.Tensor]

_TILE_ELEMENTS = 1 << 20
_SAMPLE_ROWS = 64
_LEAST_KEPT_SHARE = 0.75


def merge_adapter(
    model: Any, adapter_folder: PathLike, layouts: Mapping[str, Layout | None] | None = None
) -> dict[str, Layout | None]:
    """Replaces each adapted weight by one that adds the adapter, in fp32, as its rows are read.

    `layouts` says by name how the weights will be stored. Where that is fine enough, the base is
    first rounded as it was in training. Returns the layouts to use. Those differ if the adapter has
    resized the vocabulary, and are floats where packing would take much of the adapter's effect.
    An adapter that does not fit the model changes nothing.

        merge_adapter(request.build(), "./my-lora")
    """
    adapter, layouts = Adapter.open(adapter_folder), dict(layouts or {})
    adapter.check_mergeable()
    before = dict(model.named_parameters(remove_duplicate=False))
    before |= dict(model.named_buffers(remove_duplicate=False))
    vocabulary = adapter.vocabulary(model)
    for name, shape in vocabulary.items():
        if (layout := layouts.get(name)) is not None:
            layouts[name] = Layout.of(shape, layout.format)
    starts = _starts(model, before, adapter)
    bases, after = _sum(model, before, adapter, starts, vocabulary, layouts)
    if lossy := _lossy(before, bases, after, layouts):
        for name in lossy:
            layouts[name] = Layout.of(after[name].shape, FLOAT_FORMATS[after[name].dtype])
        _, after = _sum(model, before, adapter, starts, vocabulary, layouts)
    _assign(model, before, after)
    if vocabulary:
        model.config.get_text_config().vocab_size = next(iter(vocabulary.values()))[0]
    return layouts


def _starts(model: Any, before: Tensors, adapter: Adapter) -> dict[str, LowRank]:
    """By layer, the update less what its start took out of the base that it was trained over."""
    if adapter.start is None:
        return {}
    trained, found = before | trained_base(model, adapter.rounding, {}), {}
    for layer, update in adapter.updates.items():
        name, holder = _target(before, layer, adapter), plain_name(layer)
        base, module = _find(trained, name, adapter), model.get_submodule(holder)
        if base.ndim != 2 or isinstance(module, nn.Embedding):
            continue  # peft starts these from zero.
        if sum(tensor is before[name] for tensor in before.values()) > 1:
            raise FormatError(
                f"The start of the adapter in {adapter.folder} changed {name}, and what is tied to "
                "it. Run it without merging."
            )
        weight = plain_values(original_values(base).detach().float())
        weight, rank = weight.t() if isinstance(module, Conv1D) else weight, len(update.down)
        _check_shape(name, (len(update.up), update.down.shape[1]), weight.shape, adapter)
        scale = adapter.scale(name if adapter.targets_parameter(name) else holder, rank)
        up, down = STARTS[adapter.start](weight, rank, scale)
        found[layer] = dataclasses.replace(
            update, up=torch.cat([update.up, -up], 1), down=torch.cat([update.down, down])
        )
    return found


def _sum(
    model: Any,
    before: Tensors,
    adapter: Adapter,
    starts: Mapping[str, LowRank],
    vocabulary: Mapping[str, tuple[int, ...]],
    layouts: Mapping[str, Layout | None],
) -> tuple[Tensors, Tensors]:
    """The weights that low-rank updates are added to, and all of the model's tensors afterwards."""
    after = before | trained_base(model, adapter.rounding, layouts)

    def tied_to(name: str) -> list[str]:
        return [other for other in before if before[other] is before[name]]

    def fitted(name: str, values: torch.Tensor) -> torch.Tensor:
        old = _find(before, name, adapter)
        _check_shape(name, values.shape, vocabulary.get(name, old.shape), adapter)
        return values.to(old.dtype)

    for name, values in adapter.whole.items():
        values = fitted(name, values)
        after |= dict.fromkeys(tied_to(name), values)
    untouched = dict(after)
    for holder in adapter.tokens:
        name = f"{holder}.weight"
        table = _with_tokens(holder, _find(untouched, name, adapter), adapter)
        tied = [n for n in tied_to(name) if n.removesuffix(".weight") not in adapter.tokens]
        after |= dict.fromkeys([name, *tied], table)
    after |= {name: fitted(name, values) for name, values in adapter.copies.items()}
    for name, shape in vocabulary.items():
        _check_shape(name, shape, after[name].shape, adapter)
    bases = {}
    for layer, update in adapter.updates.items():
        name, holder = _target(before, layer, adapter), plain_name(layer)
        base = bases[name] = _find(after, name, adapter)
        is_parameter, module = adapter.targets_parameter(name), model.get_submodule(holder)
        count = len(base) if is_parameter and base.ndim == 3 else 1
        scale = adapter.scale(name if is_parameter else holder, max(len(update.down) // count, 1))
        if is_parameter and base.ndim == 3:
            after[name] = _merged_stack(name, base, module, update, scale, adapter)
        else:
            is_flipped = not is_parameter and isinstance(module, (nn.Embedding, Conv1D))
            after[name] = _merged(name, base, is_flipped, starts.get(layer, update), scale, adapter)
        if update.bias is not None:
            bias = _find(after, f"{holder}.bias", adapter)
            after[f"{holder}.bias"] = (plain_values(bias) + scale * update.bias).to(bias.dtype)
    return bases, after


def _target(tensors: Tensors, layer: str, adapter: Adapter) -> str:
    """The parameter that one of peft's layers changes. A module's first is wrapped innermost."""
    holder = plain_name(layer)
    own = (name for name in tensors if name.rpartition(".")[0] == holder)
    targets, depth = [*filter(adapter.targets_parameter, own)], layer.count(".base_layer")
    return targets[-1 - depth] if depth < len(targets) else f"{layer}.weight"


def _with_tokens(holder: str, table: torch.Tensor, adapter: Adapter) -> torch.Tensor:
    indices, trained = torch.tensor(adapter.token_indices(holder)), adapter.tokens[holder]
    size = max(len(table), int(indices.max()) + 1), *trained.shape[1:]
    _check_shape(f"{holder}.weight", size, table.shape, adapter)
    source = original_values(table).detach()

    def rows(start: int, stop: int) -> torch.Tensor:
        chosen = (start <= indices) & (indices < stop)
        values = plain_values(source[start:stop].float())
        return values.index_copy(0, indices[chosen] - start, trained[chosen].float())

    return LazyTensor.from_rows(table.shape, torch.float32, rows).to(table.dtype)


def _find(tensors: Mapping[str, torch.Tensor], name: str, adapter: Adapter) -> torch.Tensor:
    if name not in tensors:
        raise FormatError(
            f"The adapter in {adapter.folder} changes {name}, which this model does not have. "
            "Merge it into the model that it was trained on."
        )
    return tensors[name]


def _check_shape(name: str, found: Any, wanted: Any, adapter: Adapter) -> None:
    if tuple(found) != tuple(wanted):
        raise FormatError(
            f"The adapter in {adapter.folder} is for a {name} of shape {tuple(found)}, and this "
            f"model's is {tuple(wanted)}. Merge it into the model that it was trained on."
        )


def _merged(
    name: str, base: torch.Tensor, is_flipped: bool, update: LowRank, scale: float, adapter: Adapter
) -> torch.Tensor:
    """A weight that `is_flipped` is kept as (in, out), so DoRA's norm runs down each column."""
    left, right, magnitude = update.up.flatten(1), update.down.flatten(1), update.magnitude
    shape = (len(left), *update.down.shape[1:])
    if is_flipped:
        left, right, shape = right.t(), left.t(), shape[::-1]
    _check_shape(name, shape, base.shape, adapter)
    if magnitude is not None:
        _check_shape(f"{name}'s magnitude", [magnitude.numel()], update.up.shape[:1], adapter)
    source, step = original_values(base).detach(), max(_TILE_ELEMENTS // right.shape[1], 1)

    def summed(start: int, stop: int) -> torch.Tensor:
        rows = plain_values(source[start:stop].float()).flatten(1)
        return torch.addmm(rows, left[start:stop], right, alpha=scale)

    @functools.cache
    def column_norms() -> torch.Tensor:
        squares = (summed(row, row + step).square().sum(0) for row in range(0, len(left), step))
        return functools.reduce(torch.add, squares).sqrt()

    def rows(start: int, stop: int) -> torch.Tensor:
        values = summed(start, stop)
        if magnitude is not None and is_flipped:
            values *= magnitude.flatten() / column_norms()
        elif magnitude is not None:
            values *= magnitude.reshape(-1, 1)[start:stop] / values.norm(dim=1, keepdim=True)
        return values.view(-1, *shape[1:])

    return LazyTensor.from_rows(shape, torch.float32, rows).to(base.dtype)


def _merged_stack(
    name: str, base: torch.Tensor, experts: Any, update: LowRank, scale: float, adapter: Adapter
) -> torch.Tensor:
    """peft keeps the factors of all experts in one pair of matrices."""
    count, height, width = base.shape
    if len(update.down) % count:
        raise FormatError(
            f"The adapter in {adapter.folder} is not for a {name} of {count} experts. Merge it "
            "into the model that it was trained on."
        )
    left = update.up.unflatten(1, (-1, count)).permute(2, 0, 1)
    right = update.down.unflatten(0, (count, -1))
    if getattr(experts, "is_transposed", False):
        left, right = right.mT, left.mT
    _check_shape(name, (count, left.shape[1], right.shape[2]), base.shape, adapter)
    source = original_values(base).detach()

    def rows(start: int, stop: int) -> torch.Tensor:
        parts = []
        for index in range(start // height, -(-stop // height)):
            span = slice(max(start - index * height, 0), stop - index * height)
            values = plain_values(source[index, span].float())
            parts.append(torch.addmm(values, left[index, span], right[index], alpha=scale))
        return torch.cat(parts)

    merged = LazyTensor.from_rows((count * height, width), torch.float32, rows)
    return merged.view(base.shape).to(base.dtype)


def _assign(
    model: Any, before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]
) -> None:
    changed = {id(after[name]): before[name] for name in before if after[name] is not before[name]}
    made: dict[int, torch.Tensor] = {}
    for name, tensor in after.items():
        if id(tensor) in changed:
            if id(tensor) not in made:
                is_parameter = isinstance(changed[id(tensor)], nn.Parameter)
                made[id(tensor)] = nn.Parameter(tensor, False) if is_parameter else tensor
            set_tensor(model, name, made[id(tensor)])
    if any(after.get(a) is not after.get(b) for a, b in model.all_tied_weights_keys.items()):
        # Whoever loads the result would tie them again, and drop one of the two.
        model.all_tied_weights_keys = {}
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _lossy(
    before: Tensors, bases: Tensors, after: Tensors, layouts: Mapping[str, Layout | None]
) -> list[str]:
    """The changed weights that must be stored as floats to give the model that was trained.

    Values that a checkpoint has rounded already would snap back to its grid, or gain its error once
    more.
    """
    packed = {n: x for n in after if (x := layouts.get(n)) is not None and x.format.packed}
    changed = (name for name in packed if after[name] is not before[name])
    lossy = [name for name in changed if packed_format(before[name]) == packed[name].format]
    others = {name: packed[name] for name in bases if name in packed and name not in lossy}
    return lossy if _keeps_change(bases, after, others) else [*lossy, *others]


def _keeps_change(bases: Tensors, after: Tensors, layouts: Mapping[str, Layout]) -> bool:
    """Packs the first rows of each weight with and without the adapter, and compares the two.

    What counts is how much of their difference lies along the adapter's change. The rest is noise
    like any rounding's, however much larger than the change it may be.
    """
    kept = squared_change = 0.0
    for name, layout in layouts.items():
        pair = (original_values(tensors[name]).float() for tensors in (bases, after))
        old, new = (rows_of(each, layout)(0, min(_SAMPLE_ROWS, layout.rows)) for each in pair)
        kept += float(((_rounded(new, layout) - _rounded(old, layout)) * (new - old)).sum())
        squared_change += float((new - old).square().sum())
    return kept >= _LEAST_KEPT_SHARE * squared_change


def _rounded(rows: torch.Tensor, layout: Layout) -> torch.Tensor:
    layout.decode(layout.encode(rows, Loss()), out := rows.new_empty(rows.shape))
    return out
