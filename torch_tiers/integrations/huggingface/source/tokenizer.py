"""The tokenizer that belongs to a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers

from torch_tiers.errors import TiersError, worded
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.gguf_file import open_named
from torch_tiers.integrations.huggingface.source.model_source import Source, read_json
from torch_tiers.integrations.huggingface.source.repository import one_line

_REMEDY = "Save one in its folder" + worded(", or pass token ids", "")
_ADDED_TOKENS = '"added_tokens":'
_HEAD_CHARACTERS = 1 << 21


class NoTokenizer(TiersError):
    """The model comes without one that can be loaded."""


def tokenizer_of(source: Source) -> Any:
    if source.gguf is not None:
        return _from_gguf(source.name, source.gguf.tokenizer())
    repository, trust = source.repository, bool(source.load_options.get("trust_remote_code"))
    if not trust and "tokenizer.json" in repository.known_names():
        # transformers would ask the hub again at each start, also for the files that it lacks.
        repository = repository.with_files(("tokenizer*.json", *file_names.TOKENIZER))
    return _from_files(source.name, repository.options | {"trust_remote_code": trust})


def special_token_id(source: Source, role: str) -> int | None:
    """The id of `eos_token` or its like.

    A loaded tokenizer takes up to 300 MB, which a budget may lack. So it is loaded only where its
    config and its list of added tokens do not tell.
    """
    if source.gguf is not None:
        return source.gguf.fields.get(f"{role}_id")
    if (path := source.file(file_names.TOKENIZER_CONFIG)) is not None:
        config = read_json(path)
        added = config.get("added_tokens_decoder")
        if added is None and source.file("special_tokens_map.json") is None:
            added = _added_tokens(source.file("tokenizer.json"))
        if added is not None and role in config:
            token = config[role]
            if (text := token.get("content") if isinstance(token, dict) else token) is None:
                return None
            if found := [index for index, each in added.items() if each["content"] == text]:
                return int(found[0])
    return getattr(tokenizer_of(source), f"{role}_id")


def _added_tokens(path: Path | None) -> dict[int, Any] | None:
    """By id. They come before the vocabulary in tokenizer.json. None if they are not there."""
    if path is None:
        return None
    with path.open(encoding="utf-8", errors="replace") as file:
        rest = file.read(_HEAD_CHARACTERS).partition(_ADDED_TOKENS)[2]
    try:
        return {each["id"]: each for each in json.JSONDecoder().raw_decode(rest.lstrip())[0]}
    except ValueError:
        return None


def load_tokenizer(name: str, hub_options: Any) -> Any:
    """For a model that is loaded already, by its `name_or_path`."""
    if not name:
        raise NoTokenizer("This model has no name to find a tokenizer by. Pass token ids.")
    if (found := open_named(name, **hub_options)) is not None:
        return _from_gguf(name, found.model.tokenizer())
    return _from_files(name, hub_options)


def _from_gguf(name: str, tokenizer: Any) -> Any:
    if tokenizer is None:
        raise NoTokenizer(
            f"{name} has no tokenizer. {worded('Pass token ids', 'Use a file that has one')}."
        )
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
