"""Calibration data as people have it, made into inputs for a transformers model."""

from __future__ import annotations

import hashlib
import inspect
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.text import read_text
from torch_tiers.errors import TiersError
from torch_tiers.loading.config_sizes import setting
from torch_tiers.storage.buffers import bytes_of

TOKENS = 8192
"""How much is taken from texts and written by the model, together."""
WINDOW = 256

# About a window. Only the passages that are picked are ever tokenized.
_PASSAGE_CHARACTERS = 1000
_TOKEN_KEYS = {"input_ids", "attention_mask", "labels"}
_LONGEST_FILE_NAME = 1024
_NAME_OF_A_TEXT = re.compile(r".{1,255}\.(txt|md|csv|tsv|jsonl?|py|raw)", re.IGNORECASE)

Example = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Corpus:
    """Texts, rows of tokens, and other inputs. With none of them, the model writes its own."""

    texts: tuple[str, ...] = ()
    rows: tuple[torch.Tensor, ...] = ()
    inputs: tuple[torch.Tensor | Example, ...] = ()

    @classmethod
    def of(cls, data: Any, argument: str = "calibration") -> Corpus | None:
        """Goes through `data` once, so it may be a generator."""
        if data is None or data is False or isinstance(data, Corpus):
            return data or None
        if data is True:
            return cls()
        items = list(_items(_as_paths(data), argument))
        corpus = cls(
            tuple(x for x in items if isinstance(x, str) and x.strip()),
            tuple(x for x in items if _is_tokens(x) and len(x)),
            tuple(x for x in items if not isinstance(x, str) and not _is_tokens(x)),
        )
        if corpus.is_self_written:
            raise TiersError(f"{argument} holds no text or examples.")
        return corpus

    @property
    def is_self_written(self) -> bool:
        return not (self.texts or self.rows or self.inputs)

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        for part in _parts([self.texts, self.rows, self.inputs]):
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(part)
        return digest.hexdigest()

    def extent(self, model: Any) -> tuple[int, int]:
        """About how many examples there will be, and how many tokens in all."""
        length = window(model)
        tokens = sum(map(len, self.rows)) + TOKENS * (bool(self.texts) or self.is_self_written)
        count = len(self.inputs) + len(self.rows) + 2 * tokens // length
        return count, tokens + length * len(self.inputs)

    def own_tokens(self, model: Any) -> int:
        """How many the model writes. Texts alone would fit its weights to their kind of text."""
        if self.is_self_written:
            return TOKENS
        return TOKENS // 2 if self.texts and is_causal(model) else 0

    def examples(
        self, model: Any, tokenizer: Callable[[], Any], device: torch.device
    ) -> list[Example]:
        """All but those that the model writes."""
        wanted = TOKENS - self.own_tokens(model)
        rows = [*self.rows, *(_pick(self.texts, tokenizer(), wanted) if self.texts else ())]
        others = [x if isinstance(x, dict) else {model.main_input_name: x} for x in self.inputs]
        return windows(rows, model, device) + [_completed(x, model, device) for x in others]


def windows(rows: Iterable[torch.Tensor], model: Any, device: torch.device) -> list[Example]:
    parts = (part for row in rows for part in check_tokens(row, model).split(window(model)))
    return [_completed({"input_ids": part[None]}, model, device) for part in parts]


def describe(given: list[Example], written: list[Example]) -> str:
    def tokens(examples: list[Example]) -> int:
        return sum(example["input_ids"].numel() for example in examples)

    own = f"{tokens(written):,} tokens that the model wrote"
    if not given:
        return own
    is_text = all("input_ids" in example for example in given)
    text = f"{tokens(given):,} tokens" if is_text else f"{len(given):,} examples"
    return f"{text}, and {own}" if written else text


def window(model: Any, wanted: int = WINDOW) -> int:
    config = model.config.get_text_config()
    # Some models keep their first positions for padding.
    limit = setting(config, "max_position_embeddings", "max_target_positions", default=wanted)
    return wanted if limit >= wanted + 2 else max(limit - 2, 1)


def is_causal(model: Any) -> bool:
    """Whether the model continues a text."""
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    return takes_text and model.can_generate() and model.get_output_embeddings() is not None


def check_tokens(row: torch.Tensor, model: Any) -> torch.Tensor:
    if model.main_input_name != "input_ids":
        raise TiersError(
            f"{type(model).__name__} takes {model.main_input_name}, not text. "
            "Calibrate it on what its processor returns."
        )
    size = model.get_input_embeddings().weight.shape[0]
    if len(outside := row[(row < 0) | (row >= size)]):
        raise TiersError(f"Token {int(outside[0])} is outside this model's {size:,} tokens.")
    return row


def _as_paths(data: Any) -> Any:
    """A mistyped file name must not pass for a very short text. Among real texts it is one."""
    parts = data if isinstance(data, (list, tuple)) else [data]
    if all(isinstance(part, str) and _NAME_OF_A_TEXT.fullmatch(part) for part in parts):
        return list(map(Path, parts))
    return data


def _items(data: Any, argument: str) -> Iterator[Any]:
    if isinstance(data, os.PathLike) or (isinstance(data, str) and _is_file(data)):
        yield read_text(data)
    elif isinstance(data, str):
        yield data
    elif isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.is_floating_point():
            yield from torch.atleast_2d(data).split(1)
        else:
            yield from torch.atleast_2d(data).flatten(0, -2).long()
    elif isinstance(data, Mapping):
        yield from _from_mapping(dict(data), argument)
    elif hasattr(data, "__array__") and data.__array__().dtype.kind in "iuf":
        yield from _items(torch.as_tensor(data), argument)
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        parts = list(data)
        if parts and all(type(part) is int for part in parts):
            yield torch.tensor(parts)
        else:
            yield from (item for part in parts for item in _items(part, argument))
    else:
        raise TiersError(
            f"{argument} takes texts, paths, token ids or a model's inputs, not {data!r:.40}."
        )


def _from_mapping(data: Example, argument: str) -> Iterator[Any]:
    if "text" in data and "input_ids" not in data:
        yield from _items(data["text"], argument)
    elif "input_ids" in data and data.keys() <= _TOKEN_KEYS:
        rows = list(_items(data["input_ids"], argument))
        masks = list(_items(data["attention_mask"], argument)) if "attention_mask" in data else []
        yield from (row[masks[i] != 0] if masks else row for i, row in enumerate(rows))
    else:
        tensors = {k: v.detach().cpu() for k, v in data.items() if isinstance(v, torch.Tensor)}
        lengths = {len(x) if x.ndim else 0 for x in tensors.values()}
        if not tensors:
            raise TiersError(f'An example in {argument} holds no tensor. Use return_tensors="pt".')
        if len(lengths) > 1 or 0 in lengths or len(tensors) < len(data):
            yield data | tensors
        else:
            for row in range(lengths.pop()):
                yield {key: x[row : row + 1] for key, x in tensors.items()}


def _is_file(text: str) -> bool:
    is_name = len(text) < _LONGEST_FILE_NAME and "\n" not in text
    return is_name and os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def _is_tokens(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.is_floating_point()


def _parts(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield bytes_of(value.contiguous().view(-1).view(torch.uint8))
    elif isinstance(value, (list, tuple, dict)):
        yield str(len(value)).encode()
        for item in sorted(value.items()) if isinstance(value, dict) else value:
            yield from _parts(item)
    else:
        yield str(value).encode(errors="replace")


def _pick(texts: tuple[str, ...], tokenizer: Any, wanted: int) -> list[torch.Tensor]:
    """Passages from all over the texts, the same ones each time, until there are enough tokens."""
    places = [(text, at) for text in texts for at in range(0, len(text), _PASSAGE_CHARACTERS)]
    random.Random(0).shuffle(places)
    rows = []
    for text, start in places:
        passage = text[start : start + _PASSAGE_CHARACTERS]
        if ids := tokenizer(passage, verbose=False)["input_ids"][: min(wanted, WINDOW)]:
            rows.append(torch.tensor(ids, device="cpu"))
            if (wanted := wanted - len(ids)) == 0:
                break
    return rows


def _completed(example: Example, model: Any, device: torch.device) -> Example:
    def fitted(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = model.dtype if value.is_floating_point() else value.dtype
        return value.to(device, dtype, copy=True)

    config = model.config
    example = {key: fitted(value) for key, value in example.items()}
    if not config.is_encoder_decoder:
        example.pop("labels", None)
    elif not example.keys() & {"decoder_input_ids", "labels"}:
        start = getattr(config, "decoder_start_token_id", None) or 0
        ids = example.get("input_ids", torch.zeros(1, 1, dtype=torch.long, device=device))
        example["decoder_input_ids"] = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start)
    if "use_cache" in inspect.signature(model.forward).parameters or is_causal(model):
        example["use_cache"] = False
    return example
