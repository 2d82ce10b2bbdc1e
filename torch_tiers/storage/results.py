"""What a load has worked out, kept beside its conversions for the next: one small file a model.

A key must say all that its result depends on. Losing the file costs only time.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch_tiers._base.logs import get_logger
from torch_tiers.errors import StorageError
from torch_tiers.storage.cache import results_path
from torch_tiers.storage.free_space import prepare_folder
from torch_tiers.storage.temporary import temporary

_MOST_RESULTS = 2048
_logger = get_logger()
_current: ContextVar[Results | None] = ContextVar("results", default=None)
_unsaved: dict[Path, dict[str, Any]] = {}


class Results:
    """Keys and results are JSON. Those that have gone unused for longest make room."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._new = _unsaved.pop(path, {})
        self._all = self._read() | self._new

    def get(self, key: Any) -> Any:
        if (found := self._all.pop(name := _digest(key), None)) is not None:
            self._all[name] = found
        return found

    def put(self, key: Any, result: Any) -> None:
        name = _digest(key)
        self._all[name] = self._new[name] = result

    def save(self) -> None:
        """Of two processes that save at once, one's new results are lost."""
        if not self._new:
            return
        kept = [*self._all.items()][-_MOST_RESULTS:]
        content = {"digest": _digest(kept), "results": kept}
        try:
            prepare_folder(self.path.parent, 0)
            with temporary(self.path.parent) as draft:
                draft.write_bytes(json.dumps(content).encode())
                draft.replace(self.path)
            self._new = {}
        except (OSError, StorageError) as error:
            _logger.info("The next load will measure and probe again. %s", error)

    def close(self) -> None:
        """What was not saved is handed to this process's next load of the model."""
        if self._new:
            _unsaved[self.path] = self._new

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
            if content["digest"] != _digest(content["results"]):
                raise ValueError("it fails its checksum")
            return dict(content["results"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            _logger.info("No results of earlier loads in %s: %s", self.path, error)
            return {}


@contextmanager
def opened(folder: Path, source: str) -> Iterator[Results]:
    """The results of a model, which are `current` in the block. Only `save` writes."""
    results = Results(results_path(folder, source))
    token = _current.set(results)
    try:
        yield results
    finally:
        _current.reset(token)
        results.close()


def current() -> Results | None:
    """Those of the model that this thread is loading or planning, if it has a place in a cache."""
    return _current.get()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
