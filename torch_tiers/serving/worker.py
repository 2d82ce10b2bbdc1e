"""Hands the work of the HTTP thread to the thread that runs the models."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.serving.refusal import Refusal

_log = logging.getLogger(__name__)
_STOP_CHECK_S = 0.2
_Result = TypeVar("_Result")
_Task = tuple[Callable[[], Any], Future[Any]]


class ShutDown(Refusal):
    """Ends the work that is left when the server stops."""

    def __init__(self) -> None:
        super().__init__(503, "The server is shutting down.")


class Worker:
    """Passes of the language model take turns with other tasks, so one peak never meets another."""

    def __init__(self, scheduler: Scheduler, context: int) -> None:
        self.scheduler, self.context = scheduler, context
        self._lock = threading.Lock()  # Guards `_is_closed`, and what is put while it is False.
        self._is_closed = False
        self._arrivals: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._tasks: collections.deque[_Task] = collections.deque()

    async def call(self, function: Callable[[], _Result]) -> _Result:
        """Runs it between two passes, unless cancelled before. It may add sequences."""
        with self._lock:
            if self._is_closed:
                raise ShutDown
            self._arrivals.put((function, future := Future[_Result]()))
        try:
            return await asyncio.wrap_future(future)
        finally:
            del future  # An error refers to this frame, and the cycle would keep the request.

    @torch.inference_mode()
    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set."""
        scheduler = self.scheduler
        try:
            while not stop.is_set():
                try:
                    self._take_arrivals(_STOP_CHECK_S)
                    self._run_tasks()
                    # Some still run if ending them has failed, and their clients are waiting.
                    if scheduler.waiting or scheduler.running:
                        self._run_sequences(stop)
                except Exception:
                    _log.exception("The open requests have been ended, and the server goes on.")
        finally:
            with self._lock:
                self._is_closed = True
            self._take_arrivals()
            for _, future in self._tasks:
                if future.set_running_or_notify_cancel():
                    future.set_exception(ShutDown())
            scheduler.give_up(scheduler.running + scheduler.waiting, ShutDown())

    def _run_sequences(self, stop: threading.Event) -> None:
        scheduler = self.scheduler
        with scheduler.working():
            while (scheduler.running or scheduler.waiting) and not stop.is_set():
                self._take_arrivals()
                self._run_tasks()
                scheduler.advance()

    def _run_tasks(self) -> None:
        """A request has one at a time, so they come to an end."""
        while self._tasks:
            function, future = self._tasks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
            del future  # As in `call`.

    def _take_arrivals(self, wait_s: float = 0) -> None:
        if wait_s:
            with contextlib.suppress(queue.Empty):
                self._tasks.append(self._arrivals.get(timeout=wait_s))
        while not self._arrivals.empty():
            self._tasks.append(self._arrivals.get())
