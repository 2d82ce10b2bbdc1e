"""Hands the requests of the HTTP thread to the scheduler, on the thread that runs the model."""

from __future__ import annotations

import logging
import queue
import threading

import torch

from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.errors import TiersError

_log = logging.getLogger(__name__)
_STOP_CHECK_S = 0.2


class ShutDown(TiersError):
    """Ends the sequences that are left when the server stops."""


class Worker:
    def __init__(self, scheduler: Scheduler, context: int) -> None:
        self.scheduler, self.context = scheduler, context
        self._lock = threading.Lock()  # Guards `_is_closed`, and what is put while it is False.
        self._is_closed = False
        self._arrivals: queue.SimpleQueue[Sequence] = queue.SimpleQueue()

    def submit(self, sequence: Sequence) -> None:
        """Any thread may. Its `most_tokens` must fit in the context."""
        with self._lock:
            if not self._is_closed:
                return self._arrivals.put(sequence)
        assert sequence.listener is not None
        return sequence.listener.end(ShutDown())

    @torch.inference_mode()
    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set."""
        scheduler = self.scheduler
        try:
            while not stop.is_set():
                try:
                    scheduler.waiting.append(self._arrivals.get(timeout=_STOP_CHECK_S))
                    with scheduler.working():
                        while (scheduler.running or scheduler.waiting) and not stop.is_set():
                            self._take_arrivals()
                            scheduler.advance()
                except queue.Empty:
                    continue
                except Exception:
                    _log.exception("The open requests have been ended, and the server goes on.")
        finally:
            with self._lock:
                self._is_closed = True
            self._take_arrivals()
            scheduler.give_up(scheduler.running + scheduler.waiting, ShutDown())

    def _take_arrivals(self) -> None:
        while not self._arrivals.empty():
            self.scheduler.waiting.append(self._arrivals.get())
