"""Times reads from RAM and from disk."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from torch_tiers._base.mappings import mapping
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import File, system
from torch_tiers._base.units import GiB, KiB, MiB, format_size
from torch_tiers.errors import StorageError
from torch_tiers.hardware.filesystem import describe_folder
from torch_tiers.hardware.memory import read_memory
from torch_tiers.hardware.sysfiles import LIVE_ROOT, parse_number, read_text

_RAM_BYTES = (512 * MiB, 4 * GiB)
_RAM_SECONDS = 1.0
_ROW = 4096

_FILE_BYTES = 512 * MiB
_WRITE_SECONDS = 1.5
_READ_SECONDS = 1.0
_READ_BYTES = 4 * MiB
_READS_IN_FLIGHT = 4


def measure_ram() -> float:
    """Bytes a second that torch's threads read from RAM. Takes about a second."""
    rows = max(1, _ram_buffer_bytes() // MiB) * MiB // (4 * _ROW)
    matrix = torch.ones(rows, _ROW, dtype=torch.float32, device="cpu")
    vector = matrix[0].clone()
    # Which op keeps the most loads in flight depends on the CPU and on torch's BLAS.
    ops: tuple[Callable[[], object], ...] = (
        lambda: torch.mv(matrix, vector),
        lambda: torch.dot(*matrix.view(2, -1)),
        matrix.sum,
    )
    deadline = time.perf_counter() + _RAM_SECONDS
    with torch.autocast("cpu", enabled=False):
        # Other work on the machine only ever slows a pass, so the fastest is the truest.
        best = min(map(_seconds, ops))
        while time.perf_counter() < deadline:
            best = min(best, *map(_seconds, ops))
    return matrix.nbytes / best


def measure_disk(path: PathLike) -> float:
    """Bytes a second at which the file at `path` is read past the page cache, and used.

    Reads for about a second, going round a short file again. The file is not changed.
    """
    path = as_path(path)
    try:
        if not path.is_file() or path.stat().st_size == 0:
            raise StorageError(f"Cannot time reads of {path}: it is not a file that holds data.")
        with closing(system.open(path)) as file:
            return _time_reads(file)
    except OSError as error:
        raise StorageError(f"Cannot time reads of {path}: {error.strerror}.") from error


def measure_folder(folder: Path) -> float:
    """`measure_disk` of a scratch file in `folder`, which is made if need be."""
    found = describe_folder(folder)
    room_bytes = _FILE_BYTES * 4 if found.free_bytes is None else found.free_bytes
    if found.in_ram:
        room_bytes = min(room_bytes, read_memory().available_bytes)
    way_out = "Choose another folder, or set TORCH_TIERS_CACHE."
    if room_bytes < 4 * _READ_BYTES:
        raise StorageError(
            f"Cannot time the disk at {folder}: it has {format_size(room_bytes)} free, and "
            f"{format_size(4 * _READ_BYTES)} is needed. {way_out}"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The file has no name, so not even `kill -9` leaves it behind.
        with closing(system.unnamed(folder)) as file:
            _fill(file, min(_FILE_BYTES, room_bytes // 4))
            return _time_reads(file)
    except OSError as error:
        message = f"Cannot time the disk at {folder}: {error.strerror}. {way_out}"
        raise StorageError(message) from error


def _seconds(op: Callable[[], object]) -> float:
    start = time.perf_counter()
    op()
    return time.perf_counter() - start


def _ram_buffer_bytes() -> int:
    least, most = _RAM_BYTES
    return min(max(least, 8 * _last_level_cache_bytes()), most, read_memory().available_bytes // 4)


def _last_level_cache_bytes() -> int:
    """Of the whole machine: each socket or chiplet has its own."""
    sizes = {
        read_text(cache / "shared_cpu_list"): parse_number(read_text(cache / "size").rstrip("K"))
        for cache in (LIVE_ROOT / "sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    }
    return sum(size or 0 for size in sizes.values()) * KiB


def _fill(file: File, nbytes: int) -> None:
    """Writes random bytes, which no layer below can compress, share or leave as holes."""
    blocks, offset = memoryview(mapping(_READ_BYTES)), 0
    deadline = time.perf_counter() + _WRITE_SECONDS
    while True:
        blocks[:] = os.urandom(_READ_BYTES)
        offset += file.write(offset, blocks)
        file.sync()  # So the deadline counts real writes.
        if offset + _READ_BYTES > nbytes or time.perf_counter() > deadline:
            return


def _time_reads(file: File) -> float:
    nbytes = os.fstat(file.descriptor).st_size
    offsets = range(0, nbytes, _READ_BYTES)
    lanes = min(_READS_IN_FLIGHT, len(offsets))

    def read_lane(lane: int) -> int:
        # The same kind of memory as streaming reads into: huge pages can double the rate.
        blocks, total = memoryview(mapping(_READ_BYTES)), 0
        while True:
            for offset in offsets[lane::lanes]:
                total += file.read(offset, blocks)
                # Bytes that nobody looks at can arrive far faster, as from a virtual disk.
                np.frombuffer(blocks, np.uint64).sum()
                if time.perf_counter() - start > _READ_SECONDS:
                    return total

    file.drop_cached(0, nbytes)
    start = time.perf_counter()
    with ThreadPoolExecutor(lanes) as pool:
        total = sum(pool.map(read_lane, range(lanes)))
    return total / (time.perf_counter() - start)
