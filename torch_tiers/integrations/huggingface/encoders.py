"""Embeds and reranks as sentence-transformers does, from the files that it keeps beside a model."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.source.model_source import Source, read_json

# The budget holds the activations of one text, and they grow with the square of its length.
MOST_TOKENS = 2048
# A tokenizer takes hundreds of bytes for each character, so it is shown no more than can count.
_LETTERS_PER_TOKEN = 16

# By mode: its older key in the config, and how it makes one vector of [tokens, width].
_POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda x: torch.arange(1.0, len(x) + 1) @ x / (len(x) * (len(x) + 1) / 2),
    ),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}


class TextTooLong(TiersError):
    pass


@dataclass(frozen=True)
class Encoding:
    """How texts become a model's inputs. Each has a pass to itself, so none changes another."""

    tokenizer: Any
    longest: int
    prompt: str
    lowers: bool

    @classmethod
    def of(cls, source: Source, tokenizer: Any) -> Encoding:
        own = _settings(source, "sentence_bert_config.json")
        shared = _settings(source, "config_sentence_transformers.json")
        positions = getattr(source.config, "max_position_embeddings", None) or MOST_TOKENS
        longest = own.get("max_seq_length") or tokenizer.model_max_length
        prompt = (shared.get("prompts") or {}).get(shared.get("default_prompt_name")) or ""
        lowers = bool(own.get("do_lower_case"))
        return cls(tokenizer, min(longest, positions, MOST_TOKENS), prompt, lowers)

    def inputs(self, first: str, *second: str, truncates: bool) -> dict[str, Tensor]:
        whole = [self.prompt + first, *second]
        texts = [text[: _LETTERS_PER_TOKEN * self.longest] for text in whole]
        is_cut = texts != whole
        texts = [text.lower() if self.lowers else text for text in texts]
        # As a batch, since a second text that is empty would else count as none.
        found = self.tokenizer(
            *([text] for text in texts),
            truncation=True,
            max_length=self.longest + (not truncates),
            return_tensors="pt",
        )
        if not (count := found["input_ids"].shape[1]):
            raise TiersError("The text has no tokens.")
        if count > self.longest or (is_cut and count < self.longest + (not truncates)):
            raise TextTooLong(
                f"The text is over this model's limit of {self.longest} tokens or "
                f"{_LETTERS_PER_TOKEN * self.longest} characters. Split it."
            )
        return dict(found)


@dataclass(frozen=True)
class Pooling:
    """What an embedding model's states go through."""

    modes: tuple[str, ...]
    normalizes: bool

    @classmethod
    def of(cls, source: Source) -> Pooling:
        folders = _module_folders(source, "Pooling", "Normalize")
        if "Pooling" not in folders:
            raise TiersError(
                f"{source.name} does not say how it pools, as it has no modules.json with a "
                "Pooling. Name a model that sentence-transformers has saved."
            )
        config = _settings(source, f"{folders['Pooling']}/config.json")
        older = [mode for mode, (key, _) in _POOLINGS.items() if config.get(f"pooling_mode_{key}")]
        named = config.get("pooling_mode") or older or "mean"
        modes = (named,) if isinstance(named, str) else tuple(named)
        if not config or not config.get("include_prompt", True) or set(modes) - _POOLINGS.keys():
            raise TiersError(
                f"The pooling of {source.name} is not served: {config}. Name a model that pools "
                f"over all tokens by one of {', '.join(_POOLINGS)}."
            )
        return cls(modes, "Normalize" in folders)

    def __call__(self, output: Any) -> Tensor:
        states = output.last_hidden_state[0].float()
        vector = torch.cat([_POOLINGS[mode][1](states) for mode in self.modes])
        return torch.nn.functional.normalize(vector, dim=0) if self.normalizes else vector


@dataclass(frozen=True)
class Relevance:
    """What a reranker's one logit goes through."""

    is_squashed: bool

    @classmethod
    def of(cls, source: Source) -> Relevance:
        config = source.config
        _module_folders(source)
        names = config.architectures or [""]
        if not names[0].endswith("ForSequenceClassification") or config.num_labels != 1:
            raise TiersError(
                f"{source.name} is no reranker. Name a cross-encoder with one label, such as "
                "cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        path = (
            _settings(source, "config_sentence_transformers.json").get("activation_fn")
            or getattr(config, "sentence_transformers", {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
            or "Sigmoid"
        )
        if (name := path.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
            raise TiersError(f"{source.name} ends with {name}. Name one with Sigmoid or Identity.")
        return cls(name == "Sigmoid")

    def __call__(self, output: Any) -> Tensor:
        logit = output.logits[0, 0].float()
        return logit.sigmoid() if self.is_squashed else logit


@dataclass(frozen=True)
class Encoder:
    name: str
    model: Any
    encoding: Encoding
    head: Pooling | Relevance

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        """The vector of a text, or the score of a pair."""
        options = {"use_cache": False} if hasattr(self.model.config, "use_cache") else {}
        return self.head(self.model(**inputs, **options))


def _settings(source: Source, name: str) -> Any:
    return {} if (path := source.file(name)) is None else read_json(path)


def _module_folders(source: Source, *known: str) -> dict[str, str]:
    """By kind. A module that was left out would give other values, so an unknown one is refused."""
    path = source.file("modules.json")
    listed = [] if path is None else json.loads(path.read_bytes())
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    if others := folders.keys() - {"Transformer", *known}:
        raise TiersError(
            f"{source.name} has the module {min(others)}, which is not served. Name a model with "
            f"only these: {', '.join(('Transformer', *known))}."
        )
    return folders
