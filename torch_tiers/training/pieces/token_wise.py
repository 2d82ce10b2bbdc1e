"""Proves that a module treats each token by itself, from the functions that it calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_tiers._base.code_origin import library_file
from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import has_hooks, tensors_in, view_base, write_count
from torch_tiers.training.recompute.blocks import has_forward


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# All are without the underscores that mark an operator, or a function that works in place.
_ELEMENTWISE = _names(
    "add radd iadd sub rsub isub mul rmul imul div rdiv truediv rtruediv itruediv neg pow square "
    "sqrt rsqrt exp erf abs clamp clip tanh sigmoid relu leaky_relu gelu silu mish softplus "
    "dropout to type_as float double half bfloat16 contiguous clone detach"
)
_METADATA = _names("get size dim numel is_floating_point is_contiguous")
_RESHAPES = _names("view reshape")
_ALONG_A_DIMENSION = {"mean": 1, "sum": 1, "var": 1, "chunk": 2, "split": 2, "cat": 1}
"""By name, the position of the argument `dim`."""
_RANDOM = "rand", "dropout", "bernoulli", "normal", "uniform", "multinomial"
_ASSIGNMENTS = _names("iadd isub imul itruediv setitem set")


class NotTokenWise(Exception):
    """Says what keeps a module from being cut along the sequence."""


@dataclass(frozen=True)
class Trace:
    """What a module does to any token: each function with its constants, and the result's kind."""

    calls: list[tuple[Any, ...]]
    width: int
    dtype: torch.dtype


def prove_token_wise(module: nn.Module, run: Callable[[Tensor], Any], rows: Tensor) -> Trace:
    """Raises `NotTokenWise` unless `run`, the module's forward, may be given `rows` in pieces."""
    for part in module.modules():
        name, code = type(part).__name__, getattr(original_class(part), "forward").__code__  # noqa: B009
        # Such code may keep what it sees, which would then be a piece.
        if "forward" in vars(part) or (has_forward(part) and library_file(code) is None):
            raise NotTokenWise(f"the code of {name} is no library's")
        if part is not module and has_hooks(part):
            raise NotTokenWise(f"{name} has a hook")
    first, second = (trace(module, run, rows[..., :count, :]) for count in (2, 3))
    if first != second:
        raise NotTokenWise("what it does depends on the number of tokens")
    return first


def trace(module: nn.Module, run: Callable[[Tensor], Any], rows: Tensor) -> Trace:
    """Runs a copy of `rows` through the module, and stops it at a function that may mix them."""
    with torch.no_grad():
        rows = rows.detach().clone()
        writes, tracer = write_count(rows), _Tracer(module, rows)
        with tracer:
            result = run(rows)
    if write_count(rows) != writes:
        raise NotTokenWise("it overwrites its input")
    if not tracer.has_tokens(result) or result.shape[:-1] != rows.shape[:-1]:
        raise NotTokenWise("it returns more than a row for each token")
    return Trace(tracer.calls, result.shape[-1], result.dtype)


class _Tracer(TorchFunctionMode):
    """Follows the tensors that come of the input. Each must have a row for each token, in order."""

    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self._count, self._with_tokens = rows.shape[:-1].numel(), {id(rows): rows}
        self._weights = {id(weight) for weight in module.parameters()}

    def has_tokens(self, value: object) -> bool:
        return id(value) in self._with_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, spelled = kwargs or {}, getattr(func, "__name__", str(func))
        name, operands = spelled.strip("_"), tensors_in((args, kwargs))
        tensors = [each for each in operands if isinstance(each, Tensor)]
        is_in_place = name in _ASSIGNMENTS or (spelled.endswith("_") and spelled[0] != "_")
        if "out" in kwargs or (is_in_place and not (args and self.has_tokens(args[0]))):
            raise NotTokenWise(f"it keeps a state, with {spelled}")
        if any(t.requires_grad and id(view_base(t)) not in self._weights for t in tensors):
            raise NotTokenWise("it trains a tensor that is not among its parameters")
        if not any(map(self.has_tokens, tensors)):
            if any(word in name for word in _RANDOM):
                raise NotTokenWise(f"all tokens share the numbers that {spelled} draws")
            return func(*args, **kwargs)
        if name not in _METADATA and not self._keeps_apart(name, args, kwargs, tensors):
            raise NotTokenWise(f"it calls {spelled}")
        result = func(*args, **kwargs)
        for each in tensors_in(result):
            if isinstance(each, Tensor):
                if name in _METADATA or each.shape[:-1].numel() != self._count:
                    raise NotTokenWise(f"it calls {spelled}")
                self._with_tokens[id(each)] = each
        if name not in _METADATA and name not in _RESHAPES:
            self.calls.append((name, *(x for x in operands if not isinstance(x, Tensor))))
        return result

    def _keeps_apart(self, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
        """Given that the result has as many rows as there are tokens."""
        with_tokens = [each for each in tensors if self.has_tokens(each)]
        if name in _ELEMENTWISE:
            others = (each for each in tensors if not self.has_tokens(each))
            are_shared = all(each.shape[:-1].numel() == 1 for each in others)
            return are_shared and len({each.shape[:-1] for each in with_tokens}) == 1
        if name in _ALONG_A_DIMENSION:
            position = _ALONG_A_DIMENSION[name]
            dim = args[position] if len(args) > position else kwargs.get("dim")
            return len(with_tokens) == len(tensors) and dim in (-1, tensors[0].ndim - 1)
        # The others take the tokens as one argument.
        position = int(name == "addmm")
        if len(with_tokens) > 1 or len(args) <= position or not self.has_tokens(args[position]):
            return False
        if name in ("layer_norm", "rms_norm"):
            shape = args[1] if len(args) > 1 else kwargs["normalized_shape"]
            return len(shape) == 1
        if name == "addmm":
            return args[0].ndim == 1
        return name == "linear" or name in _RESHAPES
