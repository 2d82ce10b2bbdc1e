"""Recognises decoder blocks and their halves, by their parts and by what those are seen to do.

A half is the mixer or the feed-forward part of a block. Each kind has a file here, whose `guesses`
gives the patterns that a module may be, and none if the module is not of that kind.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from torch import nn

from torch_tiers._base.torch_private import child_table
from torch_tiers._base.transformers_private import is_model
from torch_tiers.fusion import call_checks, linear, probe
from torch_tiers.fusion.matchers import attention, block, delta_net, experts, feed_forward, norm
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Pattern

_HALVES: tuple[Callable[[nn.Module], Sequence[Pattern]], ...] = (
    attention.guesses,
    delta_net.guesses,
    experts.guesses,
    feed_forward.guesses,
    norm.guesses,
)
_CACHE_NAMES = frozenset({"cache", "past_key_values", "past_key_value"})


def is_block(module: nn.Module) -> bool:
    """Whether it takes a cache, in which one of its parts has a layer."""
    return (
        any("layer_idx" in vars(child) for child in halves_of(module).values())
        and not isinstance(module, nn.ModuleList)
        and not is_model(module)
        and not _CACHE_NAMES.isdisjoint(call_checks.signature(module).names)
    )


def halves_of(module: nn.Module) -> dict[str, nn.Module]:
    """The children that have parts of their own, but for the parts of a mixture."""
    name = experts.experts_in(module)
    mixture = (name, experts.router_in(module)) if name else ()
    children = ((k, v) for k, v in module.named_children() if k not in mixture)
    return {k: v for k, v in children if child_table(v) and not linear.has_adapter(v)}


def match(module: nn.Module) -> Pattern:
    """The pattern of a block or a half, which has passed the probe."""
    linear.switches(module)  # Raises if peft has moved them, which a probe would take for a misfit.
    try:
        if not is_block(module):
            return probe.choose(module, _guesses(module))
        # Most blocks are like the one before. Then the probe of the whole covers its halves.
        with contextlib.suppress(NotFusable):
            return _match_block(module, probe.assume)
        return _match_block(module, probe.choose)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise NotFusable(f"a setting of the pattern is missing ({error})") from error


def _match_block(
    module: nn.Module, pick: Callable[[nn.Module, Sequence[Pattern]], Pattern]
) -> Pattern:
    halves = {name: pick(half, _guesses(half)) for name, half in halves_of(module).items()}
    return probe.choose(module, block.guesses(module, halves))


def _guesses(half: nn.Module) -> Sequence[Pattern]:
    for guess in _HALVES:
        if guesses := guess(half):
            return guesses
    raise NotFusable(f"{type(half).__name__} has other parts than any pattern")
