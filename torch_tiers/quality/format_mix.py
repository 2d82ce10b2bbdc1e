"""Which format each weight gets, when there are only so many bytes. Pure arithmetic.

A weight is taken to lose its sensitivity times its format's noise, whatever the others do.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise

from torch_tiers.quant.layout import Layout

Ladder = list[Layout]
"""The layouts that a weight may have, from the smallest. Each rung buys less than the last."""


def noise(layout: Layout) -> float:
    return layout.format.noise or 0.0


def ladder(layouts: Iterable[Layout]) -> Ladder:
    """Leaves out each layout that a mix of its neighbours would beat."""
    rungs: Ladder = []
    for layout in sorted(layouts, key=lambda x: (x.nbytes, noise(x))):
        if rungs and noise(layout) >= noise(rungs[-1]):
            continue
        while len(rungs) > 1 and _gain(rungs[-2], rungs[-1]) <= _gain(rungs[-1], layout):
            rungs.pop()
        rungs.append(layout)
    return rungs


def allocate(
    ladders: Mapping[str, Ladder], sensitivities: Mapping[str, float], nbytes: int
) -> dict[str, Layout]:
    """The mix within `nbytes` that loses least, as near as may be, or else the smallest."""
    climbs = [(name, *pair) for name, rungs in ladders.items() for pair in pairwise(rungs)]
    climbs.sort(key=lambda climb: -sensitivities[climb[0]] * _gain(*climb[1:]))
    lowest = {name: rungs[0] for name, rungs in ladders.items()}
    mix = _climb(lowest, climbs, nbytes)
    # A weight as large as a head may be worth the bytes that others took before its turn.
    missed = next(({name: high} for name, low, high in climbs if mix[name] is low), {})
    rival = _climb(lowest | missed, climbs, nbytes)

    def loss(layouts: dict[str, Layout]) -> float:
        return sum(sensitivities[name] * noise(layout) for name, layout in layouts.items())

    return rival if _bytes(rival) <= nbytes and loss(rival) < loss(mix) else mix


def _climb(
    start: dict[str, Layout], climbs: list[tuple[str, Layout, Layout]], nbytes: int
) -> dict[str, Layout]:
    """Takes each climb in turn for which there are still bytes."""
    mix, spare_bytes = dict(start), nbytes - _bytes(start)
    for name, low, high in climbs:
        if mix[name] is low and high.nbytes - low.nbytes <= spare_bytes:
            mix[name] = high
            spare_bytes -= high.nbytes - low.nbytes
    return mix


def _bytes(layouts: Mapping[str, Layout]) -> int:
    return sum(layout.nbytes for layout in layouts.values())


def _gain(low: Layout, high: Layout) -> float:
    return (noise(low) - noise(high)) / (high.nbytes - low.nbytes)
