"""Runs any decoder through transformers' own `forward`."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base import transformers_private
from torch_tiers.engine.prefill import chunk_probe, chunks, planned_stack
from torch_tiers.engine.prefill.call_hints import hinting
from torch_tiers.engine.room import Room
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kv import snapshot, stacking
from torch_tiers.tiers.plan.chunking import chunk_range

_MOST_ROWS = 2048


class ModuleRunner:
    """A prompt has a call to itself. Next tokens share one, where a probe allows."""

    def __init__(self, model: Any, room: Room, usual_length: int | None) -> None:
        self._model, self._room, self._usual_length = model, room, usual_length
        self._takes = inspect.signature(model.forward).parameters
        self._stack = next(iter(planned_stack.stacks_of(model)), None)
        self._cache_name = chunks.cache_argument(model) or transformers_private.cache_argument()

    def why_uncut(self) -> str | None:
        """None if a sequence may go on from any part of itself."""
        if self._stack is None or not transformers_private.takes_dynamic_cache(self._model):
            return "its cache is no DynamicCache"
        return chunk_probe.why_unproved(self._stack, {})

    def prompt_rows(self, wanted: int, past: int) -> int:
        plan, room = self._room.plan, self._room
        if wanted <= chunk_range(1)[0] or self.why_uncut():
            return wanted
        if plan is None:
            return min(wanted, _MOST_ROWS)
        return plan.costs.chunk_tokens(1, wanted, past + wanted, room.pass_bytes(wanted))

    def run(self, parts: list[Rows]) -> Tensor:
        found: dict[Sequence, Tensor] = {}
        for group in self._groups(parts):
            if len(group) > 1:
                pairs = zip(group, self._run_stacked(group).split(1), strict=True)
                found |= {part.sequence: logits for part, logits in pairs}
            else:
                found[group[0].sequence] = self._run_alone(group[0])
        return torch.cat([found[part.sequence] for part in parts]).to("cpu", torch.float32)

    def accept(self, trees: list[Rows]) -> None:
        """Its trees are chains, over layers that can be cut."""
        for tree in trees:
            for layer in tree.sequence.cache.layers:
                snapshot.cut(layer, tree.sequence.computed + tree.sequence.accepted + 1)

    def _groups(self, parts: list[Rows]) -> list[list[Rows]]:
        steps = [part for part in parts if self._may_share(part)]
        if len(steps) < 2 or self.why_uncut() or chunk_probe.why_unstacked(self._stack):
            return [[part] for part in parts]
        groups, plan = [[part] for part in parts if part not in steps], self._room.plan
        # One layer's padded keys and values are made at a time, and attention may repeat them.
        token_bytes = 8 * self._room.token_bytes // plan.layers if plan else 0
        steps.sort(key=lambda part: part.sequence.computed)
        while steps:
            fitting = self._room.pass_bytes() // max(steps[-1].sequence.computed * token_bytes, 1)
            groups.append(steps[-max(fitting, 1) :])
            del steps[-len(groups[-1]) :]
        return groups

    def _may_share(self, part: Rows) -> bool:
        sequence = part.sequence
        return (
            len(part.tokens) == part.wanted == 1 <= sequence.computed
            and not part.known
            and len(sequence.tokens) <= (self._usual_length or torch.inf)
            and {"position_ids", "attention_mask"} <= self._takes.keys()
            and stacking.can_stack(sequence.cache)
        )

    def _run_alone(self, part: Rows) -> Tensor:
        sequence, model = part.sequence, self._model
        tokens = [*sequence.tokens[: sequence.computed], *[0] * part.known, *part.tokens]
        ids = torch.tensor([tokens], device=model.device)
        positions = torch.arange(len(tokens), device=ids.device)[None] + sequence.position_offset
        options = self._options(sequence.cache, torch.ones_like(ids), positions, part.wanted or 1)
        inputs = model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=None if sequence.cache is None else len(part.tokens),
            is_first_iteration=not sequence.computed,
            **options,
        )
        if self._usual_length is not None:
            chunks.forget_longest(model)
        last = len(sequence.tokens) - 1 + sequence.position_offset
        with hinting(last_position=last if len(tokens) <= last else None, is_engine=True):
            output = model(**inputs, return_dict=True)
        names = (
            name for name in transformers_private.cache_names() if output.get(name) is not None
        )
        self._cache_name = next(names, self._cache_name)
        sequence.cache = output.get(self._cache_name)
        return output.logits[0, output.logits.shape[1] - part.wanted :]

    def _run_stacked(self, parts: list[Rows]) -> Tensor:
        sequences, device = [part.sequence for part in parts], self._model.device
        caches = [sequence.cache for sequence in sequences]
        mask = stacking.mask([sequence.computed + 1 for sequence in sequences]).to(device)
        positions = [[sequence.computed + sequence.position_offset] for sequence in sequences]
        options = self._options(
            stacking.stack(caches), mask, torch.tensor(positions, device=device), 1
        )
        ids = torch.tensor([part.tokens for part in parts], device=device)
        if self._usual_length is not None:
            chunks.forget_longest(self._model)
        with hinting(is_engine=True):
            logits = self._model(input_ids=ids, **options, return_dict=True).logits[:, -1]
        stacking.unstack(options[self._cache_name], caches)
        return logits

    def _options(self, cache: Any, mask: Tensor, positions: Tensor, kept: int) -> dict[str, Any]:
        known = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": kept}
        options = {name: value for name, value in known.items() if name in self._takes}
        return options | {"use_cache": True} | ({} if cache is None else {self._cache_name: cache})
