"""The keys that describe a tokenizer to llama.cpp."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.checkpoints.gguf.preview import preview
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf.tokenizer_check import PROBE, first_difference
from torch_tiers.integrations.huggingface.gguf.vocabulary import (
    METASPACE,
    NEVER_STRIPPING,
    SPACE,
    SPECIAL_TOKENS,
    STRIPPING_NAME,
    TEMPLATE_NAME,
    splittings,
)
from torch_tiers.memory.heap import trim_heap

NO_VOCABULARY = {"tokenizer.ggml.model": "none"}

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


def copied_keys(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """The tokenizer of another GGUF file, for a model that may have been resized since."""
    own = metadata.under("tokenizer")
    # Suppressed tokens belong to the generation config, which may have changed.
    keys = {key: own.get(key) for key in own if key != "ggml.suppress_tokens"}
    for key, value in keys.items():
        if key.endswith("_token_id") and type(value) is int:
            keys[key] = value % 2**32
    fillers = {"ggml.tokens": None, "ggml.token_type": int(TokenType.UNUSED), "ggml.scores": 0.0}
    for key, filler in fillers.items():
        if isinstance(values := keys.get(key), list):
            more = range(len(values), vocab_size)
            keys[key] = values[:vocab_size] + [
                _unused(i) if filler is None else filler for i in more
            ]
    return {f"tokenizer.{key}": value for key, value in keys.items()}


def tokenizer_keys(tokenizer: Any, vocab_size: int, path: Path, name: str) -> dict[str, Any]:
    """The keys that give its ids when they are read back, and the file's name, which bears on that.

    `vocab_size` is the model's. Raises if there are no such keys.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(model := backend.model, tokenizers.models.BPE):
        raise _unknown(tokenizer, "is not BPE")
    if model.dropout:
        raise _unknown(tokenizer, "drops merges at random")
    named = {"general.name": model_name(name, tokenizer)}
    for describe in _kinds(tokenizer) if model.byte_fallback else [_byte_level]:
        # The keys are held only as bytes while there are two tokenizers.
        metadata = preview(path, named | _described(tokenizer, vocab_size, describe)).metadata
        trim_heap()
        if (text := first_difference(tokenizer, metadata, vocab_size)) is None:
            trim_heap()
            return {key: metadata.get(key) for key in metadata}
    raise FormatError(
        f"From GGUF, llama.cpp would read {text!r} as other tokens than the tokenizer of "
        f"{tokenizer.name_or_path} does. GGUF has no place for a normalizer, legacy=True, an added "
        f"token's lstrip, rstrip or single_word, or a token past the model's {vocab_size:,}. Use "
        "a tokenizer without these, or write a folder instead."
    )


def _kinds(tokenizer: Any) -> list[Callable[..., dict[str, Any]]]:
    """Every llama.cpp reads the first, but that adds its space even to a text that has one."""
    adds_once = tokenizer.tokenize(" a") == tokenizer.tokenize("a")
    return [_metaspace] if adds_once else [_sentencepiece, _metaspace]


def _described(
    tokenizer: Any, vocab_size: int, describe: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    trim_heap()
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = [tokenizer.backend_tokenizer.id_to_token(index) for index in range(vocab_size)]
    types = [TokenType.UNUSED if text is None else TokenType.NORMAL for text in tokens]
    tokens = [_unused(index) if text is None else text for index, text in enumerate(tokens)]
    added = {i: x for i, x in tokenizer.added_tokens_decoder.items() if i < vocab_size}
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    keys = describe(tokenizer, model, tokens, types)
    keys |= {"tokens": tokens, "token_type": list(map(int, types))}
    for role, name in SPECIAL_TOKENS.items():
        if (index := getattr(tokenizer, f"{name}_id")) is not None and index < vocab_size:
            keys[f"{role}_token_id"] = index
    ids, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    keys |= {"add_bos_token": ids[:1] != bare[:1], "add_eos_token": ids[-1:] != bare[-1:]}
    keys |= {"bos_token_id": ids[0]} if keys["add_bos_token"] else {}
    ends = {
        f"{x}_token": tokens[keys[key]] for x in ("bos", "eos") if (key := f"{x}_token_id") in keys
    }
    return {f"tokenizer.ggml.{key}": x for key, x in keys.items()} | _templates(tokenizer, ends)


def model_name(name: str, tokenizer: Any) -> str:
    """The name, changed if llama.cpp would draw the wrong conclusion about spaces from it."""
    added = {x.content: x for x in tokenizer.added_tokens_decoder.values()} if tokenizer else {}
    if added.keys() >= {*NEVER_STRIPPING, "</s>"} and any(x.rstrip for x in added.values()):
        return name if STRIPPING_NAME.search(name) else f"{name} (Phi-3 tokens)"
    return STRIPPING_NAME.sub(r"\1 \2", name)


def _unused(index: int) -> str:
    return f"[PAD{index}]"


def _unknown(tokenizer: Any, reason: str) -> FormatError:
    return FormatError(
        f"The tokenizer of {tokenizer.name_or_path} {reason}, so llama.cpp would read text "
        "wrongly. Write a folder instead."
    )


def _byte_level(tokenizer: Any, model: Any, tokens: list[str], types: list[Any]) -> dict[str, Any]:
    backend = tokenizer.backend_tokenizer

    def pieces(cutter: Any) -> list[str]:
        return [piece for piece, _ in cutter.pre_tokenize_str(PROBE)] if cutter else []

    own, known = pieces(backend.pre_tokenizer), splittings()
    del known["default"]  # A reader takes that for a splitting that was not known.
    names = [name for name in known if pieces(known[name].pre_tokenizer()) == own]
    if not names:
        raise _unknown(tokenizer, "splits text in a way that has no name in GGUF")
    whole = bool(model.get("ignore_merges"))
    name = min(names, key=lambda name: known[name].takes_whole_words != whole)
    keys = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}
    composes = backend.normalizer and backend.normalizer.normalize_str("e\u0301") == "\u00e9"
    return keys | ({"normalizer.nfc": True} if composes else {})


def _sentencepiece(
    tokenizer: Any, model: Any, tokens: list[str], types: list[Any]
) -> dict[str, Any]:
    """A token's score is the higher, the earlier a merge makes it."""
    scores = [_NEVER_MERGED] * len(tokens)
    for rank, pair in reversed(list(enumerate(model["merges"]))):
        if (index := model["vocab"]["".join(pair)]) < len(tokens):
            scores[index] = -float(rank)
    _mark_pieces(model, tokens, types)
    has_prefix = _has_prefix(tokenizer)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}


def _metaspace(tokenizer: Any, model: Any, tokens: list[str], types: list[Any]) -> dict[str, Any]:
    """As `LlamaTokenizer(legacy=False)`: only the start of a text gets a space before it."""
    if any("\n" in a + b and {*a, *b} != {"\n"} for a, b in model["merges"]):
        raise _unknown(tokenizer, "merges line breaks with other characters")
    _mark_pieces(model, tokens, types)
    keys = {"model": "gpt2", "pre": METASPACE, "merges": list(map(" ".join, model["merges"]))}
    scheme = "first" if _has_prefix(tokenizer) else "never"
    return keys | {"metaspace.prepend_scheme": scheme, "clean_spaces": False}


def _has_prefix(tokenizer: Any) -> bool:
    return bool(tokenizer.tokenize("a")[0].startswith(SPACE))


def _mark_pieces(model: Any, tokens: list[str], types: list[Any]) -> None:
    for index, text in enumerate(tokens):
        if text == model.get("unk_token"):
            types[index] = TokenType.UNKNOWN
        elif _BYTE.fullmatch(text):
            types[index] = TokenType.BYTE
        elif SPACE in text and text in model["vocab"] and types[index] == TokenType.USER_DEFINED:
            # Gemma's runs of spaces. llama.cpp prints a user-defined token as it is spelled.
            types[index] = TokenType.NORMAL


def _templates(tokenizer: Any, known: dict[str, str]) -> dict[str, Any]:
    """llama.cpp gives a template only the `known` special tokens, so it must set the others."""
    templates = tokenizer.chat_template or {}
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    others = {k: x for k, x in tokenizer.special_tokens_map.items() if x != known.get(k)}
    for name, text in named.items():
        if not re.fullmatch(TEMPLATE_NAME, name):
            raise _unknown(tokenizer, f"has a chat template named {name!r}, and not by one word")
        for role in sorted(others.keys() & set(re.findall(r"\w+", text))):
            value = json.dumps(others[role], ensure_ascii=False)
            named[name] = f"{{% set {role} = {value} %}}{{{{ '' }}}}{named[name]}"
    keys: dict[str, Any] = {"chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"chat_template.{name}": text for name, text in named.items()}
    keys |= {"chat_templates": list(named)} if named else {}
    return {f"tokenizer.{key}": value for key, value in keys.items()}
