"""What all attention shares, whether its cache holds keys and values or a latent."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
    OUTPUT_ATTENTIONS_KEY,
    cache_argument,
)
from torch_tiers.fusion import attention_inputs
from torch_tiers.fusion.matchers import sparsity
from torch_tiers.fusion.matchers.sparsity import PICKS, Sparsity
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.positions import QueryScale, Turn
from torch_tiers.fusion.probe import BATCH, position_samples
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import Random
from torch_tiers.kernels.decoder import Mask, MaskKind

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
    sparse: Sparsity | None = None
    turns_if_given: bool = False
    """Whether its code would rotate, but its model gives it no angles."""

    returns_pair = True

    @property
    @abstractmethod
    def turnable_cols(self) -> int: ...

    @property
    @abstractmethod
    def cached(self) -> tuple[int, int, int | None]:
        """The heads of its cache, the width of a key, and that of a value if it is another."""

    @abstractmethod
    def open_keys(self, cache: Any, shared: Any, step: Step) -> attention_inputs.KeyView: ...

    @property
    def probe_tokens(self) -> int:
        return super().probe_tokens if self.sparse is None else self.sparse.probe_tokens

    def open_state(self, cache: Any, shared: Any, step: Step) -> attention_inputs.KeyView:
        view = self.open_keys(cache, shared, step)
        step.context.cache = view.fields
        if self.sparse is not None:
            self.sparse.open_state(cache, self.layer_index, shared, step)
        return view

    def completed(self, module: Any, x: Tensor, options: Options) -> Options:
        if self.sparse is None:
            return options
        return {**options, PICKS: self.sparse.picks_for(x, options)}

    def result(self, out: Tensor, options: Options) -> Any:
        if self.sparse is None:
            return self.returned(out)
        return out, *(options[PICKS] if is_picks else None for is_picks in self.sparse.results)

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
        if self.sparse is not None:
            cache = self.new_cache() if cache is None else cache
            view = self.open_state(cache, {PICKS: options[PICKS]}, step)
            self.sparse.check_call(options, view.length)
            context.mask = Mask(MaskKind.SEE_EARLIER)
            return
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
        samples |= {"attention_mask": mask, ANGLES: None if self.turns_if_given else angles}
        return samples | (self.sparse.samples(tokens, past, random) if self.sparse else {})

    def new_cache(self) -> Any:
        return sparsity.new_cache(self.layer_index + 1) if self.sparse else DynamicCache()

    def comparable(self, result: Any, cache: Any) -> Any:
        sparse = self.sparse
        return sparse.comparable(result, cache.layers[self.layer_index]) if sparse else result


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
