"""A whole language model as native programs, for as long as it stays as it was probed."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

from torch import Tensor, nn

from torch_tiers._base.mixins import mixins_of
from torch_tiers._base.torch_private import forward_hook_tables
from torch_tiers._base.transformers_private import CAPTURING_HOOKS_MODULE
from torch_tiers._base.units import round_up
from torch_tiers.fusion.block import KEY, Fused, FusedStack, Fusion, Match, blocks_name, last_norm
from torch_tiers.fusion.ends import Head
from torch_tiers.fusion.ends_probe import find_ends
from torch_tiers.fusion.executor import Programs, program_of
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.stamp import Stamp
from torch_tiers.fusion.watch import Watch
from torch_tiers.quant.parameters import stored_bytes
from torch_tiers.quant.tensor import weight_of

_IDLE_HOOKS = CAPTURING_HOOKS_MODULE, "torch_tiers."
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")


class WholeModel:
    """It holds the model's parts but not the model, which may hold it.

    Making one raises `NotFusable`, with the reason, if the model cannot run natively.
    """

    def __init__(self, model: Any) -> None:
        stack, layers, self.note = self._find_stack(model)
        self.stack, self.blocks = stack, list(layers)
        norm, head = last_norm(stack), model.get_output_embeddings()
        if norm is None or head is None:
            raise NotFusable("the model has no last norm, or no head")
        self._fused = [*self.blocks, norm]
        around = [part for part in model.modules() if part is not model and stack in part.modules()]
        beside = (each for each in (*stack.children(), head) if each not in (layers, norm))
        self._others = [*around, layers, *(part for each in beside for part in each.modules())]
        self._watch = Watch(model, self._others)
        require(not self._watch.users_code, self._watch.users_code.replace("block", "model"))
        self.matches, watches = self._judge(model)
        last, norm_pattern = (match.pattern for match in self.matches[-2:])
        averaged = max(last.width // norm_pattern.width, 1)
        unadjusted = Head(norm, norm_pattern, head, is_native=False, averaged=averaged)
        ends = find_ends(model, stack, self.blocks, self.matches[:-1], unadjusted)
        self.embedding, self.inputs, self.head = ends.embedding, ends.inputs, ends.head
        self.mixers: list[Any] = [match.pattern.mixer for match in self.matches[:-1]]  # type: ignore[attr-defined]
        self.placeholders = {v for k, v in vars(model.config).items() if _PLACEHOLDER.fullmatch(k)}
        """Tokens that stand for pictures or sounds, which a model may embed in its own way."""
        sizes = ([round_up(stored_bytes(p), 64) for p in b.parameters()] for b in self.blocks)
        self.largest_block_bytes = max(map(sum, sizes))
        self.table_program = Programs([self.embedding.program])
        try:
            Programs([self.head.program]).bind([head])
        except NotFusable:
            self.head = dataclasses.replace(self.head, is_native=False)
        self.head_program = Programs([self.head.program])
        writers = [functools.partial(program_of, match.pattern) for match in self.matches[:-1]]
        self.programs = Programs([*writers, self.head.program])
        """Those of the blocks and the head, for one call."""
        inside = (part for each in self._fused for part in each.modules())
        reaches = (watch.reach for watch in (self._watch, *watches))
        self.stamp = Stamp([model, *self._others, *inside], reaches)

    def plain_weights(self) -> list[Tensor]:
        parts = *self._fused, self.embedding.module, self.head.module
        return [w for part in parts for w in part.parameters() if weight_of(w) is None]

    @functools.cached_property
    def is_native_throughout(self) -> bool:
        """Whether torch multiplies nothing. Its sums may depend on how many rows there are."""
        projections = (part for part in self.stack.children() if isinstance(part, nn.Linear))
        weights = (weight_of(part.weight) for part in projections)
        return self.head.is_native and all(w and w.layout.format.can_fuse for w in weights)

    def still_fits(self, model: Any) -> bool:
        """Looks at everything. Raises `NotFusable` for what may pass, such as a hook."""
        return self._watch.is_unchanged(model) and self._judge(model)[0] == self.matches

    def _find_stack(self, model: Any) -> tuple[Any, Any, dict[str, Any]]:
        """The module around the blocks, its list of them, and the note that counts their calls."""
        stacks: list[Any] = [part for part in model.modules() if isinstance(part, FusedStack)]
        require(len(stacks) == 1 and blocks_name(stacks[0]), "no block is fused")
        return stacks[0], stacks[0].get_submodule(blocks_name(stacks[0])), vars(stacks[0])[KEY].note

    def _fusion_of(self, part: nn.Module) -> Fusion:
        is_fused = mixins_of(part) == (Fused,) and KEY in vars(part)
        require(is_fused and "forward" not in vars(part), f"a {type(part).__name__} is not fused")
        return vars(part)[KEY]

    def _judge(self, model: Any) -> tuple[list[Match], list[Watch]]:
        found = [self._fusion_of(part).usable(part) for part in self._fused]
        require("forward" not in vars(model), "the model's forward is patched")
        require(not self._watch.has_training_part(), "the model is in training mode")
        for part in model, *self._others, *self._fused:
            for hook in (hook for table in forward_hook_tables(part) for hook in table.values()):
                is_idle = str(getattr(hook, "__module__", "")).startswith(_IDLE_HOOKS)
                require(is_idle, f"a {type(part).__name__} has a hook")
        return [match for match, _ in found], [watch for _, watch in found]
