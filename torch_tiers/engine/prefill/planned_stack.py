"""Plans each call of a decoder stack: its cache goes into pages, and a long prompt in chunks.

The stack is the model without its head. So every head and loss works unchanged, and the weights
hear of each call's activations and new pages before it begins.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from torch_tiers._base.mixins import add_mixin, original_class
from torch_tiers._base.notes import notes
from torch_tiers._base.torch_private import is_transformed
from torch_tiers.engine.prefill import chunk_probe, chunks, scored_head
from torch_tiers.engine.prefill.call_hints import (
    hinting,
    hints,
    main_input,
    note_kept_logits,
    take_kept_tokens,
)
from torch_tiers.errors import TiersError
from torch_tiers.kernels.kv_layout import PANEL_TOKENS
from torch_tiers.kv import failed_call, latent_states, paged_cache
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.module.materialize import RemovableMixin
from torch_tiers.tiers.plan.chunking import ChunkCosts, chunk_range
from torch_tiers.tiers.runtime.pages import PageSpace
from torch_tiers.tiers.runtime.store import Store

_KEY = "_tiers_prefill"
_UNBUDGETED = PageSpace()


@dataclass(frozen=True)
class PrefillPlan:
    """What a dry run has found out about a language model."""

    costs: ChunkCosts
    kv_format: str | None
    cache_name: str
    """The argument that takes the cache."""
    layers: int
    cache_token_bytes: int
    """What a token adds to the pages."""
    output_token_bytes: int
    """A token's logits, and the last hidden state that they come from."""
    pages_cache: bool = True


@dataclass(eq=False)
class _Prefill:
    """A model's state. A copy shares its weights' store, and a pickled one has none."""

    plan: PrefillPlan
    note: dict[str, Any]
    store: Callable[[], Store | None] = field(default=type(None))

    def __deepcopy__(self, memo: dict[int, Any]) -> _Prefill:
        return dataclasses.replace(self, note=copy.deepcopy(self.note, memo))

    def __reduce__(self) -> Any:
        return _Prefill, (self.plan, self.note)

    def expect_other_work(self, *_: object) -> None:
        """Takes all of the activations' room back from the weights."""
        if not torch.compiler.is_compiling() and (store := self.store()) is not None:
            store.expect_pass(store.split.needs.activation_bytes or 0)

    def expect_logits(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs before the whole model's forward."""
        if torch.compiler.is_compiling():
            return
        note_kept_logits(args, kwargs)
        labels, hints.loss_chunk_bytes = kwargs.get("labels"), 0
        if not isinstance(labels, Tensor) or torch.is_grad_enabled() or not (store := self.store()):
            return
        plan, split = self.plan, store.split
        planned_bytes = plan.costs.scored_rows * plan.output_token_bytes
        free_bytes = split.shared[split.near] - split.staging_bytes - store.pages.total_bytes
        nbytes = labels.numel() * plan.output_token_bytes
        if nbytes > planned_bytes and nbytes + labels.numel() * plan.cache_token_bytes > free_bytes:
            scored_head.postpone_logits(model, planned_bytes // 2)

    def call(self, stack: Any, run: Callable[..., Any], options: dict[str, Any]) -> Any:
        plan, store, x = self.plan, self.store(), main_input(options)
        batch, tokens = x.shape[:2]
        kept = take_kept_tokens(x)
        name = next((n for n in chunks.CACHE_NAMES if options.get(n) is not None), plan.cache_name)
        cache = given = options.get(name)
        if cache is None and chunks.asks_for("use_cache", options, stack.config.get_text_config()):
            cache = options[name] = DynamicCache(config=stack.config)
        is_dynamic = paged_cache.is_dynamic(cache)
        past = self._take_on(stack, cache, plan.kv_format) if is_dynamic else 0
        if cache is not None and not is_dynamic and plan.kv_format:
            raise TiersError(
                f"kv_format={plan.kv_format!r} needs transformers' DynamicCache, not this "
                f"{type(cache).__name__}. Drop one of the two."
            )

        growth_bytes = batch * max(tokens, PANEL_TOKENS) * plan.cache_token_bytes
        size = self._chunk_tokens(batch, tokens, past, growth_bytes)
        if size < tokens and (reason := _why_whole(stack, options, cache, past)):
            if stack is not (inner := chunks.text_decoder(stack)) and _KEY in vars(inner):
                # The inner stack gets the whole prompt's embeddings and positions.
                self.expect_other_work()
                with hinting(passed_on=kept):
                    return run(**options)
            size, whole = tokens, self.note["whole_prompts"]
            whole[reason] = whole.get(reason, 0) + 1
        is_borrowed = cache is None and size < tokens
        if is_borrowed:
            cache = DynamicCache(config=stack.config)
            self._take_on(stack, cache, None)
            options |= {name: cache, "use_cache": True}
        if store is not None:
            activation_bytes = plan.costs.activation_bytes(batch, size, past + tokens)
            if size < tokens and x.is_floating_point():
                activation_bytes += x.nbytes  # The whole prompt's embeddings stay meanwhile.
            store.expect_pass(activation_bytes, growth_bytes * (is_dynamic or is_borrowed))
            if (count := batch * min(kept or tokens, tokens)) > plan.costs.scored_rows:
                store.expect_outputs(count * plan.output_token_bytes)

        outer, hints.planner = hints.planner, self
        try:
            if size == tokens:
                return run(**options)
            self.note["chunked_prompts"] += 1
            self.note["chunk_tokens"] = size
            kept *= not chunks.asks_for("output_hidden_states", options, stack.config)
            if is_tuple := not chunks.asks_for("return_dict", options, stack.config):
                options["return_dict"] = True
            spans = [(start, min(start + size, tokens)) for start in range(0, tokens, size)]
            output = chunks.run_in_chunks(run, options, spans, past, kept)
        except BaseException:
            if given is not None and is_dynamic:
                failed_call.roll_back(given, past)
            raise
        finally:
            hints.planner = outer
        if is_borrowed:
            output = type(output)(
                **{key: each for key, each in output.items() if each is not cache}
            )
        return output.to_tuple() if is_tuple else output

    def _take_on(self, stack: Any, cache: Any, kv_format: str | None) -> int:
        """Gives the tokens that the cache holds."""
        failed_call.check(cache)
        if self.plan.pages_cache:
            space = _UNBUDGETED if (store := self.store()) is None else store.pages
            if not hints.is_engine:
                space.next_call()
            paged_cache.extend(cache, self.plan.layers)
            paged_cache.adopt(cache, kv_format, space, stack)
        return int(cache.get_seq_length())

    def _chunk_tokens(self, batch: int, tokens: int, past: int, growth_bytes: int) -> int:
        if tokens <= chunk_range(batch)[0] or hints.caller_chunks:
            return tokens
        costs, length = self.plan.costs, past + tokens
        if (store := self.store()) is None:
            return costs.chunk_tokens(batch, tokens, length, 1 << 62)
        own_bytes = batch * length * self.plan.cache_token_bytes
        cache_bytes = max(store.pages.total_bytes + growth_bytes, own_bytes)
        room_bytes = store.split.prompt_room_bytes(cache_bytes) + costs.activation_bytes(1, 1, 1)
        return costs.chunk_tokens(batch, tokens, length, room_bytes)


class PlannedStack(RemovableMixin, nn.Module):
    """The mixin."""

    _tiers_state = (_KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run = super().forward
        if torch.compiler.is_compiling() or self.__dict__.get(_KEY, hints.planner) is hints.planner:
            return run(*args, **kwargs)
        prefill: _Prefill = self.__dict__[_KEY]
        names = chunks.argument_names(original_class(self))[: len(args)]
        options = dict(zip(names, args, strict=False)) | kwargs
        x = main_input(options)
        is_usual = len(options) == len(args) + len(kwargs) and type(x) is Tensor and x.ndim > 1
        if is_usual and x.numel() and not (torch.is_grad_enabled() or is_transformed()):
            return prefill.call(self, run, options)
        prefill.expect_other_work()
        return run(*args, **kwargs)


def stacks_of(model: Any) -> list[Any]:
    """The model without its head, and within one that also takes pictures, its text decoder."""
    found = dict.fromkeys((model.base_model, chunks.text_decoder(model)))
    return [each for each in found if each is not model and chunks.cache_argument(each)]


def plan_of(model: nn.Module) -> PrefillPlan | None:
    return next((vars(part)[_KEY].plan for part in model.modules() if _KEY in vars(part)), None)


def install(model: Any, store: Store | None, plan: PrefillPlan) -> None:
    """Without a store there is no budget."""
    note = notes(model)["context"] = {
        "kv_format": plan.kv_format,
        "chunked_prompts": 0,
        "chunk_tokens": None,
        "whole_prompts": {},
    }
    prefill = _Prefill(plan, note) if store is None else _Prefill(plan, note, weakref.ref(store))
    stacks = stacks_of(model)
    for stack in stacks:
        vars(stack)[_KEY] = prefill
        add_mixin(stack, PlannedStack)
    hooks.run_before(model, prefill.expect_logits)
    chunks.rotate_by_whole_length(model)
    latent_states.expand_in_runs(model)
    inside = set(stacks[-1].modules())
    for part in model.modules():
        if not isinstance(part, PreTrainedModel) or part in (model, *stacks) or part in inside:
            continue
        if stacks[-1] in part.children() and part.can_generate():
            hooks.run_before(part, prefill.expect_logits)  # A wrapper's whole language model.
        else:
            hooks.run_before(part, prefill.expect_other_work)


def _why_whole(stack: Any, options: dict[str, Any], cache: Any, past: int) -> str | None:
    if cache is not None and not paged_cache.is_dynamic(cache):
        return "the cache is no DynamicCache in memory"
    if stack.training:
        return "the model is in training mode"
    if cache is None and chunks.is_packed(options):
        return "sequences are packed into one row"
    if options.get("position_ids") is None and (name := _left_over(stack)):
        return f"positions may depend on the {name} of an earlier call"
    return chunks.why_whole(options, stack.config, past) or chunk_probe.why_unproved(stack, options)


def _left_over(stack: Any) -> str | None:
    """The name of a tensor that a wrapper has kept from an earlier call, which no twin has."""
    if chunks.text_decoder(stack) is stack:
        return None
    return next((name for name, value in vars(stack).items() if isinstance(value, Tensor)), None)
