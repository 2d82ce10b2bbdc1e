"""What all attention shares, whether its cache holds keys and values or a latent."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
    OUTPUT_ATTENTIONS_KEY,
    cache_argument,
)
from torch_tiers.fusion import attention_inputs
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.positions import QueryScale, Turn
from torch_tiers.fusion.probe import BATCH, position_samples
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import Random

SHARED = "shared_kv_states"
ANGLES = "position_embeddings"


class Attending(Pattern):
    heads: int
    layer_index: int
    is_eager: bool
    settings: dict[str, Any]
    """The config's `__dict__`, as its attributes take microseconds each."""
    turn: Turn | None
    query_scale: QueryScale | None
    turns_if_given: bool = False
    """Whether its code would rotate, but its model gives it no angles."""

    returns_pair = True

    @property
    @abstractmethod
    def turnable_cols(self) -> int: ...

    @abstractmethod
    def open_state(self, cache: Any, shared: Any, step: Step) -> attention_inputs.KeyView: ...

    def prepare(self, options: Options, step: Step) -> None:
        wants_weights = options.get("output_attentions", self.settings.get(OUTPUT_ATTENTIONS_KEY))
        require(not wants_weights, "attentions are wanted as outputs")
        context, cache = step.context, options.get(cache_argument())
        self.check_angles(options)
        if self.turn is not None:
            context.angles = attention_inputs.angles(options.get(ANGLES), self.turn, step)
        if self.query_scale is not None:
            given = options.get("position_ids"), cache, self.layer_index
            context.scales = attention_inputs.scales(self.query_scale, *given, step)
        view = self.open_state(cache, options.get(SHARED), step)
        mask = options.get("attention_mask")
        context.mask = attention_inputs.mask(mask, self.heads, view, self.is_eager, step)

    def check_angles(self, options: Options) -> None:
        is_given = self.turns_if_given and options.get(ANGLES) is not None
        require(not is_given, "angles are given to a model that has none")

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        mask, turn = None, self.turn
        if past:
            mask = random(BATCH, 1, tokens, past + tokens)
            mask = mask if self.is_eager else mask > mask.amin(-1, keepdim=True)
        # A cosine and a sine of their own for each feature leave no doubt about which is used.
        first, second = random(2, BATCH, tokens, turn.angles if turn else self.turnable_cols)
        angles: Any = first.cos(), second.sin()
        angles = torch.complex(*angles) if turn and turn.is_complex else angles
        samples = position_samples(tokens, past)
        if self.query_scale is not None and not past:  # A period's end shows only near the start.
            samples["position_ids"] = torch.arange(1, tokens + 1, device="cpu")[None]
        return samples | {"attention_mask": mask, ANGLES: None if self.turns_if_given else angles}

    def new_cache(self) -> Any:
        return DynamicCache()


def common_fields(module: Any) -> dict[str, Any]:
    settings = vars(module.config)
    implementation = settings.get(ATTENTION_KEY)
    require(
        implementation in ("sdpa", "eager"), f"the attention implementation is {implementation}"
    )
    return {
        "layer_index": int(module.layer_idx),
        "is_eager": implementation == "eager",
        "settings": settings,
        "query_scale": QueryScale.of(module),
    }
