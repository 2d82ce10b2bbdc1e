"""The tokenizer that belongs to a model."""

from __future__ import annotations

from typing import Any

import transformers

from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.source.gguf_file import open_named
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import one_line

_REMEDY = "Save one in its folder, or pass token ids"


class NoTokenizer(TiersError):
    """The model comes without one that can be loaded."""


def tokenizer_of(source: Source) -> Any:
    if source.gguf is not None:
        return _from_gguf(source.name, source.gguf.tokenizer())
    trust = {"trust_remote_code": bool(source.load_options.get("trust_remote_code"))}
    return _from_files(source.name, source.repository.options | trust)


def load_tokenizer(name: str, hub_options: Any) -> Any:
    """For a model that is loaded already, by its `name_or_path`."""
    if not name:
        raise NoTokenizer("This model has no name to find a tokenizer by. Pass token ids.")
    if (found := open_named(name, **hub_options)) is not None:
        return _from_gguf(name, found.model.tokenizer())
    return _from_files(name, hub_options)


def _from_gguf(name: str, tokenizer: Any) -> Any:
    if tokenizer is None:
        raise NoTokenizer(f"{name} has no tokenizer. Pass token ids.")
    tokenizer.name_or_path = name
    return tokenizer


def _from_files(name: str, hub_options: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_options)
    # Each kind of tokenizer fails in its own way without its files.
    except Exception as error:
        reason = one_line(error)
        raise NoTokenizer(f"{name} has no usable tokenizer ({reason}). {_REMEDY}.") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise NoTokenizer(f"{name} has no tokenizer. {_REMEDY}.")
    return tokenizer
