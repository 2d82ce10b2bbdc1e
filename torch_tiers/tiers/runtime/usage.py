"""What a model's work has used on one tier: its readings, its peaks, and whose they were."""

from __future__ import annotations

from collections.abc import Callable

from torch_tiers._base.units import MiB
from torch_tiers.tiers.runtime.excess import Peak
from torch_tiers.tiers.runtime.meter import TierMeter

_LEAST_DOUBTED_BYTES = 4 * MiB
# A head may run outside any pass, as under peft. Its loss holds up to this many copies of logits.
_COPIES_OF_A_CLAIM = 8


class Usage:
    """A peak stays open until its work ends, since it may turn out to be another thread's.

    `held` gives the bytes that the model holds by its own count, and those that could give way.
    """

    def __init__(self, meter: TierMeter, held: Callable[[], tuple[int, int]]) -> None:
        self._meter, self._held = meter, held
        self._open = self._undoubted = Peak()
        self._closed_bytes = 0
        self._audit_bytes = _LEAST_DOUBTED_BYTES
        self._loaded_bytes = self.look(working=True) - held()[0]
        meter.disown(0)

    @property
    def peak_bytes(self) -> int:
        return max(self._closed_bytes, self._open.used_bytes)

    def read(self, working: bool, claimed_bytes: int = 0, *, coming_bytes: int = 0) -> int:
        """The model's bytes now. `coming_bytes` are certain to be added to them."""
        known_bytes, movable_bytes = self._held()
        used_bytes = self._meter.read(known_bytes, working, claimed_bytes)
        self._note(used_bytes + coming_bytes, movable_bytes)
        return used_bytes

    def look(self, working: bool, claimed_bytes: int = 0) -> int:
        """As `read`, and finds the peak since the last look too, which takes longer."""
        known_bytes, movable_bytes = self._held()
        used_bytes = self._meter.read(known_bytes, working, claimed_bytes)
        peak_bytes = self._meter.take_peak()
        if not working:
            peak_bytes = min(peak_bytes, used_bytes + _COPIES_OF_A_CLAIM * claimed_bytes)
        self._note(peak_bytes, movable_bytes)
        return used_bytes

    def look_back(self, movable_bytes: int) -> None:
        """Weights have just left. A peak since the last look was reached while they were there."""
        self._note(self._meter.take_peak(), movable_bytes)

    def watch(self) -> None:
        """Until `close`, also finds a new peak that lies below an older one of the process's."""
        self._meter.watch_peaks(self.peak_bytes + self.peak_bytes // 16)

    def audit(self, kept: Callable[[], int | None], trim: Callable[[], None]) -> int:
        """Leaves to the program what another thread seems to have taken, and no tensor explains.

        Neither sign would do alone: huge pages hide a thread's own faults, and libraries keep
        memory of their own. `kept` gives the bytes that outlive the work, if they are known.
        """
        meter = self._meter
        if meter.doubted_bytes < self._audit_bytes or (kept_bytes := kept()) is None:
            return 0
        explained_bytes = kept_bytes + self._loaded_bytes
        if meter.unexplained_bytes(explained_bytes) >= _LEAST_DOUBTED_BYTES:
            trim()
            self.read(working=True)
            if meter.unexplained_bytes(explained_bytes) < _LEAST_DOUBTED_BYTES // 2:
                self._audit_bytes *= 2  # Or the heap's idle pages would be freed at every pass.
        nbytes = meter.unexplained_bytes(explained_bytes)
        meter.disown(nbytes)
        self._open = self._undoubted.including(
            self._open.used_bytes - nbytes, self._open.need_bytes - nbytes
        )
        return nbytes

    def hand_over(self, nbytes: int) -> None:
        """Leaves outputs to the caller, so that they do not count in later passes."""
        if nbytes:
            beside_bytes = self._meter.used_bytes - self._held()[0] - self._loaded_bytes
            self._meter.disown(max(min(nbytes, beside_bytes), 0))

    def close(self) -> Peak:
        """The peak of the work since the last call."""
        self._meter.stop_watching()
        self._closed_bytes = self.peak_bytes
        peak, self._open, self._undoubted = self._open, Peak(), Peak()
        return peak

    def _note(self, used_bytes: int, movable_bytes: int) -> None:
        self._open = self._open.including(used_bytes, used_bytes - movable_bytes)
        used_bytes -= self._meter.doubted_bytes
        self._undoubted = self._undoubted.including(used_bytes, used_bytes - movable_bytes)


class Surprises:
    """How far peaks have passed what was foreseen, by the size of the pass's inputs."""

    def __init__(self) -> None:
        self._by_magnitude: dict[int, tuple[int, int]] = {}

    def learn(self, input_size: int, nbytes: int) -> None:
        if nbytes > self.expected_bytes(input_size):
            self._by_magnitude[input_size.bit_length()] = input_size, nbytes

    def expected_bytes(self, input_size: int) -> int:
        """A smaller pass is taken to have smaller ones, so that weights can come back for it."""
        known = self._by_magnitude.values()
        return max((nbytes * min(input_size, size) // size for size, nbytes in known), default=0)
