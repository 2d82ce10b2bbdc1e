"""Puts a saved adapter on a loaded model, for inference and without merging it."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer

from torch_tiers.errors import FormatError


def attach(model: Any, folder: Path, layers: Collection[str]) -> None:
    """`layers` are those that it has tensors for: peft would skip any that this model lacks."""
    modules = dict(model.named_modules())
    way_out = "Name the model that it was trained on."
    if missing := [name for name in layers if name not in modules]:
        raise FormatError(
            f"The adapter in {folder} changes {missing[0]}, which this model lacks. {way_out}"
        )
    try:
        PeftModel.from_pretrained(model, folder)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise FormatError(
            f"The adapter in {folder} does not fit this model ({cause}). {way_out}"
        ) from error
    adapted = {name for name, part in model.named_modules() if isinstance(part, LoraLayer)}
    if unmatched := sorted(adapted.symmetric_difference(layers)):
        raise FormatError(
            f"The adapter in {folder} and its config disagree on {unmatched[0]}. {way_out}"
        )
