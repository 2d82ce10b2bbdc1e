"""Gives a training block's parts their stand-ins, for as long as the block is what was proved.

The block decides once a call, and decides the same when it is recomputed.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torch_tiers._base.mixins import add_mixin, has_mixin
from torch_tiers._base.notes import notes
from torch_tiers._base.torch_private import has_modes, hook_tables, in_backward, is_transformed
from torch_tiers.fusion import call_checks, probe, watch
from torch_tiers.fusion.known_arguments import KnownArguments
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Options, require
from torch_tiers.fusion.training import gradient_probe, parts
from torch_tiers.kernels import library
from torch_tiers.training.recompute.blocks import find_blocks, has_forward

NOTE = "native_backward"
_KEY = "_tiers_native_backward"
_Note = dict[str, str]


def fuse_training(model: nn.Module) -> None:
    """Call it before `checkpoint`, and not with `use_pieces`. Adapters may come before or after.

    The model's note will tell, by the name of its class, that a part was native or why it was not.
    """
    note = notes(model)[NOTE] = {}
    for block in find_blocks(model):
        if block.start is None and block.module is not model:
            vars(block.module)[_KEY] = _State(note)
            add_mixin(block.module, _FusedBlock)


class _Match:
    """A part that has passed the probe."""

    def __init__(self, module: nn.Module, part: parts.Part) -> None:
        gradient_probe.check(module, part)
        self.part, self._signature = part, call_checks.signature(module)
        self._arguments = KnownArguments(
            gradient_probe.understood(module, part),
            lambda module, name: gradient_probe.check(module, part, name),
        )

    def accepted(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Options
    ) -> tuple[torch.Tensor, Options]:
        x, options = self._signature.split(args, kwargs)
        require(parts.is_readable(x), "its input is no plain tensor on the CPU, or is float64")
        self._arguments.check(module, options)
        self.part.check(module, x, options)
        return x, options


def _match(module: nn.Module) -> _Match | None:
    reason = "it is of a kind that has no native backward"
    try:
        if (guesses := parts.guesses(module)) is None:
            return None
        for part in guesses:
            try:
                return _Match(module, part)
            except NotFusable as refusal:
                reason = reason if reason == probe.DIFFERS else str(refusal)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = f"a setting of the pattern is missing ({error})"
    raise NotFusable(reason)


class _Verdict:
    """Which of a block's parts have stand-ins. It holds until `watch` trips."""

    def __init__(self, block: nn.Module, note: _Note) -> None:
        self.inside = [part for part in block.modules() if part is not block]
        self.matches: dict[nn.Module, _Match] = {}
        self.watch = watch.Watch(block)
        for part in () if self.watch.objection else filter(has_forward, self.inside):
            try:
                if (match := _match(part)) is not None:
                    self.matches[part] = match
            except NotFusable as reason:
                _tell(note, part, reason)
        if new := [part for part in self.matches if not has_mixin(part, _FusedPart)]:
            for part in new:
                add_mixin(part, _FusedPart)
            self.watch = watch.Watch(block)


class _State:
    """A block's. A copy shares the note of its own model, and judges its block afresh."""

    def __init__(self, note: _Note) -> None:
        self.note = note
        self._verdict: _Verdict | None = None
        self._was_watched = False

    def __reduce__(self) -> Any:
        return _State, (self.note,)

    def matches(self, block: nn.Module) -> Mapping[nn.Module, _Match]:
        """Raises `NotFusable` if all of the block has to run its own code."""
        if not in_backward():  # The modes of a forward pass are gone when it is recomputed.
            self._was_watched = has_modes()
        require(not self._was_watched and not is_transformed(), "a mode or transform watches it")
        require(library.load() is not None, "the native kernels are not in use")
        if (verdict := self._verdict) is None or not verdict.watch.is_unchanged(block):
            verdict = self._verdict = _Verdict(block, self.note)
        require(not verdict.watch.objection, verdict.watch.objection)
        # They are looked up anew, since a recomputation puts copies of the tables in place.
        tables = [table for part in verdict.inside for table in hook_tables(part)]
        require(not watch.has_hooks(tables), "a module inside it has a hook")
        return verdict.matches


def _tell(note: _Note, module: nn.Module, reason: NotFusable) -> None:
    note[type(module).__name__] = f"ordinary, since {reason}"


class _Thread(threading.local):
    """Of the block that is running."""

    matches: Mapping[nn.Module, _Match] = {}
    note: _Note


_thread = _Thread()


class _FusedBlock(nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run, state = super().forward, vars(self).get(_KEY)
        if torch.compiler.is_compiling() or not (
            state and self.training and torch.is_grad_enabled()
        ):
            return run(*args, **kwargs)
        outer = dict(vars(_thread))
        try:
            try:
                _thread.matches, _thread.note = state.matches(self), state.note
            except NotFusable as reason:
                _tell(state.note, self, reason)
            return run(*args, **kwargs)
        finally:
            vars(_thread).clear()
            vars(_thread).update(outer)


class _FusedPart(nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (match := _thread.matches.get(self)) is not None:
            try:
                x, options = match.accepted(self, args, kwargs)
            except NotFusable as reason:
                _tell(_thread.note, self, reason)
            else:
                _thread.note.setdefault(type(self).__name__, "native")
                return match.part.run(self, x, options)
        return super().forward(*args, **kwargs)
