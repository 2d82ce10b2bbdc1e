"""What the callers of a decoder stack know of a call, and do not pass on to it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor


class _Hints(threading.local):
    caller_chunks = False
    """Whether `generate` was given a `prefill_chunk_size`."""
    kept: tuple[weakref.ref[Tensor], int] | None = None
    """A model's input, and for how many of its last tokens logits are wanted."""
    last_position: int | None = None
    """While a prompt goes in chunks: the greatest position in all of it."""
    is_engine = False
    """Whether the engine calls, which knows better than one call which pages are in use."""
    loss_chunk_bytes = 0
    """Unless 0, the head's next logits are too large, and are for a loss."""
    planner: object = None
    """The state of the model whose call an outer stack has planned already."""
    passed_on = 0
    """`kept`, from an outer stack that has left the planning to the inner one."""


hints = _Hints()


@contextmanager
def hinting(**values: Any) -> Iterator[None]:
    before = {name: getattr(hints, name) for name in values}
    vars(hints).update(values)
    try:
        yield
    finally:
        vars(hints).update(before)


def generating(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A context for `model.generate(*args, **kwargs)`."""
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    configs = config, getattr(model, "generation_config", None)
    sizes = (getattr(each, "prefill_chunk_size", None) for each in configs)
    return hinting(caller_chunks=bool(kwargs.get("prefill_chunk_size", any(sizes))))


def note_kept_logits(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Is given the arguments of a language model's forward."""
    count, x = kwargs.get("logits_to_keep", 0), args[0] if args else main_input(kwargs)
    is_known = type(count) is int and count > 0 and isinstance(x, Tensor) and len(args) < 2
    hints.kept = (weakref.ref(x), count) if is_known and kwargs.get("labels") is None else None


def take_kept_tokens(x: Any) -> int:
    """How many of the last hidden states for the input `x` will be used. 0 is all."""
    kept, hints.kept = hints.kept, None
    return kept[1] if kept is not None and kept[0]() is x else hints.passed_on


def main_input(options: Mapping[str, Any]) -> Any:
    x = options.get("input_ids")
    return options.get("inputs_embeds") if x is None else x
