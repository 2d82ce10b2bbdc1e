"""The experts of one block that are not on the GPU, which the native library computes in RAM."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tiers.engine.runners.gpu.inputs import send
from torch_tiers.engine.runners.gpu.weights import Matrix
from torch_tiers.engine.runners.native_call import NativeBatch
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.program import Program
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import NONE, Buffer, NativeProgram, Op, Pass, SequenceRows
from torch_tiers.storage import pages
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle


class Misses:
    """The host waits once, for the input and the route. Then both sides work at the same time."""

    def __init__(self, op: Op, stacks: list[Matrix]) -> None:
        self._handles: list[Any] = [each.weight and each.weight.blob for each in stacks]
        self._native: Any = library.load()
        require(op.second == NONE, "experts with biases are not all on the GPU")
        for handle in self._handles:
            is_sliced = isinstance(handle, GpuHandle) and len(handle.tiers) == op.count
            require(is_sliced, "an expert is larger than a staging buffer")
            require(not handle.tier_bytes(Tier.DISK), "experts are on disk")
            require(handle.cpu_tokens or handle.resident is not None, "experts cross the bus")
        self._width, self._picks, self._count = op.x.cols, op.other.cols // 2, op.count
        self._shapes = [
            (library.format_number(str(s.format)), s.rows // op.count, s.cols) for s in stacks
        ]
        program = _one_expert(op)
        self._ops, self._cols = [*map(bytes, program.ops)], program.cols
        self._programs: dict[tuple[int, int], NativeProgram] = {}
        """By the addresses of an expert's two matrices."""
        self._batch: NativeBatch | None = None
        self._found: Any = None

    def find(self, exchange: Tensor, addresses: Tensor) -> None:
        """Fills `addresses` [2, pairs] with the picked experts that the GPU has, and else 0."""
        rows = exchange.cpu().numpy()
        experts = rows[:, self._width : self._width + self._picks].astype(np.int64).ravel().tolist()
        pairs = [*zip(*[handle.picked(experts) for handle in self._handles], strict=True)]
        table, missed = np.zeros(addresses.shape, np.int64), {}
        for index, (first, second) in enumerate(pairs):
            if first.is_cpu or second.is_cpu:
                missed[index] = first.cpu(), second.cpu()
            else:
                table[:, index] = first.data_ptr(), second.data_ptr()
        send(addresses, table)
        self._found = rows, missed

    def compute(self, exchange: Tensor) -> None:
        """Leaves the weighted sum of each token's misses in `exchange`."""
        (rows, missed), self._found, width = self._found, None, self._width
        total = np.zeros_like(rows)
        if missed:
            tokens, picks = np.divmod([*missed], self._picks)
            inputs = np.zeros((len(missed), width + 2), np.float32)
            outs = np.empty((len(missed), width), np.float32)
            inputs[:, :width] = rows[tokens, :width]
            inputs[:, -1] = rows[tokens, width + self._picks + picks]
            self._run([*missed.values()], torch.from_numpy(inputs), torch.from_numpy(outs))
            for token, out in zip(tokens.tolist(), outs, strict=True):
                total[token, :width] += out
        send(exchange, total)

    def _run(self, experts: list[tuple[Tensor, Tensor]], inputs: Tensor, outs: Tensor) -> None:
        if len(self._programs) > 2 * self._count:  # Experts have changed their places.
            self._programs.clear()
        passes = (Pass * len(experts))()
        for index, (first, second) in enumerate(experts):
            key = first.data_ptr(), second.data_ptr()
            program = self._programs.get(key) or self._add_program(first, second)
            assert self._batch is not None
            places = inputs[index].data_ptr(), outs[index].data_ptr()
            passes[index] = Pass(program.address, self._batch.address, NONE, *places)
        self._native.run(passes)

    def _add_program(self, first: Tensor, second: Tensor) -> NativeProgram:
        pairs = zip((first, second), self._shapes, strict=True)
        fields = [(data.data_ptr(), data.nbytes, *shape) for data, shape in pairs]
        program = NativeProgram(self._native, self._ops, fields, self._cols)
        if self._batch is None:
            workspace = pages(program.workspace_bytes(torch.float32, 1))
            self._batch = NativeBatch(torch.float32, workspace)
            self._batch.point_at([SequenceRows(1, 1)])
        self._programs[first.data_ptr(), second.data_ptr()] = program
        return program


def _one_expert(op: Op) -> Program:
    """Its input is a token and a route to expert 0."""
    width = op.x.cols
    program = Program(width + 2, width)
    route, out = program.span(2, Buffer.WIDE), program.span(width, Buffer.WIDE)
    program.copy(route, program.x.part(width, 2))
    x = program.x.part(0, width)
    program.ops.append(dataclasses.replace(op, out=out, x=x, other=route, count=1, weight=0))
    program.copy(program.out, out)
    return program
