"""Takes over the steps of `generate` for a model with fused blocks.

transformers' loop looks `__call__` up on the instance, so an attribute there gets each step, while
`model(...)` stays what it is.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch_tiers.decode.replay import Steps, outside_blocks
from torch_tiers.decode.stack import FusedStack
from torch_tiers.kernels.busy_cores import TorchThreads

_NAME = "__call__"
# Users' code that steers, and may do so by changing the model.
_STEERING = "logits_processor", "prefix_allowed_tokens_fn", "custom_generate", "compile_config"
_lock = threading.Lock()  # Guards each model's attribute, and the table in it.


class _Loops:
    """The loops that run on one model, by their threads."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.by_thread: dict[int, tuple[Steps, TorchThreads]] = {}

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if args or (loop := self.by_thread.get(threading.get_ident())) is None:
            return self.model(*args, **inputs)
        steps, threads = loop
        threads.adapt()
        return steps(inputs)

    def __reduce__(self) -> Any:
        return _Loops, (self.model,)


@contextlib.contextmanager
def stepping(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[None]:
    """A context for `model.generate(*args, **kwargs)`."""
    thread, state = threading.get_ident(), vars(model)
    is_fused = any(isinstance(part, FusedStack) for part in outside_blocks(model))
    is_steered = len(args) > 2 or any(map(kwargs.get, _STEERING))
    with _lock:
        loops = state.get(_NAME) or _Loops(model)
        is_ours = is_fused and isinstance(loops, _Loops) and thread not in loops.by_thread
        if is_ours:
            threads = TorchThreads()
            state[_NAME], loops.by_thread[thread] = loops, (Steps(model, not is_steered), threads)
    try:
        yield
    finally:
        if is_ours:
            threads.restore()
            with _lock:
                del loops.by_thread[thread]
                if not loops.by_thread:
                    del state[_NAME]
