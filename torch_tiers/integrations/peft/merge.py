"""Merging a LoRA or DoRA adapter into a model whose weights have not been read yet."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from torch_tiers._base.paths import PathLike
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values
from torch_tiers.errors import FormatError, TiersWarning
from torch_tiers.integrations.peft.adapter import Adapter, LowRank
from torch_tiers.integrations.peft.trained_base import trained_base
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values, rows_of

_TILE_ELEMENTS = 1 << 20
_SAMPLE_ROWS = 64
_LEAST_KEPT_SHARE = 0.75


def merge_adapter(
    model: Any, adapter_folder: PathLike, layouts: Mapping[str, Layout | None] | None = None
) -> dict[str, Layout | None]:
    """Replaces each adapted weight by one that adds the adapter, in fp32, as its rows are read.

    `layouts` says by name how the weights will be stored. Where that is fine enough, the base is
    first rounded as it was in training. If packing would take much of the adapter's effect, there
    is a warning. Returns the layouts to use, which differ if the adapter has resized the
    vocabulary. An adapter that does not fit the model changes nothing.

        merge_adapter(request.build(), "./my-lora")
    """
    adapter = Adapter.open(adapter_folder)
    before = dict(model.named_parameters(remove_duplicate=False))
    before |= dict(model.named_buffers(remove_duplicate=False))
    after = before | trained_base(model, adapter, layouts or {})
    vocabulary = _vocabulary(model, adapter) if adapter.whole else {}
    for name, values in adapter.whole.items():
        old = _find(before, name, adapter)
        _check_shape(name, values.shape, vocabulary.get(name, old.shape), adapter)
        # A module that was saved whole is a copy, so what was tied to it keeps the old values.
        tied = [name] if adapter.is_copy(name) else [n for n in before if before[n] is old]
        after |= dict.fromkeys(tied, values.to(old.dtype))
    changes = {}
    for holder, update in adapter.updates.items():
        name = f"{holder}.weight"
        base = _find(after, name, adapter)
        after[name] = _merged(name, base, model.get_submodule(holder), update, adapter)
        changes[name] = base, after[name]
        if update.bias is not None:
            bias = _find(after, f"{holder}.bias", adapter)
            after[f"{holder}.bias"] = (plain_values(bias) + update.scale * update.bias).to(
                bias.dtype
            )
    for name, shape in vocabulary.items():
        _check_shape(name, shape, after[name].shape, adapter)
    _assign(model, before, after)
    if vocabulary:
        model.config.get_text_config().vocab_size = next(iter(vocabulary.values()))[0]
    layouts = dict(layouts or {})
    for name, shape in vocabulary.items():
        if (layout := layouts.get(name)) is not None:
            layouts[name] = Layout.of(shape, layout.format)
    _warn_of_loss(changes, layouts)
    return layouts


def _vocabulary(model: Any, adapter: Adapter) -> dict[str, tuple[int, ...]]:
    """By name, the shapes of the embeddings and the head, if the adapter has resized them."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tensors = {
        f"{prefix}.{name}": tensor
        for prefix, module in model.named_modules()
        if module in ends
        for name, tensor in module.named_parameters()
    }
    for name, tensor in tensors.items():
        if (rows := len(adapter.whole.get(name, tensor))) != len(tensor):
            return {name: (rows, *tensor.shape[1:]) for name, tensor in tensors.items()}
    return {}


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
    name: str, base: torch.Tensor, holder: nn.Module, update: LowRank, adapter: Adapter
) -> torch.Tensor:
    left, right, magnitude = update.up.flatten(1), update.down.flatten(1), update.magnitude
    shape = (len(left), *update.down.shape[1:])
    # These keep their weight as (in, out), so DoRA's norm runs down each column.
    is_flipped = isinstance(holder, (nn.Embedding, Conv1D))
    if is_flipped:
        left, right, shape = right.t(), left.t(), shape[::-1]
    _check_shape(name, shape, base.shape, adapter)
    if magnitude is not None:
        _check_shape(f"{name}'s magnitude", [magnitude.numel()], update.up.shape[:1], adapter)
    source, step = original_values(base).detach(), max(_TILE_ELEMENTS // right.shape[1], 1)

    def summed(start: int, stop: int) -> torch.Tensor:
        rows = plain_values(source[start:stop].float()).flatten(1)
        return torch.addmm(rows, left[start:stop], right, alpha=update.scale)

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
            holder, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(holder), attribute, made[id(tensor)])
    if any(after.get(a) is not after.get(b) for a, b in model.all_tied_weights_keys.items()):
        # Whoever loads the result would tie them again, and drop one of the two.
        model.all_tied_weights_keys = {}
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _warn_of_loss(
    changes: Mapping[str, tuple[torch.Tensor, torch.Tensor]], layouts: Mapping[str, Layout | None]
) -> None:
    """Packs the first rows of each weight with and without the adapter, and compares the two.

    What counts is how much of their difference lies along the adapter's change. The rest is noise
    like any rounding's, however much larger than the change it may be.
    """
    kept, squared_change, formats = 0.0, 0.0, set()
    for name, pair in changes.items():
        if (layout := layouts.get(name)) is not None and layout.format.packed:
            stop = min(_SAMPLE_ROWS, layout.rows)
            old, new = (rows_of(original_values(t).float(), layout)(0, stop) for t in pair)
            kept += float(((_rounded(new, layout) - _rounded(old, layout)) * (new - old)).sum())
            squared_change += float((new - old).square().sum())
            formats.add(layout.format.name)
    if kept < _LEAST_KEPT_SHARE * squared_change:
        warnings.warn(
            f"Much of the adapter is lost in rounding to {' and '.join(sorted(formats))}, whose "
            f"error is {min(1 - kept / squared_change, 1):.0%} of the adapter's change, turned "
            "against it. The merged model will answer more like the base than the tuned one does. "
            "Merge into bf16, or load the adapter on top of the base.",
            TiersWarning,
            stacklevel=3,
        )


def _rounded(rows: torch.Tensor, layout: Layout) -> torch.Tensor:
    layout.decode(layout.encode(rows, Loss()), out := rows.new_empty(rows.shape))
    return out
