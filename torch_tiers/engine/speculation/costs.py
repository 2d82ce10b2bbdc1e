"""What more rows add to a pass, learnt from passes that follow one another."""

from __future__ import annotations

import bisect
import itertools
import math

WIDTHS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256
# Variances, all of logarithms: of a first guess, of one measurement, and of the drift by a pass.
_DOUBT, _NOISE, _DRIFT = 0.08**2, 0.12**2, 0.002**2
_LEAST_STEP, _LARGEST_SURPRISE = 0.004, 0.4


class Costs:
    """A Kalman filter over the steps from each width to the next.

    Only the ratio of two passes in a row counts, since a machine's speed drifts.
    """

    def __init__(self, free_rows: int, slope: float, least_slope: float = 0.01) -> None:
        """At first a row adds `least_slope` of a pass of one, and past `free_rows` `slope` too."""
        times = [1 + least_slope * rows + slope * max(rows - free_rows, 0) for rows in WIDTHS]
        self._steps = [math.log(b / a) for a, b in itertools.pairwise(times)]
        self._doubts = [_DOUBT] * len(self._steps)
        self._last: tuple[int, float] | None = None
        self.seconds = 0.0
        """Of a pass of one row, lately."""

    def relative(self) -> list[float]:
        """By width, the time of a pass in those of one row. Doubt counts in favour of trying."""
        pairs = zip(self._steps, self._doubts, strict=True)
        steps = (max(step - 0.25 * math.sqrt(doubt), _LEAST_STEP) for step, doubt in pairs)
        return [*map(math.exp, itertools.accumulate(steps, initial=0.0))]

    def add(self, rows: int, seconds: float) -> None:
        index = bisect.bisect_left(WIDTHS, rows)
        own = seconds / math.exp(sum(self._steps[:index]))
        self.seconds += (own - self.seconds) * (0.25 if self.seconds else 1)
        last, self._last = self._last, (index, math.log(seconds))
        if last is None or last[0] == index:
            return
        (low, low_time), (high, high_time) = sorted((last, self._last))
        surprise = high_time - low_time - sum(self._steps[low:high])
        surprise = max(min(surprise, _LARGEST_SURPRISE), -_LARGEST_SURPRISE)
        total = sum(self._doubts[low:high]) + _NOISE
        for at in range(low, high):
            share = self._doubts[at] / total
            self._steps[at] = max(self._steps[at] + share * surprise, _LEAST_STEP)
            self._doubts[at] *= 1 - share
        self._doubts = [min(doubt + _DRIFT, _DOUBT) for doubt in self._doubts]

    def interrupt(self) -> None:
        """The next pass cannot be compared with the last."""
        self._last = None
