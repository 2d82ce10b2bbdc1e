"""Runs a module on examples, and records what goes into its matrices and how much it matters.

Products are recognised by their weight, not by their module, so any structure will do: a layer
that is used twice, a weight that its parent reads, or one expert of a stack.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_tiers._base.torch_private import in_backward, view_base, without_override, write_count
from torch_tiers.errors import TiersError
from torch_tiers.quality import hessian
from torch_tiers.quality.random_gradient import probes
from torch_tiers.quality.spool import Kept, Spool
from torch_tiers.quant.geometry import Geometry, as_run
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.tensor import weight_of
from torch_tiers.tiers.module.needs import call_with

# Its rounding is far below a Hessian's damping, and it has fp32's range.
_RECORDED = torch.bfloat16
_CHUNK_ELEMENTS = 1 << 19
_PRODUCTS = (torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)
_FIRST_LAYERS = (F.embedding, F.conv1d, F.conv2d, F.conv3d)


@dataclass
class Call:
    """One product's input rows, and the squared gradient that each of them came to have."""

    inputs: Kept
    effects: Tensor | None = None


@dataclass
class Trace:
    """All products with some rows of a weight. `effects` sums the squared gradient of each row."""

    calls: list[Call] = field(default_factory=list)
    effects: Tensor | None = None
    lookups: Tensor | None = None
    """For a table: the squared gradient of each row, summed over its columns and its lookups."""

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        """How much each input row counts. The root keeps a few tokens from deciding everything."""
        if not self.is_measured:
            return [torch.ones(call.inputs.rows, device="cpu") for call in self.calls]
        zeros = functools.partial(torch.zeros, device="cpu")
        roots = [(zeros(c.inputs.rows) if c.effects is None else c.effects) for c in self.calls]
        largest = max(float(squares.max()) for squares in roots)
        return [(squares / largest).sqrt_() for squares in roots]

    @property
    def is_measured(self) -> bool:
        return self.effects is not None and 0 < float(self.effects.sum()) < torch.inf

    @property
    def total_weight(self) -> float:
        return float(torch.cat(self.weights).sum())

    def factor(self) -> hessian.Factor | None:
        """None if no usable input has reached these rows."""
        if not self.calls:
            return None
        weights, cols, ridge = torch.cat(self.weights), self.calls[0].inputs.cols, 0.0
        if self.lookups is not None and self.effects is not None and self.is_measured:
            # A head that is also the table of embeddings pays for each error in its own right.
            ridge = float(self.lookups.sum() / self.effects.sum()) * self.total_weight / cols
        # How many rows of equal weight the inputs are worth.
        samples = float(weights.sum().square() / weights.square().sum())
        return hessian.factor(self.inputs, cols, samples, ridge)

    def inputs(self) -> Iterator[Tensor]:
        """The weighted rows in chunks of one size, however they were split among calls."""
        cols = self.calls[0].inputs.cols
        rows = min(max(_CHUNK_ELEMENTS // cols, 128), sum(map(len, self.weights)))
        chunk, filled = torch.empty(rows, cols, dtype=torch.float32, device="cpu"), 0
        for call, weights in zip(self.calls, self.weights, strict=True):
            start = 0
            while count := min(rows - filled, len(weights) - start):
                part, roots = chunk[filled : filled + count], weights[start : start + count].sqrt()
                part.copy_(call.inputs.read(start, start + count)).mul_(roots[:, None])
                # Padding has no weight, and may hold anything.
                part[roots == 0] = 0
                start, filled = start + count, filled + count
                if filled == rows:
                    yield chunk
                    filled = 0
        if filled:
            yield chunk[:filled]


class Recording(TorchFunctionMode):
    """The traces of the weights in `layouts`, each by its rows.

    When the spool is full, the last weights are put off until another recording.
    """

    def __init__(self, slots: list[Slot], layouts: Mapping[str, Layout], spool: Spool) -> None:
        super().__init__()
        self.traces: dict[str, dict[tuple[int, int], Trace]] = {name: {} for name in layouts}
        self._layouts, self._spool = layouts, spool
        self._tensors = {_identity(s.tensor): s for s in slots if s.name in layouts}
        self._latest: tuple[weakref.ref[Tensor], int, Kept] | None = None
        self._sizes = dict.fromkeys(layouts, 0)
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._runs = 0
        self._share_bytes = spool.capacity

    def run(self, module: nn.Module, example: Any, share: float) -> None:
        """`share` is the part of all the examples that will have been seen after this one."""
        self._share_bytes = int(self._spool.capacity * share)
        generator = torch.Generator("cpu").manual_seed(self._runs)
        self._runs += 1
        example = self._copy(example, [torch.is_grad_enabled()])
        try:
            with self:
                output = call_with(module, example)
        except (TiersError, Warning):
            raise
        except Exception as error:
            raise TiersError(
                f"{type(module).__name__} does not run on the calibration data "
                f"({type(error).__name__}: {error}). An example is a tensor, a tuple of arguments "
                "or a dict of keyword arguments, and a list holds several."
            ) from error
        finally:
            self._latest = None
        if pairs := probes(example, output, generator):
            del output
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.grad(outputs, [self._anchor], gradients, allow_unused=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return without_override(func)(*args, **kwargs)
        result = func(*args, **kwargs)
        product = _operands(func, args, kwargs)
        if in_backward() or (product is None and func not in _FIRST_LAYERS):
            return result
        noted = None if product is None else self._note(*product)
        table = self._table(args[1]) if func is F.embedding else None
        if torch.is_grad_enabled() and (noted or table or not result.requires_grad):
            # Every weight is frozen, so this starts the graph. It also gives a tensor that is no
            # view, whose hook survives an activation that works in place.
            result = result + self._anchor if result.is_floating_point() else result
            if noted:
                trace, call = weakref.ref(noted[0]), weakref.ref(noted[1])
                result.register_hook(functools.partial(_note_gradient, trace, call))
            if table:
                result.register_hook(functools.partial(_note_lookups, weakref.ref(table), args[0]))
        return result

    def _copy(self, value: Any, is_first: list[bool]) -> Any:
        """The module may write to its input. A first tensor that is float starts the graph."""
        if isinstance(value, Tensor):
            starts, is_first[0] = is_first[0] and value.is_floating_point(), False
            copy = value.detach().clone()
            return copy + self._anchor if starts and not copy.is_sparse else copy
        if isinstance(value, Mapping):
            return {key: self._copy(item, is_first) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._copy(item, is_first) for item in value)
        return value

    def _note(self, x: Tensor, matrix: Tensor, flipped: bool) -> tuple[Trace, Call] | None:
        slot = self._tensors.get(_identity(matrix))
        if slot is None or slot.name not in self.traces or not slot.tensor.is_contiguous():
            return None
        if x.is_nested or x.is_sparse or not x.numel():
            return None
        layout, (size, stride, offset) = self._layouts[slot.name], Geometry.of(matrix)
        run = as_run(Geometry(size, stride, offset - int(slot.tensor.storage_offset())), layout)
        if run is None or run.flipped != flipped or layout.whole_panels(*run[:2]) != run[:2]:
            return None
        if (kept := self._keep(slot.name, x)) is None:
            return None
        trace = self.traces[slot.name].setdefault(run[:2], Trace())
        trace.calls.append(call := Call(kept))
        return trace, call

    def _table(self, weight: Tensor) -> Trace | None:
        slot = self._tensors.get(_identity(weight))
        if slot is None or slot.name not in self.traces or not torch.is_grad_enabled():
            return None
        layout = self._layouts[slot.name]
        if Geometry.of(weight) != Geometry.of(slot.tensor) or layout.transposed:
            return None
        trace = self.traces[slot.name].setdefault((0, layout.rows), Trace())
        if trace.lookups is None:
            trace.lookups = torch.zeros(layout.rows, dtype=torch.float32, device="cpu")
        return trace

    def _keep(self, name: str, x: Tensor) -> Kept | None:
        """Matrices that follow one another often read the same input, which is kept once."""
        if self._latest and self._latest[0]() is x and self._latest[1] == write_count(x):
            return self._latest[2]
        rows = x.detach().reshape(-1, x.shape[-1])
        self._sizes[name] += Spool.size(len(rows), x.shape[-1], _RECORDED)
        while len(self.traces) > 1 and sum(self._sizes.values()) > self._share_bytes:
            del self._sizes[self.traces.popitem()[0]]
        if name not in self.traces:
            return None
        self._latest = weakref.ref(x), write_count(x), self._spool.keep(rows, _RECORDED)
        return self._latest[2]


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """For a while the module is in eval mode and wants no gradients, though autograd is on."""
    modes = [(part, part.training) for part in module.modules()]
    trainable = [tensor for tensor in module.parameters() if tensor.requires_grad]
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module.eval()
            for tensor in trainable:
                tensor.requires_grad_(False)
            yield
    finally:
        for tensor in trainable:
            tensor.requires_grad_(True)
        for part, training in modes:
            part.training = training


def _identity(tensor: Tensor) -> int:
    """The same for a parameter and its views."""
    return id(weight_of(tensor) or view_base(tensor))


def _operands(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, bool] | None:
    """A product's input and matrix, and whether the matrix has a column for each output."""
    if func is F.linear:
        named = dict(zip(("input", "weight"), args, strict=False), **kwargs)
        return named["input"], named["weight"], False
    if func in (torch.addmm, Tensor.addmm) and len(args) == 3:
        return args[1], args[2], True
    return (args[0], args[1], True) if func in _PRODUCTS and len(args) == 2 else None


def _note_lookups(of_trace: weakref.ref[Trace], indices: Tensor, grad: Tensor) -> None:
    trace = of_trace()
    if trace is not None and trace.lookups is not None and grad is not None:
        squares = grad.float().square().sum(-1).flatten().cpu()
        trace.lookups.index_add_(0, indices.flatten().cpu(), squares)


def _note_gradient(of_trace: weakref.ref[Trace], of_call: weakref.ref[Call], grad: Tensor) -> None:
    trace, call = of_trace(), of_call()
    if trace is None or call is None or grad is None:
        return
    flat = grad.reshape(call.inputs.rows, -1)
    by_input, by_row = [], 0.0 if trace.effects is None else trace.effects
    for rows in flat.split(max(_CHUNK_ELEMENTS // flat.shape[1], 1)):
        squares = rows.float().square()
        by_input.append(squares.sum(1).cpu())
        by_row = by_row + squares.sum(0).cpu()
    assert isinstance(by_row, Tensor)
    call.effects, trace.effects = torch.cat(by_input), by_row
