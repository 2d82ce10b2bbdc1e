"""Logits that are computed only if something other than a cross entropy asks for them.

Scaling, capping, casting, reshaping and shifting are written down, and applied to each chunk when
the loss is taken. Any other use computes the logits whole, once, and goes on as with a tensor.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F

from torch_tiers._base.torch_private import (
    without_modes,
    without_subclass_functions,
    wrapper_tensor,
    write_count,
)
from torch_tiers.errors import TiersError
from torch_tiers.training.loss.cross_entropy import Head, summed_cross_entropy
from torch_tiers.training.recompute.call_state import Modes
from torch_tiers.training.recompute.saved_tensors import saved_apart

_Op = Callable[[torch.Tensor], torch.Tensor]


def _functions(names: str) -> frozenset[Any]:
    owners = (torch, torch.Tensor, F)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return frozenset(each for each in found if callable(each))


_ELEMENTWISE = _functions(
    "mul div true_divide add sub neg tanh sigmoid clamp float double half bfloat16 to "
    "__mul__ __rmul__ __truediv__ __add__ __radd__ __sub__ __rsub__ __neg__"
)
_ADDITIONS = _functions("add __add__")
_IN_PLACE = _functions("mul_ div_ add_ sub_ __imul__ __itruediv__ __idiv__ __iadd__ __isub__")
_RESHAPES = _functions("view reshape flatten __getitem__")
_METADATA = _functions(
    "size dim numel stride is_contiguous is_floating_point is_complex element_size get_device "
    "is_inference register_hook __len__ __hash__"
)
_ATTRIBUTES = (
    "shape dtype device ndim layout requires_grad grad_fn output_nr itemsize nbytes "
    "is_leaf is_cpu is_cuda is_meta is_sparse is_nested is_quantized"
)
_GETTERS = tuple(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split())
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class _Source:
    """A call of the head that has been put off, shared by all the logits that come of it."""

    def __init__(
        self,
        project: _Op,
        weights: Sequence[torch.Tensor],
        hidden: torch.Tensor,
        chunk_bytes: int,
        note: dict[str, Any],
    ) -> None:
        self.project, self.hidden, self.chunk_bytes, self.note = project, hidden, chunk_bytes, note
        self.modes, self.has_graph = Modes([hidden.device]), torch.is_grad_enabled()
        probe = self._one_token()
        self.probe = probe.detach()
        # A head may also read a weight that another module holds, such as the embedding's.
        used = {id(weight): weight for weight in (*weights, *_leaves(probe))}.values()
        self.trainable = [weight for weight in used if weight.requires_grad and self.has_graph]
        self.recipes: list[weakref.ref[_LogitsPlan]] = []
        self._writes = [(tensor, write_count(tensor)) for tensor in (hidden, *used)]

    def check_unchanged(self, *, by_value: bool) -> None:
        same = all(write_count(tensor) == writes for tensor, writes in self._writes)
        # Fused optimizers and assignments to `.data` count no write.
        if not same or (by_value and not self._one_token().allclose(self.probe, 0, 0, True)):
            raise TiersError(
                "These logits were left uncomputed to save memory, and the output head has changed "
                "since. Read outputs.logits before the optimizer steps."
            )

    def whole(self) -> torch.Tensor:
        self.check_unchanged(by_value=self.has_graph)
        with self.modes.restored():
            return self.project(self.hidden)

    def _one_token(self) -> torch.Tensor:
        first = (slice(0, 1),) * (self.hidden.dim() - 1)
        with torch.set_grad_enabled(self.has_graph), self.modes.restored(), saved_apart():
            return self.project(self.hidden.detach()[first])


def _leaves(output: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a backward pass from `output` would give a gradient."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    for node in nodes:
        nodes += dict.fromkeys(n for n, _ in node.next_functions if n and n not in nodes)
    return [node.variable for node in nodes if hasattr(node, "variable")]


class _LogitsPlan:
    """The logits of the tokens numbered in `rows`, after `ops`. `make` computes them whole."""

    def __init__(
        self,
        source: _Source,
        rows: torch.Tensor,
        ops: tuple[_Op, ...],
        like: torch.Tensor,
        make: Callable[[], torch.Tensor],
    ) -> None:
        self.source, self.rows, self.ops, self.like = source, rows, ops, like
        self.make: Callable[[], torch.Tensor] | None = make
        self.value: torch.Tensor | None = None
        self.is_view = False
        source.recipes.append(weakref.ref(self))

    def whole(self) -> torch.Tensor:
        # All relatives at once and in order, so views alias and a later write reaches no copy.
        with torch.inference_mode(False), torch.set_grad_enabled(self.source.has_graph):
            for ref in self.source.recipes if self.value is None else ():
                if (recipe := ref()) is not None and recipe.make is not None:
                    recipe.value, recipe.make = recipe.make(), None
        assert self.value is not None
        return self.value

    def derived(self, op: _Op, like: torch.Tensor, rows: torch.Tensor | None = None) -> Any:
        """Lazy logits for `op` of these: an elementwise one, or one that picks `rows`."""
        ops, picked = ((*self.ops, op), self.rows) if rows is None else (self.ops, rows)
        recipe = _LogitsPlan(self.source, picked, ops, like, lambda: op(self.whole()))
        recipe.is_view = rows is not None
        return _lazy(recipe)

    def head(self) -> Head:
        source, ops = self.source, self.ops
        # The loss's graph keeps `project`, which must not keep the source's hidden states.
        run, lead = source.project, (1,) * (source.hidden.dim() - 2)

        def project(chunk: torch.Tensor) -> torch.Tensor:
            logits = run(chunk.view(*lead, *chunk.shape)).flatten(0, -2)
            for op in ops:
                logits = op(logits)
            return logits

        # The logits, their softmax, and for each op an output that it may save.
        sample, dtypes = source.probe, [source.probe.dtype]
        for op in ops:
            sample, before = op(sample.clone()), sample.dtype
            dtypes += [sample.dtype] if sample.dtype is before else []
        wide_bytes = max(sample.element_size(), 4)
        token_bytes = sample.numel() * (2 * wide_bytes + sum(d.itemsize for d in dtypes[1:]))
        narrowest = min(*dtypes, sample.dtype, key=lambda dtype: dtype.itemsize)
        return Head(project, source.trainable, max(source.chunk_bytes // token_bytes, 1), narrowest)


class LazyLogits(torch.Tensor):
    """Has the shape, dtype and place in the graph of the logits, and their values when used."""

    _recipe: _LogitsPlan

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA or func in _GETTERS:
            with without_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0]._recipe.value is None:
            take = _cross_entropy if func is F.cross_entropy else _postpone
            if func is torch.Tensor.to and kwargs.get("copy"):
                take = _copy_of_rows
            if (result := take(func, args, kwargs)) is not None:
                return result
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise TiersError(
            f"{func} was given uncomputed logits from outside of Python. Pass it logits.clone()."
        )


def lazy_logits(
    project: _Op,
    weights: Sequence[torch.Tensor],
    hidden: torch.Tensor,
    chunk_bytes: int,
    note: dict[str, Any],
) -> torch.Tensor:
    """Stands for `project(hidden)`, which treats each token by itself and uses `weights`.

    A loss that is taken in chunks says so in `note`.
    """
    source = _Source(project, weights, hidden, chunk_bytes, note)
    lead, probe = hidden.shape[:-1], source.probe
    rows = torch.arange(lead.numel(), device=hidden.device).view(lead)
    like = _shape_only(torch.empty, (*lead, probe.shape[-1]), dtype=probe.dtype, device="meta")
    return _lazy(_LogitsPlan(source, rows, (), like, source.whole))


def _shape_only(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """A tensor on `meta` that never gets memory, so a dry run must not count it."""
    with without_modes():
        return op(*args, **kwargs)


def _lazy(recipe: _LogitsPlan) -> torch.Tensor:
    return _Linked.apply(recipe, recipe.source.hidden, *recipe.source.trainable)


class _Linked(torch.autograd.Function):
    """Carries a gradient that reaches the lazy tensor itself, as a custom Function's does."""

    @staticmethod
    def forward(ctx: Any, recipe: _LogitsPlan, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        like, device = recipe.like, recipe.source.probe.device
        logits: Any = wrapper_tensor(LazyLogits, like.shape, like.stride(), 0, like.dtype, device)
        logits._recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        inputs = (ctx.recipe.source.hidden, *ctx.recipe.source.trainable)
        if gradient is None:
            return (None,) * (1 + len(inputs))
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        whole = ctx.recipe.whole()
        with _ending_at(inputs[0]):
            found = iter(torch.autograd.grad(whole, wanted, gradient, True, allow_unused=True))
        return None, *(next(found) if tensor.requires_grad else None for tensor in inputs)


def _ending_at(hidden: torch.Tensor) -> AbstractContextManager[Any]:
    """Lets no gradient pass `hidden`. A tied weight gets that share in the outer backward pass."""
    if hidden.grad_fn is None:
        return nullcontext()
    return hidden.grad_fn.register_hook(lambda gradients, _: (None,) * len(gradients))


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def value(each: Any) -> Any:
        if not isinstance(each, LazyLogits):
            return each
        if each._recipe.value is None:
            name = getattr(func, "__name__", func)
            each._recipe.source.note.setdefault("reason", f"{name} needs the logits whole")
        return each._recipe.whole()

    def values(each: Any) -> Any:
        return type(each)(map(values, each)) if type(each) in (list, tuple) else value(each)

    return func(*values(args), **{key: values(each) for key, each in kwargs.items()})


def _copy_of_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """A copy shares nothing with the other logits, so those of other tokens stay uncomputed."""
    recipe: _LogitsPlan = args[0]._recipe
    source = recipe.source
    if source.has_graph or recipe.rows.numel() == source.hidden.shape[:-1].numel():
        return None
    source.check_unchanged(by_value=False)
    with torch.no_grad(), source.modes.restored(generators=False):
        logits = recipe.head().project(source.hidden.flatten(0, -2)[recipe.rows.flatten()])
    return func(logits.view(recipe.like.shape), *args[1:], **kwargs)


def _postpone(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Lazy logits for `func(*args)`, or None if it cannot be done a token at a time."""
    logits, *rest = args
    recipe: _LogitsPlan = logits._recipe
    operands = (*rest, *(each for key, each in kwargs.items() if key != "non_blocking"))
    is_alike = torch.is_grad_enabled() == recipe.source.has_graph
    is_biased = func in _ADDITIONS and len(rest) == len(operands) == 1
    is_biased = is_biased and _is_bias(rest[0], logits)
    if not is_alike or not (is_biased or _is_constant(operands, logits.device)):
        return None
    if is_biased:
        rest = [each.clone() for each in rest]  # A later write to it must not count.

    def op(tensor: torch.Tensor) -> torch.Tensor:
        return func(tensor, *rest, **kwargs)

    if func in _ELEMENTWISE:
        sample = torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)
        if (result := op(sample)) is sample:
            return logits
        if not result.is_floating_point() or result.device != sample.device:
            return None
        return recipe.derived(op, _shape_only(torch.empty_like, recipe.like, dtype=result.dtype))
    if func is torch.Tensor.contiguous:
        like = _shape_only(op, recipe.like)
        return logits if like is recipe.like else recipe.derived(op, like, recipe.rows)
    if func in _IN_PLACE and [ref for ref in recipe.source.recipes if ref()][-1]() is recipe:
        return _postpone_in_place(logits, op)
    if func in _RESHAPES:
        return _postpone_reshape(recipe, op, func is torch.Tensor.__getitem__)
    return None


def _postpone_in_place(logits: Any, op: _Op) -> torch.Tensor | None:
    """For logits from which none have been derived yet."""
    recipe: _LogitsPlan = logits._recipe
    if recipe.is_view or (make := recipe.make) is None:
        return None
    recipe.make = lambda: op(make())
    recipe.ops = (*recipe.ops, lambda tensor: op(tensor.clone()))
    return logits


def _postpone_reshape(recipe: _LogitsPlan, op: _Op, is_index: bool) -> torch.Tensor | None:
    like, width = _shape_only(op, recipe.like), recipe.like.shape[-1]
    if like.dim() < 2 or like.shape[-1] != width or like.dtype is not recipe.like.dtype:
        return None
    if not is_index:
        return recipe.derived(op, like, recipe.rows.reshape(like.shape[:-1]))
    # Each token's number, repeated along the vocabulary without taking memory.
    picked = op(recipe.rows.unsqueeze(-1).expand(recipe.like.shape))
    return recipe.derived(op, like, picked[..., 0]) if picked.stride(-1) == 0 else None


def _is_bias(value: Any, logits: torch.Tensor) -> bool:
    """Whether it is one frozen row for all tokens, as BART and Marian add."""
    if type(value) is not torch.Tensor or value.requires_grad or value.device != logits.device:
        return False
    return value.shape in (logits.shape[-1:], (1, logits.shape[-1]))


def _is_constant(value: Any, device: torch.device) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(each, device) for each in value)
    if isinstance(value, torch.device):
        return value == device
    simple = (int, float, slice, torch.dtype, type(None), type(...))
    return isinstance(value, simple) and not isinstance(value, bool)


def _cross_entropy(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    call = _CROSS_ENTROPY.bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    logits, targets, recipe = given["input"], given["target"], given["input"]._recipe
    if (
        any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        or given["label_smoothing"]
        or given["reduction"] not in ("mean", "sum")
        or (targets.dtype, targets.shape) != (torch.int64, logits.shape[:1])
        or logits.dim() != 2
    ):
        return None
    source, counted = recipe.source, targets != given["ignore_index"]
    source.check_unchanged(by_value=False)
    targets = targets[counted]
    if len(targets) and not 0 <= int(targets.min()) <= int(targets.max()) < logits.shape[1]:
        return None  # For torch's own error.
    head, hidden = recipe.head(), source.hidden.flatten(0, -2)[recipe.rows[counted]]
    with source.modes.restored(generators=False):
        loss = summed_cross_entropy(head, hidden, targets)
    source.note.update(chunked=True, chunk_tokens=head.chunk_tokens)
    if given["reduction"] == "mean":
        # As in torch, the mean of no tokens is NaN and its gradients are zero.
        loss = loss / len(targets) if len(targets) else loss + torch.nan
    is_autocast = not loss.is_meta and torch.is_autocast_enabled(loss.device.type)
    return loss if is_autocast else loss.to(logits.dtype)
