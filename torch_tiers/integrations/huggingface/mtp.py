"""A head for multi-token prediction (MTP) in a model's budget, and in the files that are written.

The head stays out of the model's modules, so that `state_dict`, adapters and optimizers see the
model that transformers has. It is planned after the model, and so changes none of its formats.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers._base.notes import notes
from torch_tiers.checkpoints.lazy_tensor import values_for
from torch_tiers.engine import drafting
from torch_tiers.engine.drafters.mtp import sequence_bytes
from torch_tiers.errors import FormatError
from torch_tiers.fusion.fuse import fuse
from torch_tiers.integrations.huggingface import experts
from torch_tiers.integrations.huggingface.source import mtp_skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.mtp_names import BLOCK, MtpNames
from torch_tiers.loading.format_choice import FormatChoice, as_stored, in_formats
from torch_tiers.loading.load_plan import HeadPlan, LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.quant.codecs import FORMATS
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.tensor import rows_of
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.module.weights_file import TensorToWrite


def planned(
    source: Source, options: LoadOptions, model: Any, plan: LoadPlan, *, is_outline: bool
) -> LoadPlan:
    """The plan with the checkpoint's head, unless it has none or the head would do harm."""
    if not (options.speculate and options.optimize) or options.training:
        return plan
    needs = plan.split.needs
    try:
        if (head := mtp_skeleton.find_head(source, model, is_outline=is_outline)) is None:
            return plan
        if plan.split.budget.gpu_bytes:
            return _without(model, plan, "it runs only on the CPU")
        choice = _choose_formats(head, model, plan.choice, needs.is_saved)
        # With no cache it is converted as it is placed, when it is too late to leave it out.
        if not (is_outline or needs.is_saved or needs.stored_bytes):
            _check_values(choice)
    except FormatError as reason:
        return _without(model, plan, str(reason))
    ram_bytes = options.batch * sequence_bytes(head, options.context)
    both = plan.with_head(HeadPlan(head, choice), source.name, ram_bytes)
    if both.split.problem() is not None:
        return _without(model, plan, "the budget has no room for it")
    splits = (plan.split, both.split), (plan.split.filled, both.split.filled)
    if any(after.is_streamed and not before.is_streamed for before, after in splits):
        return _without(model, plan, "it would send weights to disk")
    return both


def attach(model: Any, plan: LoadPlan) -> None:
    """Once both are placed."""
    if plan.head is None:
        return
    head, names = plan.head.module, MtpNames.of(model.config)
    own_names = {name: names.stored(name) for name in head.state_dict()}
    fuse(head)
    experts.adopt(head)
    mtp_skeleton.share_ends(head, model)
    held = drafting.Head(head, own_names, hooks.store_of(model))
    vars(model)[drafting.KEY] = dataclasses.replace(drafting.Drafting.of(model), head=held)
    notes(model)[drafting.HEAD_NOTE] = "loaded"


def drop_if_left_behind(model: Any) -> None:
    """A head would keep the memory of a budget that the model has left."""
    setting = drafting.Drafting.of(model)
    if setting.head is not None and setting.head.store is not hooks.store_of(model):
        vars(model)[drafting.KEY] = dataclasses.replace(setting, head=None)
        notes(model)[drafting.HEAD_NOTE] = "not used: the model has come under another budget"


def loaded_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Those of the model's head, if it has one, by the names that a checkpoint gives them."""
    if (head := drafting.Drafting.of(model).head) is None:
        return {}
    state = head.model.state_dict(keep_vars=True)
    return {stored: state[name] for name, stored in head.stored_names.items()}


def converted_tensors(
    source: Source, model: Any, choice: FormatChoice, keeps_quantized: bool
) -> dict[str, TensorToWrite]:
    """The same from a checkpoint, in formats like those of the model.

    Raises `FormatError` for a head that is damaged or of an unknown kind.
    """
    if (head := mtp_skeleton.find_head(source, model)) is None:
        return {}
    names, tensors = MtpNames.of(model.config), {}
    _check_values(choice := _choose_formats(head, model, choice, keeps_quantized))
    for own, tensor in head.state_dict(keep_vars=True).items():
        layout = choice.layouts.get(name := names.stored(own))
        tensors[name] = TensorToWrite(values_for(tensor, layout, name), layout)
    return tensors


def _without(model: Any, plan: LoadPlan, reason: str) -> LoadPlan:
    notes(model)[drafting.HEAD_NOTE] = f"not used: {reason}"
    return plan


def _check_values(choice: FormatChoice) -> None:
    """No packed format holds a weight that is not finite."""
    for slot in choice.slots:
        if (layout := choice.layouts.get(slot.name)) is not None:
            rows, step = rows_of(slot.tensor, layout), layout.tile_rows
            tiles = (rows(at, min(at + step, layout.rows)) for at in range(0, layout.rows, step))
            if not all(tile.isfinite().all() for tile in tiles):
                raise FormatError(f"{slot.name} is not finite")


def _choose_formats(head: Any, model: Any, main: FormatChoice, is_kept: bool) -> FormatChoice:
    """Its slots get the names that a checkpoint gives them, which none of the model's has."""
    is_kept |= main.format is None and not head.model.eh_proj.weight.is_meta
    formats = {} if is_kept else _like_last_block(head, main)
    choice = (
        in_formats(head, formats, (), head.dtype) if formats else as_stored(head, (), head.dtype)
    )
    stored = MtpNames.of(model.config).stored
    slots = [Slot(slot.tensor, [stored(slot.name)], slot.holders) for slot in choice.slots]
    layouts = {stored(name): layout for name, layout in choice.layouts.items()}
    return FormatChoice(main.format, slots, layouts, {}, {})


def _like_last_block(head: Any, main: FormatChoice) -> Mapping[str, str]:
    """Each weight takes the format of its last namesake in the model, or else the commonest.

    Nothing can be converted to a format that is only kept, such as FP8. `int8` stands in for it.
    """
    own = {s.name: main.layouts[s.name].format.name for s in main.slots if s.name in main.layouts}
    formats = {name: format if format in FORMATS else "int8" for name, format in own.items()}
    endings = {f".{name.removeprefix(BLOCK)}": name for name, _ in head.named_parameters()}
    found = {
        name: format
        for other, format in formats.items()
        for ending, name in endings.items()
        if other.endswith(ending)
    }
    return found | {"*": statistics.mode(formats.values())} if formats else {}
