"""Parts of a file on the hub, read without downloading it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch

from torch_tiers._base.units import KiB, MiB

_FIRST_BYTES = 256 * KiB
_MOST_AHEAD_BYTES = 4 * MiB


class HubFile:
    """Is read as a `DiskFile` is. It suits a header: reads that go on fetch further ahead.

    `guard` is a context manager that turns the errors of a request into ours.
    """

    def __init__(self, label: str, url: str, token: Any, guard: Any) -> None:
        self.path = Path(label)
        self._url, self._guard = url, guard
        self._headers = hub.utils.build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        self._held, self._held_start = b"", 0
        with guard():
            self.size = hub.get_hf_file_metadata(url, token=token).size or 0

    def extent(self, offset: int, nbytes: int) -> HubExtent:
        return HubExtent(self, offset, nbytes)

    def read(self, start: int, stop: int) -> bytes:
        if not self._held_start <= start <= stop <= self._held_start + len(self._held):
            ahead = min(max(2 * len(self._held), _FIRST_BYTES), _MOST_AHEAD_BYTES)
            with self._guard():
                self._held = self._fetch(start, min(max(stop, start + ahead), self.size))
            self._held_start = start
        return self._held[start - self._held_start : stop - self._held_start]

    def _fetch(self, start: int, stop: int) -> bytes:
        headers, data = self._headers | {"Range": f"bytes={start}-{stop - 1}"}, bytearray()
        options = {"headers": headers, "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with hub.utils.http_stream_backoff("GET", self._url, **options) as response:
            hub.utils.hf_raise_for_status(response)
            # A server is free to answer with the whole file.
            at = start if response.status_code == 206 else 0
            for piece in response.iter_bytes():
                data += piece[max(start - at, 0) : stop - at]
                if (at := at + len(piece)) >= stop:
                    return bytes(data)
        raise OSError(f"the answer ended at byte {at:,}")


@dataclass(frozen=True)
class HubExtent:
    file: HubFile
    offset: int
    nbytes: int

    def read(self, start: int, stop: int) -> torch.Tensor:
        if start == stop:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        data = self.file.read(self.offset + start, self.offset + stop)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)
