"""Measures the machine's bandwidths, and remembers them between runs."""

from __future__ import annotations

import hashlib
import json
import math
import uuid
import warnings
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch

from torch_tiers._base.paths import PathLike, as_path, cache_folder
from torch_tiers.errors import TiersWarning
from torch_tiers.hardware import bandwidth, cpu
from torch_tiers.hardware.filesystem import describe_folder, nearest_existing
from torch_tiers.hardware.sysfiles import LIVE_ROOT, read_text

_VERSION = 2


@dataclass(frozen=True)
class Bandwidth:
    """How fast RAM and one disk are read."""

    ram_bytes_per_s: float
    disk_bytes_per_s: float


def measure(folder: PathLike | None = None) -> Bandwidth:
    """Times RAM and the disk that holds `folder` (by default the cache), and remembers both.

    Takes a few seconds. Raises `StorageError` if `folder` is full or cannot be written.
    """
    target = cache_folder() if folder is None else as_path(folder)
    disk_bytes_per_s = bandwidth.measure_folder(target)
    result = Bandwidth(bandwidth.measure_ram(), disk_bytes_per_s)
    key = _key(target)
    try:
        _write_whole(_record_path(key), {"version": _VERSION, "key": key, **asdict(result)})
    except OSError as error:
        message = (
            f"The measured bandwidths cannot be saved in {cache_folder()}: {error.strerror}. "
            "Set TORCH_TIERS_CACHE to a writable folder."
        )
        warnings.warn(message, TiersWarning, stacklevel=2)
    return result


def remembered(folder: PathLike | None = None) -> Bandwidth | None:
    """What `measure` last found for this CPU, this many threads and `folder`'s disk, if any."""
    key = _key(cache_folder() if folder is None else as_path(folder))
    try:
        record = json.loads(read_text(_record_path(key)))
    except (ValueError, RecursionError):
        return None
    if (
        not isinstance(record, dict)
        or record.get("version") != _VERSION
        or record.get("key") != key
    ):
        return None
    rates = [record.get(field.name) for field in fields(Bandwidth)]
    valid = [rate for rate in rates if isinstance(rate, float) and 0 < rate < math.inf]
    return Bandwidth(*valid) if valid == rates else None


def _key(folder: Path) -> dict[str, object]:
    name, _ = cpu.identify(LIVE_ROOT, cpu.read_processors(LIVE_ROOT))
    return {
        "cpu": name,
        "threads": torch.get_num_threads(),
        "device": nearest_existing(folder).stat().st_dev,
        "file_system": describe_folder(folder).file_system,
    }


def _record_path(key: dict[str, object]) -> Path:
    # A file for each key, so that processes and machines that share a cache need no lock.
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    return cache_folder() / "bandwidth" / f"{digest}.json"


def _write_whole(path: Path, record: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
