"""Puts a saved adapter on a loaded model, without merging it."""

from __future__ import annotations

from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer

from torch_tiers._base import transformers_private
from torch_tiers.errors import FormatError
from torch_tiers.integrations.peft import recording
from torch_tiers.integrations.peft.adapter import (
    TOKENS,
    Adapter,
    copied_name,
    is_in_copy,
    plain_name,
)


def attach(model: Any, adapter: Adapter, trainable: bool = False) -> None:
    """Changes the model in place, and leaves it as transformers' `load_adapter` would."""
    folder, way_out = adapter.folder, "Name the model that it was trained on."
    # peft would skip any layer or tensor that this model lacks.
    known = {*dict(model.named_modules(remove_duplicate=False)), *model.state_dict()}
    layers = set(map(plain_name, adapter.updates))
    own = set() if adapter.is_lora else adapter.whole.keys() - known
    wanted = [*sorted(layers), *adapter.tokens, *adapter.whole, *adapter.copies]
    if missing := [name for name in wanted if name not in known and name not in own]:
        raise FormatError(
            f"The adapter in {folder} changes {missing[0]}, which this model lacks. {way_out}"
        )
    if shapes := adapter.vocabulary(model):
        # The adapter has all their rows.
        model.resize_token_embeddings(next(iter(shapes.values()))[0], mean_resizing=False)
    recording.mark_auto(model, False)  # The load has chosen the base for this adapter.
    try:
        # peft saves some tensors under two names, and would warn of one. We check them instead.
        wrapped = PeftModel.from_pretrained(
            model, folder, is_trainable=trainable, strict_adapter_check="ignore"
        )
    except (RuntimeError, ValueError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise FormatError(
            f"The adapter in {folder} does not fit this model ({cause}). {way_out}"
        ) from error
    if adapter.is_lora:
        found = {plain_name(n) for n, part in model.named_modules() if isinstance(part, LoraLayer)}
    else:
        saved = map(copied_name, get_peft_model_state_dict(wrapped, save_embedding_layers=False))
        found = {name for name in saved if name not in known and TOKENS not in name}
    held = [*model.state_dict()]
    copies = {copied_name(name) for name in held if is_in_copy(name)}
    tokens = {plain_name(name).partition(TOKENS)[0] for name in held if TOKENS in name}
    unplaced = (adapter.copies.keys() - copies) | (adapter.tokens.keys() - tokens)
    if unmatched := sorted(found ^ (layers | own) | unplaced):
        raise FormatError(
            f"The adapter in {folder} and its config disagree on {unmatched[0]}. {way_out}"
        )
    transformers_private.mark_own_adapter(model)
