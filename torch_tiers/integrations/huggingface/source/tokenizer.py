"""The tokenizer that belongs to a model."""

from __future__ import annotations

from typing import Any

import transformers

from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import one_line


def tokenizer_of(source: Source) -> Any:
    trust = {"trust_remote_code": bool(source.load_options.get("trust_remote_code"))}
    return load_tokenizer(source.name, source.repository.options | trust)


def load_tokenizer(name: str, hub_options: Any) -> Any:
    remedy = "Save one in its folder, or pass token ids"
    if not name:
        raise TiersError("This model has no name to find a tokenizer by. Pass token ids.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_options)
    # Each kind of tokenizer fails in its own way without its files.
    except Exception as error:
        raise TiersError(
            f"{name} has no usable tokenizer ({one_line(error)}). {remedy}."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise TiersError(f"{name} has no tokenizer. {remedy}.")
    return tokenizer
