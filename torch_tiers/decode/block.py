"""Gives decoder blocks the fused forward, and counts which path each call takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from torch_tiers.decode import call_checks, probe
from torch_tiers.decode.matchers import NotFusable, Parts
from torch_tiers.decode.runner import Runner
from torch_tiers.decode.watch import Watch
from torch_tiers.tiers.module.offload import RemovableMixin

KEY = "_tiers_fusion"


class Verdict:
    """What a block was found to be: a runner, or why it has none. It holds until `watch` trips."""

    def __init__(self, block: nn.Module) -> None:
        self.watch = Watch(block)
        self.runner: Runner | None = None
        self.reason = ""
        try:
            runner = Runner(Parts(block))
            probe.check(block)
            self.runner = runner
        except NotFusable as reason:
            self.reason = str(reason)


class Fusion:
    """A block's state. A copy shares the note of its own model, and judges its block afresh."""

    def __init__(self, note: dict[str, Any], verdict: Verdict | None = None) -> None:
        self.note, self.verdict = note, verdict

    def __reduce__(self) -> Any:
        return Fusion, (self.note,)

    def judge(self, block: nn.Module) -> Runner:
        verdict = self.verdict
        if verdict is None or not verdict.watch.is_unchanged(block):
            verdict = self.verdict = Verdict(block)
        if verdict.runner is None:
            raise NotFusable(verdict.reason)
        return verdict.runner

    def runner(self, block: nn.Module) -> Runner:
        if block.training:
            raise NotFusable("the block is in training mode")
        runner = self.judge(block)
        assert self.verdict is not None
        if self.verdict.watch.has_training_part():
            raise NotFusable("a module inside the block is in training mode")
        if self.verdict.watch.has_hooks():
            raise NotFusable("a module inside the block has a hook")
        return runner


class Fused(RemovableMixin, nn.Module):
    """The mixin. Hooks on the block itself stay outside, and see the same on either path."""

    _tiers_state = (KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (fusion := self.__dict__.get(KEY)):
            note = fusion.note
            try:
                call_checks.check_torch_state()
                if len(args) != 1:
                    raise NotFusable("the block is called in an unusual way")
                out = fusion.runner(self)(args[0], kwargs)
            except NotFusable as reason:
                calls = note["ordinary_calls"]
                calls[str(reason)] = calls.get(str(reason), 0) + 1
            else:
                note["fused_calls"] += 1
                return out
        return super().forward(*args, **kwargs)
