"""Runs one module, or several in a row, as native programs."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers import hardware
from torch_tiers.fusion import linear
from torch_tiers.fusion.execute import execute
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Options, Pattern
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.watch import Entries
from torch_tiers.fusion.weights import Binding, Replaced, Weights
from torch_tiers.fusion.workspace import workspaces
from torch_tiers.kernels.decoder import Inputs, pack_tokens
from torch_tiers.kv import failed_call
from torch_tiers.quant.codecs.base import FEW_TOKENS


@functools.cache
def _fast_in_torch() -> frozenset[torch.dtype]:
    """The dtypes in which torch multiplies many tokens faster than the program does."""
    return frozenset({torch.float32, *hardware.fast_half_dtypes()})


class Executor:
    """Is given its modules at each call, since one of them may hold it.

    It raises `NotFusable` before it has changed anything.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._written: tuple[Entries, Weights] | None = None
        self.is_streamed = False
        """Whether the last call had weights on disk."""

    def bind(self, modules: Sequence[nn.Module]) -> tuple[Weights, Binding, list[Any]]:
        """Writes the programs again if an adapter has been switched or a tensor replaced."""
        if (written := self._written) is not None and written[0].are_unchanged():
            try:
                return written[1], *written[1].bind()
            except Replaced:
                self._written = None
        programs, entries = [], []
        containers: list[Sized] = []
        for pattern, module in zip(self._patterns, modules, strict=True):
            programs.append(program := Program(pattern.width))
            pattern.emit(module, program, program.x, program.out)
            switches, lists = linear.switches(module)
            entries += switches + program.absent
            containers += [*lists, *(table for table, _ in program.absent)]
        weights = Weights(programs)
        self._written = Entries(entries, containers), weights
        return weights, *weights.bind()

    def run(
        self,
        modules: Sequence[nn.Module],
        x: Any,
        calls: Sequence[Options],
        bound: tuple[Weights, Binding, list[Any]] | None = None,
    ) -> Tensor:
        """Takes `x` through the modules, each with its own other arguments.

        `bound` is an earlier result of `bind`, for a caller that knows it to hold still.
        """
        weights, binding, held = bound or self.bind(modules)
        if not is_plain(x, binding.dtype):
            raise NotFusable("the input is no plain CPU tensor of the weights' dtype")
        if x.ndim != 3 or x.shape[2] != self._patterns[0].width:
            raise NotFusable("the input has an unusual shape")

        def make_room(nbytes: int) -> None:
            held.clear()  # Or the weights that give way would stay in memory.
            weights.make_room(nbytes)

        step = Step(x, make_room)
        tokens = step.batch * step.tokens
        if tokens > FEW_TOKENS and binding.float_dtypes & _fast_in_torch():
            raise NotFusable("torch is faster at many tokens with these float weights")
        nbytes = binding.workspace_bytes(tokens)
        inputs = [Inputs() for _ in calls]
        for pattern, options, own in zip(self._patterns, calls, inputs, strict=True):
            pattern.prepare(options, step, own)
        if notable_bytes := workspaces.notable_bytes(nbytes, x.nbytes):
            make_room(notable_bytes)
        step.held.append(memory := workspaces.take(nbytes))
        workspace = memory.data_ptr()
        if not held:
            binding, held = weights.bind()
        x, self.is_streamed = x.contiguous(), bool(binding.streamed)
        out = torch.empty_like(x)
        sizes = [pack_tokens(out, out, workspace, nbytes)] * len(inputs)
        sizes[0] = pack_tokens(x, out, workspace, nbytes)
        passes = [*map(Inputs.pack_pass, inputs, binding.programs, sizes)]
        if step.cache is not None:
            failed_call.check(step.cache)
        try:
            execute(binding, passes, held, step.spilled)
            step.changes_cache = True
            for commit in step.commits:
                commit()
        except BaseException:
            if step.changes_cache and step.cache is not None:
                failed_call.mark(step.cache)
            raise
        return out
