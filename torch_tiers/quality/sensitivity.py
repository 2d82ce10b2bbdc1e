"""How much rounding a weight would add to the loss, for each unit of a format's `noise`.

With a recording it is measured. Without one it is guessed from the weight's role and place.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tiers.quality.recording import Trace
from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import is_lookup_table, output_head

_BLOCK = 32
# The largest square among 32 normal values, in units of their variance.
_USUAL_PEAK = 5.7

# Against a matrix that widens the input of an MLP, whatever their sizes. The first match counts.
# These are rounded from measurements of Llama, GPT-2 and Granite models.
_ROLES = {
    r"qkv|query_key_value|c_attn|in_proj": 3.0,
    r"(?<![a-z])(k?v|wv|value)(?![a-z])": 2.0,
    r"attn|attention": 0.6,
    # In a few blocks its inputs are huge, and only a measurement tells in which.
    r"down|fc2|w2|c_proj|out": 2.0,
    r"gate_up": 2.0,
}
_ATTENTION = re.compile(r"attn|attention")
_BLOCK_NUMBER = re.compile(r"(.*?)(?<![^.])(\d+)\.(.*)")
# What the blocks at both ends lose beyond the others, outside attention. -1 is the last.
_ENDS = {0: 2.0, -2: 3.0, -1: 8.0}
# Against all other weights together. A head's errors reach the logits unsoftened.
_HEAD_SHARE = 0.75
_TABLE_SHARE = 0.04


def measured(rows: Rows, layout: Layout, traces: Mapping[tuple[int, int], Trace]) -> float | None:
    """For logits, a second-order estimate of the KL divergence, summed over the tokens.

    It allows for what error feedback will make up. None if no gradient reached the weight.
    """
    total = 0.0
    for (start, stop), trace in traces.items():
        if trace.is_measured and (factor := trace.factor()) is not None:
            effects = trace.effects
            prices = factor.prices() / trace.total_weight
            del factor
        else:
            effects, prices = trace.lookups, torch.full((layout.cols,), 1 / layout.cols)
        if effects is None:
            continue
        prices = _blocks(prices[None]).sum(-1)[0].double()
        for first in range(start, stop, layout.tile_rows):
            tile = rows(first, min(first + layout.tile_rows, stop))
            # A block's step, and so its error, follows its largest value.
            peaks = _blocks(tile.abs()).amax(-1).to("cpu", torch.float64).square_()
            total += float(effects[first - start :][: len(tile)].double() @ peaks @ prices)
    return total / _USUAL_PEAK / 2 if 0 < total < math.inf else None


def completed(known: Mapping[str, float], module: nn.Module, slots: list[Slot]) -> dict[str, float]:
    """A sensitivity for each of `slots`: the measured one, or a guess in the same units."""
    guesses = guessed(module, slots)
    ratios = [known[name] / guess for name, guess in guesses.items() if name in known]
    unit = statistics.median(ratios) if ratios else 1.0
    return {name: known.get(name, unit * guess) for name, guess in guesses.items()}


def guessed(module: nn.Module, slots: list[Slot]) -> dict[str, float]:
    """From names alone, so that a plan needs no weights."""
    head = output_head(module)
    heads = {s.name for s in slots if any(holder is head for holder, _ in s.holders)}
    tables = {s.name for s in slots if is_lookup_table(s)}
    apart = heads | tables
    places = {s.name: _place(s.name) for s in slots if s.name not in apart}
    depths: dict[str, int] = {}
    for stack, block, _ in places.values():
        depths[stack] = max(depths.get(stack, 0), block + 1)
    guesses = {}
    for name, (stack, block, part) in places.items():
        guesses[name] = next((x for role, x in _ROLES.items() if re.search(role, part)), 1.0)
        if block >= 0 and not _ATTENTION.search(part):
            guesses[name] *= _ENDS.get(block) or _ENDS.get(block - depths[stack], 1.0)
    total = sum(guesses.values()) or 1.0
    guesses |= dict.fromkeys(tables, _TABLE_SHARE * total)
    return guesses | dict.fromkeys(heads, _HEAD_SHARE * total)


def _place(name: str) -> tuple[str, int, str]:
    """The list of blocks that a weight is in, its block's number or -1, and its name in there."""
    found = _BLOCK_NUMBER.fullmatch(name.lower())
    return (found[1], int(found[2]), found[3]) if found else ("", -1, name.lower())


def _blocks(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
