"""Recognises decoder blocks and their halves, by their parts and by what those are seen to do.

A half is the mixer or the feed-forward part of a block. Each kind has a file here, whose `guesses`
gives the patterns that a module may be, and none if the module is not of that kind.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_tiers._base.torch_private import child_table
from torch_tiers._base.transformers_private import is_model
from torch_tiers.fusion import call_checks, linear, probe
from torch_tiers.fusion.matchers import (
    attention,
    block,
    connections,
    delta_attention,
    delta_net,
    encoder_decoder,
    experts,
    feed_forward,
    latent,
    mamba,
    mixture,
    norm,
    short_conv,
    sparsity,
)
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Pattern

_HALVES: tuple[Callable[[nn.Module], Sequence[Pattern]], ...] = (
    connections.guesses,
    latent.guesses,
    delta_attention.guesses,
    attention.guesses,
    delta_net.guesses,
    mamba.guesses,
    short_conv.guesses,
    mixture.guesses,
    experts.guesses,
    feed_forward.guesses,
    norm.guesses,
)
_CACHE_NAMES = frozenset({"cache", "past_key_values", "past_key_value"})


def is_block(module: nn.Module) -> bool:
    """Whether it takes a cache, in which one of its parts has a layer.

    A layer of transformers that is only a feed-forward part has that number itself.
    """
    halves = list(halves_of(module).values())
    is_lone_half = len(halves) == 1 and isinstance(module, GradientCheckpointingLayer)
    return (
        any("layer_idx" in vars(each) for each in (*halves, *[module] * is_lone_half))
        and not isinstance(module, nn.ModuleList)
        and not is_model(module)
        and not sparsity.is_sparse(module)  # Its indexer has a layer too.
        and not _CACHE_NAMES.isdisjoint(call_checks.signature(module).names)
    )


def halves_of(module: nn.Module) -> dict[str, nn.Module]:
    """The children that have parts of their own, but for the parts of a mixture."""
    name = mixture.experts_in(module)
    own = (name, mixture.router_in(module)) if name else ()
    children = ((k, v) for k, v in module.named_children() if k not in own)
    return {k: v for k, v in children if child_table(v) and not linear.has_adapter(v)}


def is_mixture(module: nn.Module) -> bool:
    return mixture.experts_in(module) is not None


def fusable_parts(module: nn.Module) -> list[nn.Module]:
    """Its halves, and its experts if it has any."""
    name = mixture.experts_in(module)
    return [*halves_of(module).values(), *([module.get_submodule(name)] if name else ())]


def match(module: nn.Module, fingerprint: str | None = None) -> Pattern:
    """The pattern of a block or a half, which has passed the probe, now or in an earlier load."""
    linear.switches(module)  # Raises if peft has moved them, which a probe would take for a misfit.
    try:
        if encoder_decoder.is_block(module):
            return probe.choose(module, encoder_decoder.guesses(module), fingerprint)
        if not is_block(module):
            return probe.choose(module, _guesses(module), fingerprint)
        # Most blocks are like the one before. Then the probe of the whole covers its halves.
        with contextlib.suppress(NotFusable):
            return _match_block(module, probe.assume, fingerprint)
        return _match_block(module, probe.choose, fingerprint)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise NotFusable(f"a setting of the pattern is missing ({error})") from error


def _match_block(
    module: nn.Module,
    pick: Callable[[nn.Module, Sequence[Pattern]], Pattern],
    fingerprint: str | None,
) -> Pattern:
    halves = {name: pick(half, _guesses(half)) for name, half in halves_of(module).items()}
    return probe.choose(module, block.guesses(module, halves), fingerprint)


def _guesses(half: nn.Module) -> Sequence[Pattern]:
    for guess in _HALVES:
        if guesses := guess(half):
            return guesses
    raise NotFusable(f"{type(half).__name__} has other parts than any pattern")
