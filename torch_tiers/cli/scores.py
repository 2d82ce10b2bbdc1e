"""`torch-tiers run` for a classifier or a reward model, which scores a text and writes none."""

from __future__ import annotations

import json
from typing import Any

import torch


def is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def print_scores(model: Any, tokenizer: Any, text: str, context: int, *, as_json: bool) -> None:
    """The logit of each label. The text goes in as it is: it may hold both sides of a chat."""
    from torch_tiers.chat.prompt import text_prompt  # It imports transformers.

    text_prompt(tokenizer, text, context)  # It refuses one that is too long.
    inputs = tokenizer(text, return_tensors="pt", verbose=False).to(model.device)
    with torch.inference_mode():
        logits = model(**inputs).logits[0].tolist()
    scores = {model.config.id2label[index]: logit for index, logit in enumerate(logits)}
    lines = (f"{label}\t{logit:.4f}" for label, logit in scores.items())
    print(json.dumps({"logits": scores}) if as_json else "\n".join(lines), flush=True)
