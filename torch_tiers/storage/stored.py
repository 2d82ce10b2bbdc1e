"""Reading a stored file: safetensors with a format version and checksums."""

from __future__ import annotations

import re
import sys
from array import array
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError
from torch_tiers.storage import layout
from torch_tiers.storage.checksums import Segments
from torch_tiers.storage.direct import BLOCK_BYTES, DirectFile
from torch_tiers.storage.extent import Extent
from torch_tiers.storage.failures import damaged, quoted
from torch_tiers.storage.header import (
    LENGTH_BYTES,
    METADATA_KEY,
    Entry,
    Invalid,
    parse_json,
    read_header,
    validate,
)

_NUMBER = re.compile(r"[1-9][0-9]{0,17}")
_HEX = re.compile(r"[0-9a-f]*")


class StoredFile:
    """A file that `StoredWriter` wrote. Opening it reads and checks the header alone.

    Each segment of data is checked when a read first touches it, and again after any change to
    the file. Any fault is a `StorageError`.

        extent = StoredFile("weights.safetensors").tensors["head.weight"].extent
        data = extent.read(0, extent.nbytes)
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        file = DirectFile.open(self.path)
        try:
            header, data_bytes = read_header(file)
            fields = parse_json(header[LENGTH_BYTES:])
            _check_origin(self.path, header, fields.get(METADATA_KEY))
            placed, ours = validate(fields, data_bytes)
            self._segments = _segments(file, len(header), data_bytes, ours)
            content = ours.get(layout.CONTENT_KEY, "").encode(errors="replace")
            self.metadata: dict[str, Any] = parse_json(content)
        except Invalid as reason:
            raise damaged(self.path, str(reason)) from None
        self.tensors: dict[str, Entry] = {}
        for name, at in placed.items():
            if not name.startswith(layout.PADDING_PREFIX):
                offset, nbytes = len(header) + at.start, at.stop - at.start
                extent = Extent(file, offset, nbytes, segments=self._segments)
                self.tensors[name] = Entry(at.dtype, at.shape, extent)

    def verify(self) -> None:
        """Reads and checks all the data now, in about 4 MiB. Later reads skip the check."""
        self._segments.verify()


def _check_origin(path: Path, header: bytes, ours: object) -> None:
    if not isinstance(ours, dict) or not {layout.SEAL_KEY, layout.VERSION_KEY} & ours.keys():
        raise StorageError(
            f"{path} was not written by torch_tiers: its header has no format version. "
            "Make one with tt.save or torch-tiers convert."
        )
    version = _number(ours, layout.VERSION_KEY)
    is_sealed = layout.is_sealed(header)
    if version > layout.FORMAT_VERSION:
        raise StorageError(
            f"{path} {'' if is_sealed else 'is damaged, or '}has format version {version}, newer "
            f"than the {layout.FORMAT_VERSION} that this torch_tiers reads. "
            "Upgrade torch_tiers, or convert the model again."
        )
    if not is_sealed:
        raise Invalid("its header fails its checksum")


def _number(ours: dict[str, Any], key: str) -> int:
    text = ours.get(key)
    if not isinstance(text, str) or not _NUMBER.fullmatch(text):
        raise Invalid(f"its {key} is {quoted(text)}")
    return int(text)


def _segments(file: DirectFile, start: int, data_bytes: int, ours: dict[str, str]) -> Segments:
    if start % BLOCK_BYTES:
        raise Invalid(f"its data starts at byte {start:,}, inside a block")
    segment_bytes = _number(ours, layout.SEGMENT_KEY)
    if segment_bytes < BLOCK_BYTES or segment_bytes.bit_count() != 1:
        raise Invalid(f"its {layout.SEGMENT_KEY} is {segment_bytes:,}")
    count = -(-data_bytes // segment_bytes)
    text = ours.get(layout.SUMS_KEY)
    if text is None or len(text) != 8 * count or not _HEX.fullmatch(text):
        raise Invalid(f"it lacks the checksums of its {count:,} segments")
    sums = array("I", bytes.fromhex(text))
    if sys.byteorder == "little":
        sums.byteswap()
    return Segments(file, start, start + data_bytes, segment_bytes, sums)
