"""What happens to memory, told to the log, the summary at exit and any open trace."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch_tiers import hardware
from torch_tiers._base.logs import get_logger
from torch_tiers._base.paths import PathLike
from torch_tiers._base.system import system
from torch_tiers._base.units import format_size
from torch_tiers.errors import TiersWarning
from torch_tiers.memory.timeline import Event, Timeline, plain, this_thread

_logger = get_logger("torch_tiers.memory")
_NO_SPAN = nullcontext()

# The open traces. Readers take a copy, so that recording needs no lock.
_timelines: list[Timeline] = []


class _Totals:
    """Process-wide sums, keyed by a kind and a name, that a finalizer may add to.

    Nobody waits for the lock: a change is queued, and whoever holds the lock applies the queue.
    """

    def __init__(self) -> None:
        self.now: Counter[tuple[str, str]] = Counter()
        self.peak: Counter[tuple[str, str]] = Counter()
        self.lock = threading.Lock()
        self._queue: deque[tuple[str, str, int]] = deque()

    def add(self, kind: str, name: str, delta: int) -> None:
        self._queue.append((kind, name, delta))
        while self._queue and self.lock.acquire(blocking=False):
            try:
                while self._queue:
                    self._apply(*self._queue.popleft())
            finally:
                self.lock.release()

    def of(self, kind: str) -> dict[str, int]:
        return {name: total for (of, name), total in dict(self.now).items() if of == kind}

    def _apply(self, kind: str, name: str, delta: int) -> None:
        total = self.now[kind, name] = self.now[kind, name] + delta
        self.peak[kind, name] = max(self.peak[kind, name], total)
        if kind == "tier" and _timelines:
            now_ns = time.perf_counter_ns()
            _record(Event("C", "memory", name, now_ns, now_ns, None, {"bytes": total}))


_totals = _Totals()


@contextmanager
def trace(path: PathLike) -> Iterator[None]:
    """Writes a timeline of reads, waits, compute and bytes per tier, which Perfetto opens.

    The file appears when the block ends, also by an exception. A path that cannot be written
    raises `StorageError` before the block runs.

        with tt.trace("run.json"):
            model.generate(**inputs)
    """
    timeline = Timeline(path)
    _timelines.append(timeline)
    try:
        _sample_tiers()
        yield
    finally:
        _sample_tiers()
        if timeline in _timelines:
            _timelines.remove(timeline)
        timeline.write()


tracing = functools.partial(bool, _timelines)
"""Whether a trace is open. Every product asks, so the call runs no Python."""


def span(category: str, name: str, **args: object) -> AbstractContextManager[None]:
    """Times a block on this thread's track. `category` is read, wait, compute or write."""
    return _span(category, name, args) if _timelines else _NO_SPAN


def begin(category: str, name: str) -> Event | None:
    """Starts a span that `end` finishes, for hooks. None when no trace is open."""
    if not _timelines:
        return None
    return Event("X", category, name, time.perf_counter_ns(), 0, this_thread(), {})


def end(token: Event | None) -> None:
    """Finishes the span from `begin`, on the track of the thread that began it."""
    if token is not None:
        _record(token._replace(end_ns=time.perf_counter_ns()))


def moved(name: str, nbytes: int, source_tier: str, target_tier: str) -> None:
    """Notes that `nbytes` of `name` went from one tier to another."""
    if not (_topics or _timelines):
        return
    route = f"{source_tier} -> {target_tier}"
    _totals.add("moved", route, nbytes)
    if "memory" in _topics:
        _logger.info("move %s, %s: %s", name, format_size(nbytes), route)
    if _timelines:
        now_ns = time.perf_counter_ns()
        args = {"name": name, "bytes": nbytes}
        _record(Event("i", "move", route, now_ns, now_ns, this_thread(), args))


def tier_bytes(tier: str, delta_bytes: int) -> None:
    """Adds to the process's count of bytes held on `tier`. A finalizer may call it."""
    _totals.add("tier", tier, delta_bytes)


def allocated(nbytes: int, hit: bool) -> None:
    """Notes that a pool handed out a buffer."""
    if _topics:
        _totals.add("hits" if hit else "misses", "pools", 1)
        if "memory" in _topics:
            _logger.info("allocate %s: %s", format_size(nbytes), "hit" if hit else "miss")


def released(nbytes: int, *, cached: bool) -> None:
    """Notes that a buffer went to a pool's cache, or else to the operating system."""
    if "memory" in _topics:
        _logger.info("release %s to the %s", format_size(nbytes), "cache" if cached else "system")


def served(hits: int, misses: int) -> None:
    """Notes a batch of the caching allocator's requests, which Python does not see singly."""
    if _topics and (hits or misses):
        _totals.add("hits", "caching allocator", hits)
        _totals.add("misses", "caching allocator", misses)
        if "memory" in _topics:
            _logger.info("allocate through the caching allocator: %d hits, %d misses", hits, misses)


@contextmanager
def _span(category: str, name: str, args: dict[str, object]) -> Iterator[None]:
    token = begin(category, name)
    if token is not None:
        token.args.update((key, plain(value)) for key, value in args.items())
    try:
        yield
    finally:
        end(token)


def _record(event: Event) -> None:
    for timeline in _timelines.copy():
        timeline.events.append(event)


def _sample_tiers() -> None:
    for tier in _totals.of("tier"):
        tier_bytes(tier, 0)


def _log_summary() -> None:
    resident_bytes = hardware.resident_bytes()
    peak_bytes = max(resident_bytes, hardware.peak_resident_bytes())
    lines = [f"resident memory: {format_size(resident_bytes)}, peak {format_size(peak_bytes)}"]
    hits, misses = _totals.of("hits"), _totals.of("misses")
    for name in sorted({"pools", *hits, *misses}):
        lines.append(f"{name}: {hits.get(name, 0)} hits, {misses.get(name, 0)} misses")
    for tier, nbytes in _totals.of("tier").items():
        peak = format_size(_totals.peak["tier", tier])
        lines.append(f"{tier} tier: {format_size(nbytes)}, peak {peak}")
    for route, nbytes in _totals.of("moved").items():
        lines.append(f"moved {route}: {format_size(nbytes)}")
    _logger.info("summary at exit\n  %s", "\n  ".join(lines))


def _start_logging(setting: str) -> frozenset[str]:
    """The topics that `setting` names. With none, logging is left as it is."""
    words = frozenset(setting.lower().replace(",", " ").split())
    topics = words & {"memory", "stats"}
    for word in sorted(words - topics):
        warnings.warn(
            f'TORCH_TIERS_LOG has the unknown word "{word}", which is ignored. '
            'Set it to "memory", "stats" or "memory,stats".',
            TiersWarning,
            stacklevel=2,
        )
    if topics:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        handler.addFilter(lambda _: not _handled_by_application())
        _logger.addHandler(handler)
        _logger.setLevel(logging.INFO)
    if "stats" in topics:
        atexit.register(_log_summary)
    return topics


def _handled_by_application() -> bool:
    """Whether logging has been configured to take our lines, which stderr would then repeat."""
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = _logger
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    taking = [h for h in handlers if h.level <= logging.INFO and type(h) is not logging.NullHandler]
    return len(taking) > 1


def _after_fork_in_child() -> None:
    # The child's events would pile up unwritten, and the lock's holder does not exist here.
    _timelines.clear()
    _totals.lock = threading.Lock()


_topics = _start_logging(os.environ.get("TORCH_TIERS_LOG", ""))
system.at_fork(after_in_child=_after_fork_in_child)
