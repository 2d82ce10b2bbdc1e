"""Runs modules as native programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import nn

from torch_tiers import hardware
from torch_tiers.fusion import linear
from torch_tiers.fusion.execute import execute
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Emit, Options, Pattern
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.watch import Entries
from torch_tiers.fusion.weights import Binding, Replaced, Weights
from torch_tiers.fusion.workspace import workspaces
from torch_tiers.kernels.decoder import Pass
from torch_tiers.kv import failed_call
from torch_tiers.quant.codecs.base import FEW_TOKENS


@functools.cache
def _fast_in_torch() -> frozenset[torch.dtype]:
    """The dtypes in which torch multiplies many tokens faster than the program does."""
    return frozenset({torch.float32, *hardware.fast_half_dtypes()})


def why_slower(binding: Binding, tokens: int) -> str:
    is_slower = tokens > FEW_TOKENS and binding.float_dtypes & _fast_in_torch()
    return "torch is faster at many tokens with these float weights" if is_slower else ""


def program_of(pattern: Pattern, module: nn.Module, emit: Emit | None = None) -> Program:
    program = Program(pattern.width, pattern.out_width)
    (emit or pattern.emit)(module, program, program.x, program.out)
    return program


class Programs:
    """Those of some modules, which it is given at each call, since one of them may hold it."""

    def __init__(self, writers: Sequence[Callable[[Any], Program]]) -> None:
        self._writers = writers
        self._written: tuple[Entries, Weights] | None = None

    def bind(self, modules: Sequence[nn.Module]) -> tuple[Weights, Binding, list[Any]]:
        """Writes the programs again if an adapter has been switched or a tensor replaced."""
        if (written := self._written) is not None and written[0].are_unchanged():
            try:
                return written[1], *written[1].bind()
            except Replaced:
                self._written = None
        programs, entries = [], []
        containers: list[Sized] = []
        for write, module in zip(self._writers, modules, strict=True):
            programs.append(program := write(module))
            switches, lists = linear.switches(module)
            entries += switches + program.absent
            containers += [*lists, *(table for table, _ in program.absent)]
        weights = Weights(programs)
        self._written = Entries(entries, containers), weights
        return weights, *weights.bind()


class Executor(Programs):
    """Stands in for one module's forward. It raises `NotFusable` before it has changed anything."""

    def __init__(self, pattern: Pattern, *, even_if_slower: bool = False) -> None:
        super().__init__([functools.partial(program_of, pattern, emit=e) for e in pattern.emitters])
        self._pattern, self._even_if_slower = pattern, even_if_slower

    def bind_to(self, module: nn.Module) -> tuple[Weights, Binding, list[Any]]:
        return self.bind([module] * len(self._writers))

    def run(self, module: nn.Module, x: Any, options: Options) -> Any:
        weights, binding, held = self.bind_to(module)
        given, x = x, self._pattern.rows_of(x, binding.dtype)
        if not is_plain(x, binding.dtype):
            raise NotFusable("the input is no plain CPU tensor of the weights' dtype")
        if x.ndim not in self._pattern.ndims or x.shape[-1] != self._pattern.width:
            raise NotFusable("the input has an unusual shape")
        is_flat = x.ndim == 2
        x = x[None] if is_flat else x

        def make_room(nbytes: int) -> None:
            held.clear()  # Or the weights that give way would stay in memory.
            weights.make_room(nbytes)

        batch, tokens, _ = x.shape
        if not self._even_if_slower and (reason := why_slower(binding, batch * tokens)):
            raise NotFusable(reason)
        nbytes = binding.workspace_bytes(batch * tokens)
        options = self._pattern.completed(module, x if is_flat else given, options)
        self._pattern.prepare(options, step := Step(batch, tokens, x.dtype, make_room))
        if notable_bytes := workspaces.notable_bytes(nbytes, x.nbytes):
            make_room(notable_bytes)
        workspace = workspaces.take(nbytes)
        if not held:
            binding, held = weights.bind()
        x = x.contiguous()
        out = x.new_empty((batch, tokens, self._pattern.out_width))
        passes = binding.programs[0].over_rectangle(x, out, step.context, workspace)
        passes[0].extra = step.extra
        if step.following is not None:
            second = binding.programs[1].over_rectangle(out, out, step.following.context, workspace)
            step.held += passes, second
            passes = (Pass * 2)(passes[0], second[0])
        if step.cache is not None:
            failed_call.check(step.cache)
        try:
            execute(binding, passes, held, step.spilled)
            step.changes_cache = True
            step.commit(tokens)
        except BaseException:
            if step.changes_cache and step.cache is not None:
                failed_call.mark(step.cache)
            raise
        return self._pattern.result(out[0] if is_flat else out, options)
