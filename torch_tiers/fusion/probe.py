"""Proves that a pattern's program does what a module's own code does.

Both run on a twin of the module. So a probe takes milliseconds, fetches no weight, and compares in
fp32, where a wrong detail stands out.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import without_modes
from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion import call_checks
from torch_tiers.fusion.executor import Executor
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Pattern
from torch_tiers.fusion.twin import WIDTH, Random, bare_copy
from torch_tiers.storage import results

P = TypeVar("P", bound=Pattern)

BATCH = 2
DIFFERS = "the block computes something else than the pattern"
_TOLERANCE = 1e-4
# One sample is so faint that a norm's epsilon counts.
_FAINT = 2e-3
_FAR_POSITION = 1 << 22
_last_passed: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def foreign_code() -> Iterator[None]:
    """However a twin's code fails, its module is not the pattern.

    What it logs, such as that it is slow, does not hold for the model.
    """
    thread, handlers = threading.get_ident(), list(logging.getLogger("transformers").handlers)

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for handler in handlers:
        handler.addFilter(is_from_elsewhere)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), without_modes():
            yield
    except NotFusable:
        raise
    except Exception as error:
        raise NotFusable(f"the probe failed ({type(error).__name__}: {error})") from error
    finally:
        for handler in handlers:
            handler.removeFilter(is_from_elsewhere)


def choose(module: nn.Module, guesses: Sequence[P], fingerprint: str | None = None) -> P:
    """The guess that passes. The one that passed for the last module of this class goes first."""
    cls, reasons = original_class(module), []
    first = _last_passed.get(cls, 0)
    for index in sorted(range(len(guesses)), key=lambda index: index != first):
        try:
            _check_once(module, guesses[index], fingerprint)
        except NotFusable as reason:
            reasons.append(str(reason))
        else:
            _last_passed[cls] = index
            return guesses[index]
    raise NotFusable(DIFFERS if DIFFERS in reasons else reasons[0])


def _check_once(module: nn.Module, pattern: Pattern, fingerprint: str | None) -> None:
    """Only a pass is kept, since a failure may be of the moment."""
    if fingerprint is None or (kept := results.current()) is None:
        check(module, pattern)
    elif not kept.get(key := ["block probe", fingerprint, repr(pattern)]):
        check(module, pattern)
        kept.put(key, True)


def assume(module: nn.Module, guesses: Sequence[P]) -> P:
    """The guess that passed for the last module of this class, unprobed. Else as `choose`."""
    index = _last_passed.get(original_class(module), len(guesses))
    return guesses[index] if index < len(guesses) else choose(module, guesses)


def check(module: nn.Module, pattern: Pattern, unread: str | None = None) -> None:
    """Raises `NotFusable` unless a prompt and its next token come out the same on both paths.

    The module's own code is also given the argument `unread`, which it must not look at.
    """
    with foreign_code():
        twin, random = bare_copy(module), Random()
        pattern = pattern.fill(twin, random)
        executor, past = Executor(pattern, even_if_slower=True), 0
        caches = pattern.new_cache(), pattern.new_cache()
        for tokens in pattern.probe_calls:
            x = hidden_states(tokens, random, pattern.row_shape)
            x = x.flatten(0, 1) if pattern.ndims[0] == 2 else x
            samples = pattern.samples(tokens, past, random)
            theirs, ours = (arguments(twin, samples, cache) for cache in caches)
            with _seeming_long(caches[0]), _seeming_long(caches[1]):
                expected = call(twin, x.clone(), theirs | unreadable(unread), pattern.positional)
                actual = executor.run(twin, x, ours)
            expected = pattern.comparable(expected, caches[0])
            if _has_more(actual) and not is_alike(actual, expected):
                raise NotFusable(DIFFERS)  # More than attention's weights comes with the result.
            actual, expected = _by_sample(actual, expected)
            if not all(map(is_alike, actual, expected)) or not is_alike(ours, theirs):
                raise NotFusable(DIFFERS)
            past += tokens


def hidden_states(tokens: int, random: Random, shape: tuple[int, ...] = (WIDTH,)) -> Tensor:
    x = random(BATCH, tokens, *shape).clone()
    x[1] *= _FAINT
    return x


def unreadable(name: str | None) -> dict[str, Any]:
    """An argument of that name, if there is one, which fails the probe of code that reads it."""
    return {name: _Unreadable()} if name else {}


def _has_more(result: Any) -> bool:
    return type(result) is tuple and (len(result) > 2 or any(x is not None for x in result[1:]))


def _by_sample(actual: Any, expected: Any) -> tuple[Tensor, Tensor]:
    """The hidden states in two results of one form."""
    if type(actual) is type(expected) is tuple and len(actual) == len(expected):
        actual, expected = actual[0], expected[0]
    are_tensors = isinstance(actual, Tensor) and isinstance(expected, Tensor)
    if not are_tensors or actual.shape != expected.shape:
        raise NotFusable(DIFFERS)
    return actual.reshape(BATCH, -1), expected.reshape(BATCH, -1)


@contextlib.contextmanager
def _seeming_long(cache: Any) -> Iterator[None]:
    """A block may take its position from the cache, so one that has tokens reports a far one."""
    if cache is None:
        yield
        return
    length_of = cache.get_seq_length

    def far_length(*args: Any, **kwargs: Any) -> Any:
        return (length := length_of(*args, **kwargs)) and length + _FAR_POSITION

    cache.get_seq_length = far_length
    try:
        yield
    finally:
        del cache.get_seq_length


def position_samples(tokens: int, past: int) -> dict[str, Any]:
    """What every mixer is given. A far position brings out any scaling by position."""
    positions = torch.arange(tokens, device="cpu")[None] + (_FAR_POSITION + past)
    return {"position_ids": positions, cache_argument(): None, "use_cache": True}


def arguments(module: nn.Module, samples: Mapping[str, Any], cache: Any) -> dict[str, Any]:
    """The samples that the module's forward takes, and None for what else it requires."""
    signature = call_checks.signature(module)
    given = {k: copy.copy(v) if isinstance(v, dict) else v for k, v in samples.items()}
    if cache_argument() in given:
        given[cache_argument()] = cache
    taken = {name: value for name, value in given.items() if signature.takes(name)}
    return dict.fromkeys(signature.required) | taken


def call(
    twin: nn.Module, x: Tensor, options: Mapping[str, Any], positional: Sequence[str] = ()
) -> Any:
    """Runs the twin's own code."""
    name = call_checks.signature(twin).cache_name
    named = {name if k == cache_argument() else k: v for k, v in options.items()}
    return twin(x, *[named.pop(key) for key in positional], **named)


def understood(module: nn.Module, pattern: Pattern) -> frozenset[str]:
    """The arguments that the probe gives to the module."""
    with foreign_code():
        return frozenset(
            filter(call_checks.signature(module).takes, pattern.samples(1, 0, Random()))
        )


def is_alike(actual: Any, expected: Any) -> bool:
    """Looks into caches too."""
    if actual is expected:
        return True
    if isinstance(expected, Tensor):
        if not isinstance(actual, Tensor) or actual.shape != expected.shape:
            return False
        return bool((actual - expected).float().norm() <= _TOLERANCE * expected.float().norm())
    if isinstance(expected, dict):
        return all(key in actual and is_alike(actual[key], expected[key]) for key in expected)
    if isinstance(expected, (list, tuple)):
        return len(actual) == len(expected) and all(map(is_alike, actual, expected))
    if type(expected).__module__.startswith("transformers"):
        return all(is_alike(getattr(actual, name), each) for name, each in vars(expected).items())
    return bool(actual == expected)


class _Unreadable:
    """Can only be passed on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NotFusable("an argument is read")

    __getattribute__ = __bool__ = __eq__ = __hash__ = _refuse
