"""Gives decoder blocks or their halves the fused forward, and counts which path each call takes."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import child_table, forward_hook_tables
from torch_tiers._base.transformers_private import collects_inner_outputs
from torch_tiers.fusion import call_checks, matchers, probe
from torch_tiers.fusion.executor import Executor
from torch_tiers.fusion.fingerprint import describe, fingerprint
from torch_tiers.fusion.known_arguments import KnownArguments
from torch_tiers.fusion.matchers.norm import LoneNorm
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Options, Pattern
from torch_tiers.fusion.watch import Watch, has_hooks
from torch_tiers.fusion.workspace import workspaces
from torch_tiers.storage import results
from torch_tiers.tiers.module.materialize import RemovableMixin

KEY = "_tiers_fusion"
_thread = threading.local()
_LAST_NORMS = (
    *("norm", "norm_f", "ln_f", "embedding_norm"),
    *("final_layernorm", "final_layer_norm", "final_norm"),
    "hyper_connection_mixer",
)


class Match:
    """A pattern that has passed the probe, and the arguments for which that holds."""

    def __init__(self, module: nn.Module, pattern: Pattern) -> None:
        self.pattern, self.executor = pattern, Executor(pattern)
        self.signature = call_checks.signature(module)
        self._arguments = KnownArguments(
            probe.understood(module, pattern),
            lambda module, name: probe.check(module, pattern, unread=name),
        )
        self._variants: dict[Pattern, Executor] = {}

    def executor_for(self, options: Options) -> Executor:
        if (pattern := self.pattern.as_called(options)) is self.pattern:
            return self.executor
        return self._variants.get(pattern) or self._variants.setdefault(pattern, Executor(pattern))

    def check_arguments(self, module: nn.Module, options: Options) -> None:
        self._arguments.check(module, options)


class Verdict:
    """What a module was found to be: a match, or why it has none. It holds until `watch` trips."""

    def __init__(self, module: nn.Module) -> None:
        is_kept = results.current() is not None
        self.watch = Watch(module, describe=describe if is_kept else None)
        key = fingerprint(module, self.watch) if is_kept else None
        self.match: Match | None = None
        self.reason = self.watch.objection
        try:
            self.match = None if self.reason else Match(module, matchers.match(module, key))
        except NotFusable as reason:
            self.reason = str(reason)


class Fusion:
    """A module's state. A copy shares the note of its own model, and judges its module afresh."""

    def __init__(self, note: dict[str, Any]) -> None:
        self.note = note
        self.verdict: Verdict | None = None

    def __reduce__(self) -> Any:
        return Fusion, (self.note,)

    def judge(self, module: nn.Module) -> tuple[Match, Watch]:
        verdict = self.verdict
        if verdict is None or not verdict.watch.is_unchanged(module):
            verdict = self.verdict = Verdict(module)
        if verdict.match is None:
            raise NotFusable(verdict.reason)
        return verdict.match, verdict.watch

    def usable(self, module: nn.Module) -> tuple[Match, Watch]:
        """Raises `NotFusable` unless the program may stand for the module at present."""
        if module.training:
            raise NotFusable("the block is in training mode")
        match, watch = self.judge(module)
        if watch.has_training_part():
            raise NotFusable("a module inside the block is in training mode")
        if watch.has_hooks():
            raise NotFusable("a module inside the block has a hook")
        return match, watch

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: Options) -> Any:
        call_checks.check_torch_state()
        match, _ = self.usable(module)
        # So a model whose blocks take the ordinary path has the ordinary bits.
        if type(match.pattern) is LoneNorm and not getattr(_thread, "was_fused", False):
            raise NotFusable("the last block was not fused")
        x, options = match.signature.split(args, kwargs)
        match.check_arguments(module, options)
        if collects_inner_outputs():  # A config can ask for them, with no argument.
            raise NotFusable("outputs from inside the block are wanted")
        return match.executor_for(options).run(module, x, options)


class Fused(RemovableMixin, nn.Module):
    """The mixin. Hooks on the module itself stay outside, and see the same on either path."""

    _tiers_state = (KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (fusion := self.__dict__.get(KEY)):
            note = fusion.note
            try:
                out = fusion.run(self, args, kwargs)
            except NotFusable as reason:
                _thread.was_fused = False
                workspaces.stop_sharing()
                calls = note["ordinary_calls"]
                calls[str(reason)] = calls.get(str(reason), 0) + 1
            else:
                _thread.was_fused = True
                note["fused_calls"] += 1
                return out
        return super().forward(*args, **kwargs)


class FusedStack(RemovableMixin, nn.Module):
    """The mixin of the module around the blocks, which then hand one workspace on."""

    _tiers_state = (KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or KEY not in self.__dict__:
            return super().forward(*args, **kwargs)
        blocks = child_table(self).get(blocks_name(self) or "") or ()
        # A hook between two blocks may need that room.
        is_hooked = has_hooks([table for each in blocks for table in forward_hook_tables(each)])
        with workspaces.shared(0 if is_hooked else len(blocks)):
            return super().forward(*args, **kwargs)


def blocks_name(module: nn.Module) -> str | None:
    """The name of the module's list of blocks, if it is a stack of which some are fused."""
    lists = child_table(module).items() if "config" in vars(module) else ()
    found = (k for k, v in lists if type(v) is nn.ModuleList and any(KEY in vars(b) for b in v))
    return next(found, None)


def last_norm(stack: nn.Module) -> nn.Module | None:
    return next(filter(None, map(child_table(stack).get, _LAST_NORMS)), None)
