"""Repeats a step of `generate` without the model's Python, which takes as long as a small model.

A step that runs the model's own code is recorded: the torch calls from the token to the first
block, the native call of all blocks, and the calls from there to the logits. The next steps make
just those calls, so they give the same bits. Nothing is checked for changes meanwhile, and the
budget is not reviewed, so after some steps the model's own code runs again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from torch_tiers._base.torch_private import forward_hook_tables
from torch_tiers._base.transformers_private import CAPTURING_HOOKS_MODULE, cache_argument
from torch_tiers.decode.block import KEY, Fused
from torch_tiers.decode.not_fusable import NotFusable
from torch_tiers.decode.prefill import tokens_ahead
from torch_tiers.decode.reach import Reach, foreign_in
from torch_tiers.decode.stack import FusedStack, StackFusion
from torch_tiers.decode.tape import Diverged, Recorder, Tape
from torch_tiers.decode.watch import strings_in
from torch_tiers.tiers.module import hooks

# Weights that gave way to the prompt come back in so many steps of the model's own.
_SETTLING_STEPS = 3
_MOST_FAILURES = 3
_MASK = "attention_mask"
_IDLE_HOOKS = CAPTURING_HOOKS_MODULE, hooks.__name__, "torch_tiers.decode."
_MOST_REACHES = 8
_reaches: dict[object, Reach] = {}
_new_cache: Callable[..., DynamicCache] = DynamicCache


class Steps:
    """Stands for a model in one call of `generate`."""

    def __init__(self, model: Any, may_repeat: bool) -> None:
        self._model, self._failures = model, 0 if may_repeat else _MOST_FAILURES
        self._run: _Run | None = None
        self._recorded = 0

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        if (run := self._run) is not None:
            if (output := run.repeat(inputs)) is not None:
                return output
            self._run, self._failures = None, 0 if run.repeats else self._failures + 1
        ids = inputs.get("input_ids")
        if self._failures >= _MOST_FAILURES or type(ids) is not Tensor or ids.shape[1:] != (1,):
            return self._model(**inputs)
        fusion = _repeatable_stack(self._model, inputs)
        if fusion is None:
            self._failures = _MOST_FAILURES
            return self._model(**inputs)
        recorder = Recorder([inputs[name] for name in _tensor_names(inputs)])
        with recorder.recording():
            output = self._model(**inputs)
        tape = _tape_of(recorder, output)
        self._recorded += 1
        length = int(inputs[cache_argument()].get_seq_length())
        if tape is None or not _is_steady(fusion, tape, length):
            self._failures += 1
        elif not fusion.is_streamed or self._recorded >= _SETTLING_STEPS:
            self._run = _Run(tape, inputs, output, fusion)
        return output


class _Run:
    """The repeats of one recorded step."""

    def __init__(
        self, tape: Tape, inputs: Mapping[str, Any], output: Any, fusion: StackFusion
    ) -> None:
        self._tape, self._note, self.repeats = tape, fusion.note, 0
        self._most_repeats = tokens_ahead(fusion.is_streamed) - 1
        self._names = _tensor_names(inputs)
        self._form = self._form_of(inputs)
        self._output = type(output)(**output)

    def _form_of(self, inputs: Mapping[str, Any]) -> dict[str, object]:
        return {
            name: (value.shape, value.dtype) if name in self._names else id(value)
            for name, value in inputs.items()
            if name != _MASK
        }

    def repeat(self, inputs: Mapping[str, Any]) -> Any:
        """None if it cannot, and then nothing has changed."""
        if self.repeats == self._most_repeats or self._form_of(inputs) != self._form:
            return None
        if not _hides_nothing(inputs.get(_MASK)):
            return None
        try:
            self._output.logits = self._tape.run([inputs[name] for name in self._names])
        except (Diverged, NotFusable):
            return None
        self.repeats += 1
        self._note["replayed_steps"] = self._note.get("replayed_steps", 0) + 1
        return self._output


def _tensor_names(inputs: Mapping[str, Any]) -> list[str]:
    return [name for name, value in inputs.items() if isinstance(value, Tensor) and name != _MASK]


def _hides_nothing(padding: Any) -> bool:
    return padding is None or (
        type(padding) is Tensor and padding.ndim == 2 and bool(padding.all())
    )


def outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, Fused):
            yield from outside_blocks(child)


def _repeatable_stack(model: Any, inputs: Mapping[str, Any]) -> StackFusion | None:
    """A repeat runs no forward or hook, and its token attends to all that the cache holds."""
    parts = list(outside_blocks(model))
    cache: Any = inputs.get(cache_argument())
    stacks = [part for part in parts if isinstance(part, FusedStack) and KEY in vars(part)]
    if len(stacks) != 1 or type(cache) is not DynamicCache or not _hides_nothing(inputs.get(_MASK)):
        return None
    settings = vars(stacks[0].config)
    if settings.get("attention_chunk_size") or (
        settings.get("sliding_window")
        and _windows(cache) != _windows(_new_cache(config=model.config))
    ):
        return None
    for part in parts:
        own = (hook for table in forward_hook_tables(part) for hook in table.values())
        if not all(str(getattr(hook, "__module__", "")).startswith(_IDLE_HOOKS) for hook in own):
            return None
    return vars(stacks[0])[KEY] if _is_library_code(parts, settings) else None


def _is_library_code(parts: list[nn.Module], settings: dict[str, Any]) -> bool:
    """Only that is known to have no effect but its result."""
    kind = frozenset(map(type, parts)), strings_in([settings])
    if (reach := _reaches.get(kind)) is None or not reach.is_unchanged():
        if len(_reaches) >= _MOST_REACHES:
            _reaches.clear()
        reach = _reaches[kind] = Reach(kind[0], (), kind[1])
    own = (each for part in parts for each in vars(part).items() if each[0] in reach.names)
    return not reach.foreign and not any(
        name == "forward" or (callable(value) and foreign_in(value, name)) for name, value in own
    )


def _windows(cache: DynamicCache) -> list[int | None]:
    return [getattr(layer, "sliding_window", None) for layer in cache.layers]


def _tape_of(recorder: Recorder, output: Any) -> Tape | None:
    if not isinstance(output, Mapping) or type(logits := output.get("logits")) is not Tensor:
        return None
    others = [value for name, value in output.items() if name != "logits"]
    return None if recorder.knows(others) else recorder.tape(logits)


def _is_steady(fusion: StackFusion, tape: Tape, length: int) -> bool:
    """Whether it was the same at another length, so that none of its constants counts tokens."""
    outline, (known, lengths) = tape.outline(), fusion.last_tape
    lengths = {*sorted(lengths)[:2], length} if outline == known else {length}
    fusion.last_tape = outline, lengths
    return len(lengths) > 1
