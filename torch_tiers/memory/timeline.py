"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError


class Event(NamedTuple):
    phase: str
    """The format's letter: "X" for a span, "i" for an instant, "C" for a counter's value."""
    category: str
    name: str
    start_ns: int
    end_ns: int
    thread: tuple[int, str] | None
    args: dict[str, Any]


def this_thread() -> tuple[int, str]:
    return threading.get_native_id(), threading.current_thread().name


def plain(value: object) -> object:
    """`value` as JSON can hold it. Anything else becomes text, so that it is not kept alive."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, (int, str)) else str(value)


class Timeline:
    """Events on their way to one file. Appending to `events` needs no lock."""

    def __init__(self, path: PathLike) -> None:
        self.events: deque[Event] = deque()
        self._path = as_path(path).resolve()
        self._draft = self._path.with_name(f".trace-{secrets.token_hex(8)}.tmp")
        self._pid = os.getpid()
        try:
            if self._path.exists() and not self._path.is_file():
                raise self._unwritable("it is not a regular file")
            self._draft.touch(exist_ok=False)
            self._draft.unlink()
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        self._start_ns = time.perf_counter_ns()

    def write(self) -> None:
        """Replaces the file whole or not at all. A forked child leaves that to its parent."""
        if os.getpid() != self._pid:
            return
        try:
            with self._draft.open("w", encoding="utf-8") as file:
                file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
                for index, record in enumerate(self._records()):
                    file.write((",\n" if index else "") + json.dumps(record))
                file.write("\n]}\n")
            self._draft.replace(self._path)
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        finally:
            self._draft.unlink(missing_ok=True)

    def _records(self) -> Iterator[dict[str, Any]]:
        yield self._label("process_name", 0, "torch_tiers")
        labelled = set()
        while self.events:
            event = self.events.popleft()
            if event.thread is not None and event.thread not in labelled:
                labelled.add(event.thread)
                yield self._label("thread_name", *event.thread)
            start_ns = max(event.start_ns, self._start_ns)
            record = {
                "ph": event.phase,
                "cat": event.category,
                "name": event.name,
                "pid": self._pid,
                "tid": event.thread[0] if event.thread else 0,
                "ts": (start_ns - self._start_ns) / 1000,
                "args": event.args,
            }
            if event.phase == "X":
                record["dur"] = max(event.end_ns - start_ns, 0) / 1000
            yield record

    def _label(self, kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": self._pid, "tid": tid, "args": {"name": name}}

    def _unwritable(self, reason: str | None) -> StorageError:
        return StorageError(
            f"Cannot write the trace to {self._path}: {reason}. "
            "Name a file in a folder that exists, is writable and has room."
        )
