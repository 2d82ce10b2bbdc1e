"""Finds peaks of resident memory that lie below the process's high-water mark."""

from __future__ import annotations

import threading
import time

from torch_tiers import hardware

# Memory rises no faster than pages are faulted in, which is a few MiB in this time for each core.
_INTERVAL_S = 0.003
# Ctrl-C or a failed backward pass may leave nobody to stop it.
_LONGEST_S = 60.0


class PeakSampler:
    """A thread that exists only while it is wanted. It takes no lock, so a fork is safe."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._until_s = 0.0
        self._highest = [0]

    def start(self) -> None:
        """Samples until `stop`. It may be called again and again."""
        self._until_s = time.monotonic() + _LONGEST_S
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="tiers-peak", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._until_s = 0.0

    def take(self) -> int:
        """The highest sample since the last call, or 0."""
        highest, self._highest = self._highest, [0]
        return highest[0]

    def _run(self) -> None:
        while time.monotonic() < self._until_s:
            highest = self._highest  # Fetched first, so that a late sample goes to its own time.
            highest[0] = max(highest[0], hardware.resident_bytes())
            time.sleep(_INTERVAL_S)
