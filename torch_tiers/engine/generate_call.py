"""Turns the padded batch and the cache of one call of `generate` into sequences, and back."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base import transformers_private
from torch_tiers._base.code_reach import foreign_in
from torch_tiers._base.transformers_private import cache_argument, is_users_cache
from torch_tiers.engine.sampler import Sampler
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.kv import failed_call, paged_cache, stacking

_OF_THE_LOOP = (
    "logits_processor",
    "stopping_criteria",
    "generation_config",
    "synced_gpus",
    "streamer",
)
_OF_TEXT = "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"
_STEPS = "prepare_inputs_for_generation", *transformers_private.GENERATION_STEPS
# Of a token's logits. With packed weights the two ways agree to the bit.
_TOLERANCE = 1e-2


def holds_tokens(cache: Any) -> bool:
    return cache is not None and int(cache.get_seq_length()) > 0


def why_plain(model: Any, ids: Tensor, options: Mapping[str, Any]) -> str:
    """Why transformers' own loop is to call `forward`, whatever the model is."""
    config, cache = options["generation_config"], options.get(cache_argument())
    wanted = [name for name in ("attentions", "hidden_states") if getattr(config, f"output_{name}")]
    reasons = {
        f"{' and '.join(wanted)} are wanted as outputs": wanted,
        "the cache is no DynamicCache in memory": not (
            config.use_cache and paged_cache.is_dynamic(cache)
        ),
        "transformers drafts, or other ranks keep in step": "inputs_tensor" in options
        or config.is_assistant
        or options.get("synced_gpus"),
        "the tokens are not on the model's device": not ids.is_cpu and ids.device != model.device,
    }
    steps = (foreign_in(getattr(model, name), name) or _is_borrowed(model, name) for name in _STEPS)
    return next((reason for reason, holds in reasons.items() if holds), "") or next(
        filter(None, steps), ""
    )


def _is_borrowed(model: Any, name: str) -> str:
    """peft puts its own step in the model's place, and that may add tokens of its own."""
    owner = getattr(getattr(model, name), "__self__", model)
    adds_none = (
        getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", True) is False
    )
    return "" if owner is model or adds_none else f"{name} is that of a {type(owner).__name__}"


def _model_kwargs(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OF_THE_LOOP}


def _other_inputs(options: Mapping[str, Any]) -> list[str]:
    known = *_OF_THE_LOOP, *_OF_TEXT, cache_argument()
    return [name for name, value in options.items() if name not in known and _is_given(value)]


def _is_given(value: Any) -> bool:
    """A model that also sees is given an empty table of its encoders' outputs with any text."""
    return any(map(_is_given, value.values())) if type(value) is dict else value is not None


def _lengths(model: Any, ids: Tensor, options: Mapping[str, Any]) -> list[int] | None:
    """Each sample's tokens, if the call is a new text with nothing but padding before it."""
    mask, positions = options.get("attention_mask"), options.get("position_ids")
    mask = torch.ones_like(ids) if mask is None else mask
    if options["generation_config"].prefill_chunk_size:
        return None
    if _other_inputs(options) or holds_tokens(options[cache_argument()]) or mask.shape != ids.shape:
        return None
    lengths, rows = mask.sum(1).long().tolist(), len(model.get_input_embeddings().weight)
    if min(lengths) == 0 or not stacking.mask(lengths, ids.shape[1]).equal(mask.long().cpu()):
        return None
    if positions is not None and (
        positions.shape[-1] != ids.shape[1]
        or ((positions != mask.cumsum(1) - 1) & mask.bool()).any()
    ):
        return None
    return lengths if 0 <= ids.min() <= ids.max() < rows else None


class _Queue(deque[int]):
    """The tokens that a sample has made ahead of the others."""

    def __init__(self, ends: set[int]) -> None:
        super().__init__()
        self._ends = ends

    def add(self, token: int) -> bool:
        self.append(token)
        return token in self._ends

    def end(self, error: BaseException | None) -> None:
        """The sequence has the error too."""


class GenerateCall:
    """A new text goes to the engine as it is, without its padding.

    Any other prompt, such as one with a picture, is taken by the model's own `forward`. The engine
    then goes on from that cache, once one step has shown that it needs none of those inputs.
    """

    @staticmethod
    def why_not(scheduler: Scheduler, ids: Tensor, options: Mapping[str, Any]) -> str:
        engine, runners, cache = scheduler.engine, scheduler.runners, options[cache_argument()]
        lengths, mask = _lengths(engine.model, ids, options), options.get("attention_mask")
        has_draft = (
            isinstance(scheduler.speculation, Speculation) and scheduler.speculation.is_named
        )
        is_worth_it = ids.is_cpu and (engine.pool or has_draft)
        if runners.native is None and (lengths is None or not is_worth_it):
            return runners.reason
        if (reason := runners.why_unfit(cache)) or lengths == [ids.shape[1]]:
            return reason
        if lengths is None:
            is_simple = (
                len(ids) == 1 and (mask is None or mask.all()) and not runners.rotation.usual_length
            )
            return "" if is_simple else "a batch or padding comes with a cache or other inputs"
        plan, is_shown = scheduler.room.plan, options["generation_config"].return_dict_in_generate
        can_join = stacking.can_stack(cache) and not (plan and plan.kv_format)
        return (
            "a padded cache is wanted"
            if is_users_cache(cache) or (is_shown and not can_join)
            else ""
        )

    def __init__(self, scheduler: Scheduler, ids: Tensor, options: Mapping[str, Any]) -> None:
        self._scheduler, self._ids, self._model = scheduler, ids, scheduler.engine.model
        self._config, self._kwargs = options["generation_config"], _model_kwargs(options)
        self._lengths = _lengths(self._model, ids, options)
        self._steps_to_prove = 2 if _other_inputs(options) else 1
        self._forward_steps = 0
        self._sequences: list[Sequence] = []
        self._live: list[int] = []
        self._queues: list[_Queue] = []

    @property
    def _cache(self) -> Any:
        return self._kwargs[cache_argument()]

    def begin(
        self, most_tokens: int, sampler: Sampler, ends: set[int] | None, *, is_watched: bool
    ) -> None:
        """With `ends`, each sample runs by itself until one of those, for `next_column`.

        `is_watched` says whether code of the user's runs between the tokens.
        """
        self._sampler, self._ends = sampler, ends
        width, is_users = self._ids.shape[1], is_users_cache(self._cache)
        self._new_tokens, self._shows_each_token = most_tokens - width, is_watched and is_users
        # A cache that is settled after each token keeps no guess.
        if self._shows_each_token or (len(self._ids) > 1 and ends is None):
            self._scheduler.speculation = None
        elif isinstance(self._scheduler.speculation, Speculation):
            self._scheduler.speculation.is_watched = is_watched
        self._is_watched = is_watched
        failed_call.check(self._cache)
        for row, length in zip(self._ids.tolist(), self._lengths or (), strict=False):
            self._add(sequence := Sequence(row[width - length :], length + self._new_tokens))
            if self._lengths == [width]:
                sequence.cache = self._cache
            sequence.is_shared = is_users or self._config.return_dict_in_generate

    def logits(self, ids: Callable[[], Tensor]) -> Tensor:
        if not self._sequences:
            return self._logits_by_forward(ids())
        if len(self._live) == len(self._sequences):
            return self._guarded(self._sequences)
        found = self._guarded([self._sequences[row] for row in self._live])
        logits = found.new_zeros((len(self._sequences), found.shape[1]))
        logits[self._live] = found
        return logits

    def next_column(self) -> list[int]:
        while not all(self._queues[row] for row in self._live):
            self._scheduler.advance()
            if error := next((each.error for each in self._sequences if each.error), None):
                raise error
        return [queue.popleft() if queue else 0 for queue in self._queues]

    def append(self, tokens: list[int]) -> None:
        for row in self._live:
            self._sequences[row].append(tokens[row])
        if self._forward_steps == self._steps_to_prove and not self._sequences:
            self._add(self._going_on(self._cache, tokens[0]))
        if self._is_watched:  # It could write through `.data` and undo that, without a trace.
            self._scheduler.keep_prompts()
        if self._shows_each_token:
            self._scheduler.settle()

    def drop(self, is_finished: list[bool]) -> None:
        for row in self._live:
            self._sequences[row].is_done |= is_finished[row]
        self._live = [row for row in self._live if not is_finished[row]]

    def finish(self, length: int) -> Any:
        """Gives the batch's cache, which is up to date if it is wanted."""
        self.drop([True] * len(self._sequences))
        self._scheduler.tidy()
        caches = [sequence.cache for sequence in self._sequences if sequence.is_shared]
        if len(caches) == 1 and self._lengths in (None, [self._ids.shape[1]]):
            return caches[0]
        if caches:
            self._scheduler.room.adopt(self._cache)
            stacking.join(caches, length, self._cache)
        return self._cache

    def _add(self, sequence: Sequence) -> None:
        sequence.sampler = self._sampler
        if self._ends is not None:
            sequence.listener = queue = _Queue(self._ends)
            self._queues.append(queue)
        self._live.append(len(self._sequences))
        self._sequences.append(sequence)
        self._scheduler.waiting.append(sequence)

    def _guarded(self, sequences: list[Sequence]) -> Tensor:
        try:
            return self._scheduler.logits(sequences)
        except BaseException as error:
            self._scheduler.give_up(sequences, error)
            if is_users_cache(self._cache) and sequences[0].is_torn:
                failed_call.roll_back(self._cache, sequences[0].computed, is_torn=True)
            raise

    def _logits_by_forward(self, ids: Tensor) -> Tensor:
        ours, self._forward_steps = None, self._forward_steps + 1
        if self._forward_steps == self._steps_to_prove == 2:
            self._scheduler.waiting.append(
                trial := self._going_on(copy.deepcopy(self._cache), int(ids[0, -1]))
            )
            ours, trial.is_done = self._scheduler.logits([trial]), True
            self._scheduler.tidy()
        step = self._model, ids, self._config, self._kwargs, self._forward_steps == 1
        logits = transformers_private.forward_step(*step)
        self._scheduler.engine.note["passes"] += 1
        if ours is not None and not (ours - logits).norm() <= _TOLERANCE * logits.norm():
            self._steps_to_prove = 0
            self._scheduler.engine.ran_on("module", "each token depends on other inputs too")
        return logits

    def _going_on(self, cache: Any, token: int) -> Sequence:
        """Its earlier tokens are not known, and so are never computed again."""
        past, positions = int(cache.get_seq_length()), self._kwargs.get("position_ids")
        sequence = Sequence([0] * past + [token], past + 1 + self._new_tokens, owner=None)
        sequence.cache, sequence.computed, sequence.is_shared = cache, past, True
        sequence.position_offset = 0 if positions is None else int(positions.flatten()[-1]) - past
        return sequence
