"""A model's stages as launches over fixed buffers, and those as graphs, while no weight moves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torch_tiers.engine.runners.gpu import stages
from torch_tiers.engine.runners.gpu.buffers import Buffers
from torch_tiers.engine.runners.gpu.inputs import sent
from torch_tiers.engine.runners.gpu.lowering import Lowering
from torch_tiers.engine.runners.gpu.weights import Matrix
from torch_tiers.fusion.gpu_model import GpuModel
from torch_tiers.kernels.gpu_ops import Area, Pages
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.memory.device_base import Device
from torch_tiers.quant.holds import Hold
from torch_tiers.tiers.runtime.gpu_slots import Slots

Step = Callable[[], None]

# So many counts of rows keep their steps. Graphs take memory that no budget sees.
_MOST_COUNTS = 32


class _OnHost(functools.partial[None]):
    """A step that no graph can hold, as it waits, or deals with another stream."""


@dataclass
class _Passes:
    """All that points at the slots. The copy queue takes their room back by dropping this."""

    slots: Slots | None
    steps: dict[int, tuple[list[Step], bool]] = field(default_factory=dict)
    """By the count of rows, the latest last: those that want all logits, and whether as graphs."""


class GpuCall:
    """A pass of so many rows is launched step by step at first, which compiles its kernels.

    From the second on, each run of launches between the host's steps is one graph.
    """

    def __init__(
        self,
        whole: GpuModel,
        lowering: Lowering,
        buffers: Buffers,
        shapes: dict[int, PageShape],
        kernels: ModuleType,
        gpu: Device,
    ) -> None:
        self.buffers, self.shapes = buffers, shapes
        self._whole, self._lowering, self._kernels, self._gpu = whole, lowering, kernels, gpu
        self._caches = {layer: self._cache_of(layer, shape) for layer, shape in shapes.items()}
        self._recurrent = [layer for layer in range(len(whole.blocks)) if layer not in shapes]
        self._recurrent_layers = sent(self._recurrent, gpu.device) if self._recurrent else None
        self._hold = Hold()
        self.embeds = lowering.table is not None
        """Otherwise the caller fills `Area.HIDDEN`."""

    def run(self, rows: int, wanted: int) -> None:
        (passes,) = self._hold.memory or [self._new_passes()]
        if rows != wanted:  # The end of a prompt, which seldom comes again.
            steps = self._steps(rows, wanted, passes.slots)
        elif rows in passes.steps:
            steps, is_captured = passes.steps.pop(rows)
            steps = steps if is_captured else self._captured(steps)
            passes.steps[rows] = steps, True
        else:
            steps = self._steps(rows, wanted, passes.slots)
        for step in steps:
            step()
        if rows == wanted and rows not in passes.steps:  # Only now are all its kernels compiled.
            passes.steps[rows] = steps, False
            if len(passes.steps) > _MOST_COUNTS:
                del passes.steps[next(iter(passes.steps))]

    def commit_states(self, rows: int) -> None:
        """Those of the last pass's sequences that were no trees."""
        if (net := self._lowering.net) is not None:
            self._launches(rows).delta_rule(net, self._recurrent_layers, commits=True)()

    def _new_passes(self) -> _Passes:
        self._hold = hold = Hold()
        loads = self._lowering.loads
        passes = _Passes(None if loads is None else Slots.lent_to(hold, loads))
        if (memory := hold.memory) is not None:
            memory.append(passes)
        return passes

    def _cache_of(self, layer: int, shape: PageShape) -> Any:
        layout, exact = shape.layout, None
        if layout.exact:
            places = np.full(layout.key_width, -1)
            places[[*layout.exact]] = range(len(layout.exact))
            features = [*places.tolist(), *layout.exact]
            exact = torch.tensor(features, dtype=torch.int32, device=self._gpu.device)
        pages = Pages.of(layout, shape.heads, shape.tokens)
        return self._kernels.Cache(layer, pages, layout.panel_bytes, exact)

    def _launches(self, rows: int) -> Any:
        own = self.buffers
        return self._kernels.Launches(own.areas, own.partials, own.records, own.inputs, rows)

    def _steps(self, rows: int, wanted: int, slots: Slots | None) -> list[Step]:
        lowering, body, head = self._lowering, self._launches(rows), self._launches(wanted)
        table = lowering.table
        steps = [] if table is None else [body.embed(table.data, table.format, table.rows)]
        steps += (self._step(stage, body, slots) for stage in lowering.body)
        return steps + [self._step(stage, head, slots) for stage in lowering.head if wanted]

    def _step(self, stage: stages.Stage, launches: Any, slots: Slots | None) -> Step:
        kernels, own = self._kernels, self.buffers
        if isinstance(stage, stages.RowOps):
            cache = None if stage.layer is None else self._caches[stage.layer]
            return launches.row_ops(stage.ops, stage.vectors, cache)
        if isinstance(stage, stages.Attend):
            attend = launches.attend if stage.queries.latent_col < 0 else launches.attend_to_latent
            return attend(stage.queries, self._caches[stage.layer])
        if isinstance(stage, stages.ByHead):
            matrix = stage.matrix
            format = matrix.format if isinstance(matrix.format, str) else None
            return launches.by_head(
                format, _data(matrix, slots), stage.heads, absorbs=stage.absorbs
            )
        if isinstance(stage, stages.Convolve):
            return launches.convolve(self._lowering.net, stage.vectors, stage.layer)
        if isinstance(stage, stages.DeltaRule):
            assert self._recurrent_layers is not None
            layer = self._recurrent_layers.narrow(0, self._recurrent.index(stage.layer), 1)
            return launches.delta_rule(self._lowering.net, layer, commits=False)
        if isinstance(stage, stages.PickedExperts):
            stack = stage.stack
            data = stack.data if stage.is_whole else own.addresses[0 if stage.is_first else 1]
            sizes = stack.rows // stage.experts, stage.out_col, stage.route_col
            factor = kernels.Factor(data, stage.bias, *sizes)
            return launches.experts(stack.format, stack.cols, factor, stage.picks, stage.is_first)
        if isinstance(stage, stages.Products):
            factors = [
                kernels.Factor(_data(matrix, slots), bias, out.cols, out.col, x.col)
                for matrix, bias, x, out, _ in stage.members
            ]
            return _product(stage.members[0], factors, launches)
        if isinstance(stage, stages.TurnToLoad):
            assert slots is not None
            return _OnHost(slots.turn_to, stage.load)
        exchange = own.areas[Area.EXCHANGE][: launches.rows]
        if isinstance(stage, stages.FindExperts):
            return _OnHost(stage.misses.find, exchange, own.addresses)
        return _OnHost(stage.misses.compute, exchange)

    def _captured(self, steps: list[Step]) -> list[Step]:
        found: list[Step] = []
        for is_on_host, group in itertools.groupby(steps, lambda step: isinstance(step, _OnHost)):
            run, graph = [*group], None
            if not is_on_host and len(run) > 1 and not self._whole.why_no_graphs:
                graph = self._gpu.capture(run)
            found += run if graph is None else [graph]
        return found


def _product(like: stages.Product, factors: list[Any], launches: Any) -> Step:
    matrix = like.matrix
    if isinstance(matrix.format, str):
        return launches.packed(matrix.format, matrix.cols, factors, like.out.buffer)
    return launches.floats(matrix.cols, factors, like.out.buffer, like.x.buffer, like.scale)


def _data(matrix: Matrix, slots: Slots | None) -> torch.Tensor | None:
    if matrix.place is None or slots is None:
        return matrix.data
    return matrix.typed(slots.memory_of(matrix.place))
