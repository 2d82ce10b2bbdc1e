"""Runs norms, feed-forward parts and adapted layers on a piece of the sequence at a time.

Such a call saves only its input. Backward runs each piece again, so all that the module computes on
the way exists for one piece at a time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torch_tiers._base.mixins import add_mixin, has_mixin, mixins_of, original_class
from torch_tiers._base.torch_private import is_transformed, tensor_tables
from torch_tiers.errors import TiersError
from torch_tiers.training.gradient_sums import zero_gradient
from torch_tiers.training.pieces.token_wise import NotTokenWise, Trace, prove_token_wise, trace
from torch_tiers.training.recompute.blocks import find_blocks, has_forward
from torch_tiers.training.recompute.call_state import Modes, ModuleState
from torch_tiers.training.recompute.saved_tensors import saved_apart

LEAST_PIECE_TOKENS = 512
"""A streamed weight is read again for each piece, and so many tokens hide the read."""
# With this many, a feed-forward part takes about as much memory as its input and output do.
_MOST_PIECES = 16
_KEY = "_tiers_pieces"


class _Thread(threading.local):
    is_in_piece = False


_thread = _Thread()


def is_long(tokens: int) -> bool:
    """Whether a call with so many tokens is cut."""
    return tokens >= 2 * LEAST_PIECE_TOKENS


def may_cut() -> bool:
    """Whether this is an eager call that will have a backward, and is not of a piece already."""
    is_eager = not torch.compiler.is_compiling() and not is_transformed()
    return is_eager and torch.is_grad_enabled() and not _thread.is_in_piece


def cut_parts(stack: nn.Module, note: dict[str, str]) -> None:
    """Has each part of `stack` that takes one tensor try pieces, from now on, if a call is long.

    `note` will tell, by the name of its class, that a part was cut or why it was not.
    """
    blocks = {block.module for block in find_blocks(stack)}
    for part in stack.modules():
        if has_mixin(part, _InPieces) or not _is_candidate(part):
            continue
        if blocks.isdisjoint(part.modules()):
            vars(part)[_KEY] = note
            add_mixin(part, _InPieces)


def _is_candidate(part: nn.Module) -> bool:
    """A layer of torch's own is one op, which saves no more than its input."""
    cls = original_class(part)
    is_one_op = cls.__module__.startswith("torch.") and not (mixins_of(part) or [*part.children()])
    return has_forward(part) and not is_one_op and _takes_one(cls) and bool([*part.parameters()])


@functools.cache
def _takes_one(cls: Any) -> bool:
    parameters = inspect.signature(cls.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return len(named) == 2


class _InPieces(nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run, note = super().forward, vars(self).get(_KEY)
        if note is None or kwargs or len(args) != 1 or not may_cut() or not _has_long_rows(args[0]):
            return run(*args, **kwargs)
        name = type(self).__name__
        try:
            call = _Call(self, run, args[0])
        except NotTokenWise as refusal:
            note[name] = f"whole, since {refusal}"
        else:
            note.setdefault(name, "cut")
            return call.forward(args[0])
        return run(*args)


def _has_long_rows(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested
    is_rows = is_plain and x.ndim > 1 and x.is_floating_point() and x.is_contiguous()
    return is_rows and is_long(x.shape[:-1].numel())


class _Call:
    """One call of a module, with all that it takes to repeat it. It keeps no activation."""

    def __init__(self, module: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self._module, self._run = module, run
        self._modes, self._state = Modes([x.device]), ModuleState([module])
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        with self._modes.restored(), _in_piece():
            self.trace: Trace = prove_token_wise(module, run, _as_rows(x))

    def forward(self, x: Tensor) -> Tensor:
        # The input is saved first, so the replay of a block that ends here need not run the pieces.
        result = _Recomputed.apply(self, x, *self.weights)
        # Autocast would keep casts of the weights that were made without gradients.
        with torch.no_grad(), self._modes.restored(generators=False), _in_piece():
            for rows, target in zip(_pieces(x.detach()), _pieces(result.detach()), strict=True):
                target.copy_(self._run(rows))
        return result

    def backward(self, x: Tensor, gradient: Tensor, is_for_x: bool) -> list[Tensor | None]:
        """The gradients of `x` and of the weights."""
        x_gradient = torch.zeros_like(x) if is_for_x else None
        targets = _pieces(x if x_gradient is None else x_gradient)
        sums: list[Tensor | None] = [None] * len(self.weights)
        pieces = zip(_pieces(x.detach()), _pieces(gradient.contiguous()), targets, strict=True)
        with self._state.restored(), _in_piece():
            self._check_unchanged(x)
            with self._modes.restored(), _aliased(self._module, self.weights) as own:
                for rows, seed, target in pieces:
                    for_rows, *for_weights = self._gradients(rows, is_for_x, own, seed)
                    if for_rows is not None:
                        target.copy_(for_rows)
                    self._add(sums, for_weights)
        pairs = zip(sums, self.weights, strict=True)
        return [x_gradient, *(None if s is None else s.to(w.dtype) for s, w in pairs)]

    def _gradients(
        self, rows: Tensor, is_for_rows: bool, weights: Sequence[Tensor], seed: Tensor
    ) -> list[Tensor | None]:
        rows = rows.detach().requires_grad_(is_for_rows)
        with torch.enable_grad(), saved_apart():
            result = self._run(rows)
        if not result.requires_grad:
            return [None] * (1 + len(weights))
        wanted = [*[rows] * is_for_rows, *weights]
        with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            found = torch.autograd.grad(result, wanted, seed, allow_unused=True)
        return [*[None] * (not is_for_rows), *found]

    def _add(self, sums: list[Tensor | None], terms: list[Tensor | None]) -> None:
        """Uses up `terms`, which are as large as the weights."""
        for index, total in enumerate(sums):
            if (term := terms[index]) is not None:
                total = zero_gradient(self.weights[index]) if total is None else total
                sums[index] = total.add_(term)
            terms[index] = None

    def _check_unchanged(self, x: Tensor) -> None:
        with self._modes.restored(), contextlib.suppress(NotTokenWise):
            now = trace(self._module, self._run, _as_rows(x)[..., :2, :])
            if now == self.trace and self._state.is_restorable():
                return
        raise TiersError(
            f"A {type(self._module).__name__} that ran in pieces did not repeat its forward pass "
            "in backward. Between the two, leave its attributes and adapters as they are."
        )


class _Recomputed(torch.autograd.Function):
    """Gives the call's result its place in the graph. The caller fills it."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, *weights)  # The weights, so that a change to one is noticed.
        return x.new_empty((*x.shape[:-1], call.trace.width), dtype=call.trace.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *_ = ctx.saved_tensors
        return None, *ctx.call.backward(x, gradient, ctx.needs_input_grad[1])


def _as_rows(x: Tensor) -> Tensor:
    """All samples as one, with as many dimensions as before."""
    return x.view(*[1] * (x.ndim - 2), -1, x.shape[-1])


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    rows = _as_rows(x)
    return rows.tensor_split(min(rows.shape[-2] // LEAST_PIECE_TOKENS, _MOST_PIECES), dim=-2)


@contextlib.contextmanager
def _in_piece() -> Iterator[None]:
    before, _thread.is_in_piece = _thread.is_in_piece, True
    try:
        yield
    finally:
        _thread.is_in_piece = before


@contextlib.contextmanager
def _aliased(module: nn.Module, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Has the module compute with aliases of `weights`, whose own hooks are to see only the sum."""
    aliases = {id(weight): weight.detach().requires_grad_() for weight in weights}
    tables = (tensor_tables(part)[0] for part in module.modules())
    places = [(t, key, value) for t in tables for key, value in t.items() if id(value) in aliases]
    try:
        for table, key, value in places:
            table[key] = aliases[id(value)]
        yield list(aliases.values())
    finally:
        for table, key, value in places:
            table[key] = value
