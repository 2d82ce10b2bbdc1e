"""Whether chunks give a decoder stack's result for the whole prompt, tried on a small twin."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from torch_tiers._base import transformers_private
from torch_tiers._base.code_reach import Reach, foreign_in
from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import forward_hook_tables, without_modes
from torch_tiers.engine.prefill import chunks
from torch_tiers.engine.prefill.stack_twin import Sandbox, Unproved, kinds, twin_of
from torch_tiers.engine.prefill.twin_config import TwinSize
from torch_tiers.fusion.fingerprint import fingerprint
from torch_tiers.fusion.twin import Random
from torch_tiers.kv import stacking
from torch_tiers.storage import results

# A chunk that ends before each of the twin's lengths, one that passes all, and a lone token.
_CUTS = 0, 5, 73, 74, 101
_TOKENS, _PADDING, _KEPT = _CUTS[-1], 7, 30
# Most models run on past their limit of positions, and some then change. A table must be longer.
_SIZES = TwinSize(), TwinSize(positions=2 * _TOKENS)
# Of a token's hidden state. Sums in another order differ by about a millionth.
_TOLERANCE = 2e-4
# A deep twin with sharp attention magnifies that, so up to here float64 decides.
_DOUBTED = 0.02

_REMOTE_CODE = "transformers_modules."
_HOOKS_OF_LIBRARIES = "torch_tiers.", "transformers."

_Trial = Callable[[Any, dict[str, bool]], float]
_verdicts: dict[Hashable, str | None] = {}


def why_unstacked(stack: Any) -> str | None:
    """None if the next tokens of several sequences may share a call."""
    return why_unproved(stack, {}, _stacking_error)


def why_unproved(stack: Any, options: Mapping[str, Any], trial: _Trial | None = None) -> str | None:
    """None if chunks are proved for calls like this. Each kind of model and call is probed once."""
    decoder = chunks.text_decoder(stack)
    if not transformers_private.is_model(decoder):
        return "its decoder has no config to make a small twin from"
    # Hooks on the stack itself see the whole call, and encoders of pictures do not run on text.
    parts = list(dict.fromkeys((stack, *decoder.modules())))
    attention = transformers_private.attention_implementation(decoder.config)
    if reason := _users_code(parts, attention):
        return reason
    marks = frozenset(
        (name, bool(options[name].any()))
        for name in chunks.TOKEN_MARKS
        if options.get(name) is not None
    )
    remote = {cls for cls in map(original_class, parts) if _is_remote(cls)}
    code = frozenset(f for cls in remote for f in vars(cls).values() if inspect.isfunction(f))
    key = original_class(stack), code, _settings(stack.config), attention, kinds(decoder), marks
    if (key, trial) not in _verdicts:
        _verdicts[key, trial] = _probe_once(stack, dict(marks), trial or _worst_error)
    return _verdicts[key, trial]


def _settings(config: Any) -> str:
    """Without those that a load adds after it has planned."""
    own = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
    return repr(own)


def _users_code(parts: list[nn.Module], attention: str | None) -> str:
    """Names a hook, subclass or patch. It may act on what no twin has, so a probe says nothing."""
    for part in parts[1:]:
        for table in forward_hook_tables(part):
            for hook in table.values():
                is_named = str(getattr(hook, "__module__", "")).startswith(_HOOKS_OF_LIBRARIES)
                if not is_named or foreign_in(hook, "a hook"):
                    return f"a {type(part).__name__} has a hook, which expects the whole prompt"
    for part in parts:
        for name, value in vars(part).items():
            is_inside = part is not parts[0] or name != "forward"
            is_code = is_inside and callable(value) and not _is_remote(value)
            if is_code and (reason := foreign_in(value, f"{type(part).__name__}.{name}")):
                return reason
    # A repository's own classes are the model's, and the twin is made of them.
    classes = frozenset(cls for cls in map(type, parts) if not _is_remote(cls))
    if not _reach(classes, attention).is_unchanged():
        _reach.cache_clear()
    return _reach(classes, attention).foreign


@functools.lru_cache(maxsize=8)
def _reach(classes: frozenset[type], attention: str | None) -> Reach:
    return Reach(sorted(classes, key=str), [], [attention or "eager"])


def _is_remote(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith(_REMOTE_CODE)


def _probe_once(stack: Any, marks: dict[str, bool], trial: _Trial) -> str | None:
    """A pass is kept for later loads. A failure may be of the moment."""
    if (kept := results.current()) is None or (mark := fingerprint(stack)) is None:
        return _probe(stack, marks, trial)
    if kept.get(key := ["chunk probe", mark, sorted(marks.items()), trial.__name__]):
        return None
    if (reason := _probe(stack, marks, trial)) is None:
        kept.put(key, True)
    return reason


def _probe(stack: Any, marks: dict[str, bool], trial: _Trial) -> str | None:
    with (
        transformers_private.unlogged(),
        without_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        try:
            with Sandbox():
                twin = _running_twin(stack)
            error = trial(twin, marks)
            if _TOLERANCE < error < _DOUBTED:
                error = trial(twin.double(), marks)
            if not error <= _TOLERANCE:
                return f"chunks change a small twin's result by {error:.2%}"
            if not kinds(chunks.text_decoder(stack)) <= kinds(twin):
                return "its modules change with the length of a call"
        except Unproved as reason:
            return str(reason)
        # The model's code is foreign, and fails in its own way.
        except Exception as failure:
            return f"its small twin failed ({type(failure).__name__}: {failure})".splitlines()[0]
    return None


def _worst_error(twin: Any, marks: dict[str, bool]) -> float:
    first, *others = _calls(twin, marks)
    with (sandbox := Sandbox()):
        errors = _compare(twin, first)
    # The sandbox doubles the time, and one call has shown whether it is needed.
    with sandbox if sandbox.draws else contextlib.nullcontext():
        for options in others if errors[0] < _DOUBTED else ():
            errors += _compare(twin, options)
    return float(torch.stack(errors).max())


def _stacking_error(twin: Any, marks: dict[str, bool]) -> float:
    """Of two steps of a short and a long sequence together, against each alone."""
    name, ids, lengths = chunks.cache_argument(twin), _ids(_TOKENS), (_PADDING, _CUTS[2])
    together, apart = ([DynamicCache(config=twin.config) for _ in lengths] for _ in range(2))

    def call(cache: Any, tokens: Tensor, positions: Tensor, **more: Any) -> Tensor:
        options = {name: cache, "use_cache": True, "position_ids": positions}
        return twin(input_ids=tokens, **options, **more).last_hidden_state

    errors = []
    with Sandbox():
        for cache, length in zip(together + apart, 2 * lengths, strict=True):
            call(cache, ids[:1, :length], torch.arange(length)[None])
        for step in range(2):
            tokens, positions = ids[:, -1 - step, None], torch.tensor(lengths)[:, None] + step
            mask = stacking.mask([length + step + 1 for length in lengths])
            actual = call(
                stacked := stacking.stack(together), tokens, positions, attention_mask=mask
            )
            stacking.unstack(stacked, together)
            expected = torch.cat([*map(call, apart, tokens.split(1), positions.split(1))])
            errors.append(_error(actual, expected, None))
    return float(torch.stack(errors).max())


def _running_twin(stack: Any) -> Any:
    twin = twin_of(stack, _SIZES[0])
    if not any(map(chunks.follows_length, twin.modules())):
        try:
            twin(input_ids=_ids(_TOKENS + 1))
        except (IndexError, RuntimeError, ValueError):
            twin = twin_of(stack, _SIZES[1])
    chunks.rotate_by_whole_length(twin)
    return twin


def _ids(tokens: int) -> Tensor:
    return (Random()(2, tokens).abs() * 1000).long() % 64 + 32


def _calls(twin: Any, marks: dict[str, bool]) -> Iterator[dict[str, Any]]:
    """As a plain forward makes them, with padding on both sides, and as `generate` does."""
    takes = inspect.signature(twin.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    plain: dict[str, Any] = {"input_ids": _ids(_TOKENS)}
    for name, is_set in marks.items():
        plain[name] = torch.zeros(2, _TOKENS, dtype=torch.long)
        plain[name][:, _CUTS[2] - 3 : _CUTS[3] + 3] = is_set
    if chunks.PICTURE_TOKENS in marks:
        plain[chunks.PICTURE_TOKENS] = where = plain[chunks.PICTURE_TOKENS].bool()
        width = twin.config.hidden_size
        plain[chunks.PICTURE_STATES] = [Random()(int(where.sum()), width)]
    yield plain
    mask = torch.ones(2, _TOKENS, dtype=torch.long)
    mask[0, :_PADDING] = mask[1, -_PADDING:] = 0
    yield plain | {"attention_mask": mask}
    mask = torch.ones_like(mask)
    mask[0, :_PADDING] = 0
    last = plain | {"attention_mask": mask}
    if "position_ids" in takes:
        last["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    if "logits_to_keep" in takes or takes_any:
        last["logits_to_keep"] = _KEPT
    yield last


def _compare(twin: Any, options: dict[str, Any]) -> list[Tensor]:
    """The errors of the prompt's states, and of the next token's over the cache that is left."""
    name = chunks.cache_argument(twin)
    ours, theirs = ({name: DynamicCache(config=twin.config), "use_cache": True} for _ in range(2))
    # Chunks go first, since a rotary embedding may remember the longest call.
    parts = chunks.run_in_chunks(twin, options | ours, list(pairwise(_CUTS)), 0, 0)
    mask = options.get("attention_mask")
    whole = twin(**options, **{"use_cache": False} if mask is None else theirs)
    errors = [_error(parts.last_hidden_state, whole.last_hidden_state, mask)]
    if mask is not None and mask[:, -1].all():
        mask = torch.cat([mask, mask[:, -1:]], 1)
        step = {"input_ids": _ids(1), "attention_mask": mask}
        if "position_ids" in options:
            step["position_ids"] = options["position_ids"][:, -1:] + 1
        after_parts, after_whole = (twin(**step, **each)[0] for each in (ours, theirs))
        errors.append(_error(after_parts, after_whole, mask))
    return errors


def _error(actual: Tensor, expected: Tensor, mask: Tensor | None) -> Tensor:
    rows = min(actual.shape[1], expected.shape[1])
    actual, expected = actual[:, -rows:], expected[:, -rows:]
    errors = (actual - expected).flatten(2).norm(dim=2) / expected.flatten(2).norm(dim=2)
    errors = errors.flatten() if mask is None else errors[mask[:, -rows:].bool()]
    # Rounding is magnified in the odd token. A fault that only a few tokens have is far larger.
    worst: Tensor = errors.max() if errors.max() > 20 * _TOLERANCE else errors.quantile(0.9)
    return worst.float()
