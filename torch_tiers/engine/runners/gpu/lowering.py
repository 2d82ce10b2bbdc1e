"""Lowers the programs of a whole model to stages, with neighbours fused."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.units import MiB
from torch_tiers.engine.runners.gpu import coverage
from torch_tiers.engine.runners.gpu.misses import Misses
from torch_tiers.engine.runners.gpu.row_runs import launches_of
from torch_tiers.engine.runners.gpu.stages import (
    Attend,
    ByHead,
    ComputeMisses,
    Convolve,
    DeltaRule,
    FindExperts,
    PickedExperts,
    Product,
    Products,
    RowOps,
    Stage,
    TurnToLoad,
)
from torch_tiers.engine.runners.gpu.weights import Matrix, Streamed, matrix_of
from torch_tiers.fusion.executor import program_of
from torch_tiers.fusion.gpu_model import GpuModel
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.program import Program
from torch_tiers.kernels import gpu_ops
from torch_tiers.kernels.decoder import ABSENT, NONE, Buffer, Code, Form, Function, Op, Span
from torch_tiers.kernels.gpu_ops import (
    Area,
    Heads,
    Queries,
    Recurrence,
    RowCode,
    RowOp,
    power_of_two,
)
from torch_tiers.kernels.layout import ALL_GRIDS, DTYPE_NUMBERS, TILE
from torch_tiers.quant.tensor import whole_weight

_LARGE_BYTES = MiB


class Lowering:
    """It holds the memory of the resident weights. Making one raises `NotFusable` with a reason."""

    def __init__(self, whole: GpuModel, device: torch.device) -> None:
        self._device = device
        table: Any = whole.embedding.module.weight
        self.dtype: torch.dtype = table.dtype
        require(self.dtype in DTYPE_NUMBERS, "the weights are in float64")
        require(whole.head.is_native, "the head is no plain Linear")
        pairs = zip(whole.matches, whole.blocks, strict=False)
        programs = [_without_padding(program_of(match.pattern, block)) for match, block in pairs]
        head = whole.head.program(whole.head.module)
        for mixer, inputs in zip(whole.mixers, whole.inputs, strict=True):
            coverage.check_mixer(mixer, inputs)
        for op in itertools.chain(*(each.ops for each in (*programs, head))):
            coverage.check_op(op)
        row, wide = (max(p.cols[b] for p in (*programs, head)) for b in (Buffer.ROW, Buffer.WIDE))
        self.cols = [head.x.cols, row, wide, 0, head.out.cols]
        """Of each area."""
        self.record_tiles = self.partial_floats = self.most_picks = 0
        """What one token needs of the other buffers."""
        self.angle_cols: dict[int, tuple[int, int]] = {}
        """By the first block that has a rotary, where its cosines begin, and how many they are."""
        self.net: Recurrence | None = None
        """That of every recurrent block."""
        self._convolution = Op(Code.CONVOLVE)
        self.matrices: list[Matrix] = []
        self.plain: list[Tensor] = []
        """The ordinary parameters, which may be given other memory without anyone being told."""
        self._whole, self._first_spare_col, self._first_spare_row_col = whole, wide, row
        self._by_head: Matrix | None = None
        self._stages: list[Stage] = []
        self._ops: list[RowOp] = []
        self._vectors: list[Tensor] = []
        self._paged_layer: int | None = None
        self._rounded: Span | None = None
        self._streamed = Streamed()
        self.table = self._lower_embedding()
        """The embedding, if a launch can look it up."""
        for layer, program in enumerate(programs):
            self._lower(program, layer, Area.HIDDEN)
        self.body = self._take_stages()
        self._lower(head, len(programs), Area.LOGITS)
        self.head = self._take_stages()
        self.has_misses = any(isinstance(stage, FindExperts) for stage in self.body)
        self.is_streamed = any(each.data is None for each in self.matrices)
        self.loads = self._streamed.loads
        """None if no weight crosses the bus."""
        self.has_large_floats = self._has_large_floats()

    def _has_large_floats(self) -> bool:
        """Their kernel reads them again for each token."""
        sizes = [(each.rows * each.cols, each.format) for each in self.matrices]
        require(any(format != torch.float32 for _, format in sizes), "the weights are in fp32")
        least = max(_LARGE_BYTES, max(size for size, _ in sizes) // 16)
        return any(size >= least and not isinstance(format, str) for size, format in sizes)

    def _lower_embedding(self) -> Matrix | None:
        embedding = self._whole.embedding
        if embedding.table_scale is None:
            return None
        (slot,) = embedding.program(embedding.module).slots
        weight = whole_weight(slot.table[slot.name])
        if weight is None or weight.layout.format.name not in ALL_GRIDS:
            return None
        if (table := matrix_of(slot, self._device)).data is None:
            return None
        if embedding.table_scale != 1:
            hidden = Span(Area.HIDDEN, 0, 1, slot.cols)
            self._add_row(RowCode.SCALE, hidden, hidden, scale=float(embedding.table_scale))
        return table

    def _lower(self, program: Program, layer: int, out: Area) -> None:
        self._weights = [matrix_of(slot, self._device) for slot in program.slots]
        for slot, matrix in zip(program.slots, self._weights, strict=True):
            self.matrices += [matrix] * slot.is_matrix
            self.plain += [slot.table[slot.name]] * (matrix.weight is None)
        areas = {NONE: NONE, Buffer.X: Area.HIDDEN, Buffer.OUT: out}
        areas |= {Buffer.ROW: Area.ROW, Buffer.WIDE: Area.WIDE}
        ops = [_with_areas(op, areas) for op in program.ops]
        for code, group in itertools.groupby(ops, lambda op: op.code):
            self._rounded, run = None, [*group]
            if code == Code.LOW_RANK:
                self._add_low_ranks(run)
                continue
            for op in run:
                self._lower_op(op, layer)

    def _lower_op(self, op: Op, layer: int) -> None:
        numbers = _numbers(op)
        if op.code == Code.PRODUCT:
            self._add_product(
                Product(self._weights[op.weight], self._values(op.second), op.x, op.out)
            )
        elif op.code == Code.ATTEND:
            self._add_attention(op, layer)
        elif op.code in (Code.ABSORB, Code.EXPAND):
            self._add_by_head(op)
        elif op.code == Code.CONVOLVE and op.form == Form.LINEAR:
            self._add_bare_convolution(op, layer)
        elif op.code == Code.CONVOLVE:
            self._convolution = op  # A delta net's rule follows it.
        elif op.code == Code.DELTA_RULE:
            self._add_recurrence(self._convolution, op, layer)
        elif op.code == Code.EXPERTS:
            self._add_experts(op)
        elif op.code == Code.ROTATE:
            offset = self._angle_col(layer, op.count)
            self._add_row(RowCode.ROTATE, op.out, ABSENT, number=op.count, offset=offset, **numbers)
        elif op.code == Code.PICK:
            scores, runs = Span(op.x.buffer, op.x.col, 1, op.other.cols), op.x.groups
            numbers |= {"number": op.out.cols // 2, "offset": runs, "kept": op.count}
            bias = self._values(op.weight)
            self._add_row(RowCode.PICK, op.out, scores, weight=bias, form=int(op.form), **numbers)
        elif op.code == Code.STORE:
            self._add_row(RowCode.STORE, ABSENT, op.x, op.other)
            self._paged_layer = layer
        elif op.code != Code.ROUND:  # A product rounds its input if it is packed.
            picks = op.out.cols // 2 * (op.code == Code.ROUTE)
            other = op.other._replace(stride=0) if op.code == Code.SCALE else op.other
            vectors = {"weight": self._values(op.weight), "second": self._values(op.second)}
            code = RowCode[Code(op.code).name]
            self._add_row(code, op.out, op.x, other, number=picks, **vectors, **numbers)

    def _values(self, number: int) -> Tensor | None:
        return None if number == NONE else self._weights[number].values

    def _angle_col(self, layer: int, count: int) -> int:
        rotaries = [each.rotary for each in self._whole.inputs]
        end = sum(2 * own for _, own in self.angle_cols.values())
        return self.angle_cols.setdefault(rotaries.index(rotaries[layer]), (end, count))[0]

    def _add_row(
        self, code: RowCode, out: Span, x: Span, other: Span = ABSENT, **fields: Any
    ) -> None:
        if len(self._vectors) + 2 > gpu_ops.MOST_VECTORS:
            self._end_row_ops()
        for name in "weight", "second":
            if (vector := fields.pop(name, None)) is not None:
                fields[name] = len(self._vectors)
                self._vectors.append(vector)
        require(Area.LOGITS not in (out.buffer, x.buffer, other.buffer), "the logits are changed")
        shape = x if out.buffer == NONE or code in (RowCode.ROUTE, RowCode.PICK) else out
        places = (int(n) for span in (out, x, other) for n in (span.buffer, span.col, span.stride))
        self._ops.append(RowOp(int(code), shape.groups, shape.cols, *places, **fields))

    def _end_row_ops(self) -> None:
        if self._ops:
            runs = launches_of(tuple(self._ops), max(self.cols[: Area.LOGITS]))
            self._stages += (RowOps(ops, self._vectors, self._paged_layer) for ops in runs)
        self._ops, self._vectors, self._paged_layer = [], [], None

    def _add_stage(self, stage: Stage) -> None:
        self._end_row_ops()
        self._stages.append(stage)

    def _take_stages(self) -> list[Stage]:
        self._end_row_ops()
        stages, self._stages = self._stages, []
        return stages

    def _add_rounding(self, x: Span, *, is_apart: bool = False) -> None:
        tiles = -(-x.cols // TILE)
        self.record_tiles = max(self.record_tiles, x.groups * tiles)
        self._add_row(RowCode.ROUND, ABSENT, x, kind=int(is_apart), number=tiles)

    def _add_product(self, product: Product) -> None:
        matrix = product.matrix
        if isinstance(matrix.format, str) and self._rounded != product.x:
            self._add_rounding(product.x)
            self._rounded = product.x
        for row, chunk in self._chunks_of(matrix):
            bias = None if product.bias is None else product.bias[row : row + chunk.rows]
            out = product.out.part(row, chunk.rows)
            self._join(product._replace(matrix=chunk, bias=bias, out=out))

    def _chunks_of(self, matrix: Matrix) -> Iterator[tuple[int, Matrix]]:
        """Each is on the GPU for the stages that are added before the next is asked for."""
        for row, chunk in self._streamed.chunks_of(matrix):
            if chunk.place is not None and chunk.place.start == 0:
                self._add_stage(TurnToLoad(chunk.place.load))
            yield row, chunk

    def _join(self, product: Product) -> None:
        last = self._stages[-1] if self._stages and not self._ops else None
        if isinstance(last, Products) and _can_join(last.members, product):
            last.members.append(product)
        else:
            self._add_stage(Products([product]))

    def _add_low_ranks(self, ops: list[Op]) -> None:
        for op in ops:
            self._add_product(Product(self._weights[op.weight], None, op.x, op.other))
        for op in ops:
            self._add_product(Product(self._weights[op.second], None, op.other, op.out, op.scale))

    def _add_attention(self, op: Op, layer: int) -> None:
        heads, block = op.x.groups, max(power_of_two(op.x.cols), TILE)
        numbers = self._whole.inputs[layer].window, float(op.scale), float(op.limit)
        if op.other.buffer == NONE:
            is_small = max(power_of_two(heads // op.count), 16) * block <= gpu_ops.MOST_QUERY_VALUES
            require(is_small and op.x.buffer == Area.ROW, "too many queries share a key head")
            queries = Queries(op.x.col, op.x.stride, heads, *numbers)
        else:
            queries = Queries(op.other.col, op.other.stride, heads, *numbers, op.x.col)
            is_usual = (op.x.buffer, op.x.stride, op.other.buffer) == (
                Area.WIDE,
                op.x.cols,
                Area.ROW,
            )
            require(is_usual and not queries.window, "the GPU has no kernel for this latent")
        self.partial_floats = max(self.partial_floats, heads * gpu_ops.SPLITS * (block + 2))
        self._add_stage(Attend(queries, layer))
        self._add_row(RowCode.JOIN, op.out, ABSENT, weight=self._values(op.weight))
        self._paged_layer = layer

    def _add_by_head(self, op: Op) -> None:
        """Only attention stands between the two, so a streamed matrix crosses once."""
        absorbs = op.code == Code.ABSORB
        own, latent = (op.x, op.out) if absorbs else (op.out, op.x)
        is_usual = (own.buffer, latent.buffer, latent.stride) == (Area.ROW, Area.WIDE, latent.cols)
        require(is_usual, "the GPU has no kernel for this latent")
        if absorbs:
            (_, self._by_head), *others = self._chunks_of(self._weights[op.weight])
            require(not others, "the matrix that expands a latent is streamed in several chunks")
        assert self._by_head is not None
        heads = Heads(own.groups, own.col, own.stride, own.cols, latent.col, latent.cols, op.count)
        self._add_stage(ByHead(self._by_head, heads, absorbs))

    def _add_bare_convolution(self, op: Op, layer: int) -> None:
        """Its results lie apart at first, since the next tokens' programs read its inputs."""
        results = Span(Area.ROW, self._first_spare_row_col, 1, op.x.cols)
        self.cols[Area.ROW] = max(self.cols[Area.ROW], results.col + results.cols)
        places = op.x.col, op.x.cols, results.col, op.count
        net = Recurrence(*places, 0, 0, 0, 0, 0.0, 0.0, self.cols[Area.ROW])
        is_usual = op.x.buffer == Area.ROW and self.net in (None, net)
        require(is_usual, "the GPU has no kernel for CONVOLVE with these sizes")
        self.net = net
        self._add_stage(Convolve([*map(self._values, (op.weight, op.second)), None, None], layer))
        self._add_row(RowCode.ACTIVATE, op.out, results, kind=int(Function.IDENTITY))

    def _add_recurrence(self, convolution: Op, rule: Op, layer: int) -> None:
        mixed, keys, values, gates = convolution.x, rule.x, rule.out, rule.third
        sizes = keys.groups // 2, values.groups, keys.cols, values.cols
        places = mixed.col, mixed.cols, gates.col, convolution.count
        net = Recurrence(*places, *sizes, rule.scale, rule.limit, self.cols[Area.ROW])
        key_cols = keys.groups * keys.cols
        is_usual = (
            (mixed.buffer, gates.buffer) == (Area.ROW, Area.ROW)
            and (convolution.out, keys) == (mixed, mixed.part(0, key_cols).split(keys.groups))
            and rule.other == values == mixed.part(key_cols, mixed.cols - key_cols).split(net.heads)
            and gates[2:] == (2, net.heads, net.heads)
            and self.net in (None, net)
        )
        require(is_usual, "the GPU has no kernel for DELTA_RULE with these sizes")
        self.net, numbers = net, (convolution.weight, convolution.second, rule.weight, rule.second)
        self._add_stage(Convolve([*map(self._values, numbers)], layer))
        self._add_stage(DeltaRule(layer))

    def _add_experts(self, op: Op) -> None:
        stacks, picks = self._weights[op.weight : op.weight + 2], op.other.cols // 2
        require(all(isinstance(each.format, str) for each in stacks), "the experts are not packed")
        biases = [self._values(NONE if op.second == NONE else op.second + i) for i in (0, 1)]
        width, inner, col = op.x.cols, stacks[1].cols, self._first_spare_col
        projected = Span(Area.WIDE, col, picks, inner, 2 * inner)
        hidden = Span(Area.WIDE, col + 2 * picks * inner, picks, inner, inner)
        results = Span(Area.WIDE, col + 3 * picks * inner, 1, width)
        self.cols[Area.WIDE] = max(self.cols[Area.WIDE], results.col + picks * width)
        is_whole = all(each.data is not None for each in stacks)
        misses = None if is_whole else Misses(op, stacks)
        exchanged = Span(Area.EXCHANGE, 0, 1, width)
        self.cols[Area.EXCHANGE] = max(self.cols[Area.EXCHANGE], width + 2 * picks)
        self.most_picks = max(self.most_picks, picks)
        self._add_rounding(op.x, is_apart=True)
        if misses is not None:
            self._add_row(RowCode.ACTIVATE, exchanged, op.x, kind=int(Function.IDENTITY))
            route = exchanged.part(width, 2 * picks)
            self._add_row(RowCode.ACTIVATE, route, op.other, kind=int(Function.IDENTITY))
            self._add_stage(FindExperts(misses))
        shared = op.count, picks, op.other.col
        self._add_stage(PickedExperts(stacks[0], biases[0], *shared, col, True, is_whole))
        if op.limit > 0:
            numbers = _numbers(op)
            self._add_row(RowCode.CLAMPED_GATE, hidden, projected, **numbers)
        else:
            ups = projected.part(inner, inner)
            self._add_row(RowCode.ACTIVATE, hidden, projected, ups, kind=int(op.kind))
        self._add_rounding(hidden, is_apart=True)
        self._add_stage(PickedExperts(stacks[1], biases[1], *shared, results.col, False, is_whole))
        if misses is not None:
            self._add_stage(ComputeMisses(misses))
        shares = op.other.part(picks, picks)
        self._add_row(RowCode.MIX, op.out, results, shares, number=picks, offset=width)
        if misses is not None:
            self._add_row(RowCode.ADD, op.out, op.out, exchanged)


def _numbers(op: Op) -> dict[str, Any]:
    return {"kind": int(op.kind), "scale": float(op.scale), "limit": float(op.limit)}


def _without_padding(program: Program) -> Program:
    """A recurrent block scales its input by the padding mask, and the engine pads nothing."""
    for index, op in enumerate(program.ops):
        if op.code == Code.SCALE and op.other.buffer == Buffer.EXTRA:
            program.ops[index] = dataclasses.replace(op, other=ABSENT)
    return program


def _with_areas(op: Op, areas: dict[int, int]) -> Op:
    spans = {name: each for name, each in vars(op).items() if isinstance(each, Span)}
    moved: dict[str, Any] = {k: v._replace(buffer=areas[v.buffer]) for k, v in spans.items()}
    return dataclasses.replace(op, **moved)


def _can_join(members: list[Product], new: Product) -> bool:
    def kind(each: Product) -> tuple[object, ...]:
        matrix, bias = each.matrix, None if each.bias is None else each.bias.dtype
        return matrix.format, matrix.cols, bias, each.x.buffer, each.out.buffer, each.scale

    pairs = ((new.out, old.out) for old in members)
    crossed = (pair for old in members for pair in ((new.x, old.out), (new.out, old.x)))
    return (
        len(members) < gpu_ops.MOST_MATRICES
        and kind(members[0]) == kind(new)
        and not any(itertools.starmap(_overlap, itertools.chain(pairs, crossed)))
    )


def _overlap(a: Span, b: Span) -> bool:
    return a.buffer == b.buffer and a.col < b.col + b.cols and b.col < a.col + a.cols
