"""What every format shares."""

import math
from dataclasses import dataclass


@dataclass
class Loss:
    """What rounding has cost so far."""

    squared_error: float = 0.0
    squared_norm: float = 0.0

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0
