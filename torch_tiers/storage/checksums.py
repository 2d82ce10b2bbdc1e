"""A CRC-32 for each segment of a file's data: made as it is written, checked as it is read."""

from __future__ import annotations

import itertools
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch_tiers._base.mappings import mapping
from torch_tiers._base.units import KiB, MiB, round_up
from torch_tiers.storage.direct import BLOCK_BYTES, DirectFile
from torch_tiers.storage.failures import damaged

# Memory for the part of a segment that a read does not cover.
_REST_BYTES = 256 * KiB
# A read and `crc32` both release the GIL, so some threads read while the others sum.
_VERIFY_THREADS = 4
_VERIFY_BYTES = MiB


class RunningSums:
    """Sums a stream of bytes, segment by segment."""

    def __init__(self, segment_bytes: int) -> None:
        self.sums: list[int] = []
        self._segment_bytes = segment_bytes
        self._left_bytes = 0

    def add(self, data: memoryview) -> None:
        while data:
            if not self._left_bytes:
                self.sums.append(0)
                self._left_bytes = self._segment_bytes
            piece, data = data[: self._left_bytes], data[self._left_bytes :]
            self.sums[-1] = zlib.crc32(piece, self.sums[-1])
            self._left_bytes -= len(piece)


class _Verdicts(NamedTuple):
    version: int
    passed: bytearray
    failed: set[int]


class Segments:
    """The checksums of a file from the block at `start` to `stop`, and which have been checked.

    A verdict holds until the file changes. There is no lock: verdicts are replaced as a whole, a
    flag among them only ever goes up, and at worst two threads check one segment.
    """

    def __init__(
        self, file: DirectFile, start: int, stop: int, segment_bytes: int, sums: Sequence[int]
    ) -> None:
        self._file = file
        self._start, self._stop = start, stop
        self._segment_bytes = segment_bytes
        self._sums = sums
        self._verdicts = _Verdicts(-1, bytearray(), set())

    def check(self, offset: int, data: memoryview, *, again: bool = False) -> None:
        """Checks each segment that `data`, just read at `offset`, is the first to touch."""
        first, last = self._first_and_last(offset, len(data))
        _, passed, failed = self._current_verdicts()
        if not (again or failed) and passed.find(0, first, last + 1) < 0:
            return
        for index in range(first, last + 1):
            start = self._start + index * self._segment_bytes
            stop = min(start + self._segment_bytes, self._stop)
            if index not in failed and (again or not passed[index]):
                total = self._sum_on_disk(start, offset, 0)
                total = zlib.crc32(data[max(start - offset, 0) : stop - offset], total)
                if self._sum_on_disk(offset + len(data), stop, total) == self._sums[index]:
                    passed[index] = 1
                else:
                    failed.add(index)
            if index in failed:
                raise damaged(self._file.path, f"bytes {start:,} to {stop:,} fail their checksum")

    def passed_version(self, offset: int, nbytes: int) -> int | None:
        """The version of the file in which these bytes have passed their check, if they have."""
        first, last = self._first_and_last(offset, nbytes)
        version, passed, failed = self._verdicts
        return version if passed and not failed and passed.find(0, first, last + 1) < 0 else None

    def fingerprint(self, offset: int, nbytes: int) -> str:
        first, last = self._first_and_last(offset, nbytes)
        return f"{(offset - self._start) % self._segment_bytes} {[*self._sums[first : last + 1]]}"

    def _first_and_last(self, offset: int, nbytes: int) -> tuple[int, int]:
        start = offset - self._start
        return start // self._segment_bytes, (start + nbytes - 1) // self._segment_bytes

    def _current_verdicts(self) -> _Verdicts:
        version, verdicts = self._file.version(), self._verdicts
        if version != verdicts.version:
            verdicts = self._verdicts = _Verdicts(version, bytearray(len(self._sums)), set())
        return verdicts

    def verify(self) -> None:
        """Reads and checks every segment, whether or not it has passed before."""
        stride = max(_VERIFY_BYTES, self._segment_bytes)  # Both are powers of two.
        offsets = itertools.count(self._start, stride)
        over = threading.Event()

        def work() -> None:
            blocks = memoryview(mapping(_VERIFY_BYTES))
            try:
                while not over.is_set() and (offset := next(offsets)) < self._stop:
                    # Of a segment longer than the buffer, `check` reads the rest.
                    nbytes = min(_VERIFY_BYTES, self._stop - offset)
                    self._file.read_blocks(offset, blocks[: _whole(nbytes)], nbytes)
                    self.check(offset, blocks[:nbytes], again=True)
            except BaseException:
                over.set()
                raise

        threads = min(_VERIFY_THREADS, -((self._start - self._stop) // stride))
        if threads <= 1:
            return work()
        with ThreadPoolExecutor(threads, "torch_tiers-verify") as pool:
            try:
                for future in [pool.submit(work) for _ in range(threads)]:
                    future.result()
            finally:
                over.set()

    def _sum_on_disk(self, start: int, stop: int, total: int) -> int:
        if start >= stop:
            return total
        first = start - start % BLOCK_BYTES
        blocks = memoryview(mapping(min(_whole(stop - first), _REST_BYTES)))
        for offset in range(first, stop, len(blocks)):
            nbytes = min(len(blocks), stop - offset)
            self._file.read_blocks(offset, blocks[: _whole(nbytes)], nbytes)
            total = zlib.crc32(blocks[max(start - offset, 0) : nbytes], total)
        return total


def _whole(nbytes: int) -> int:
    return round_up(nbytes, BLOCK_BYTES)
