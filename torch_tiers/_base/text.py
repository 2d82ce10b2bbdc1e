"""Text files as people have them."""

from __future__ import annotations

import codecs

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError

# UTF-32's marks begin with UTF-16's, so they are tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: PathLike) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, without its mark and with `\\n` line ends."""
    file = as_path(path)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {file}: {error.strerror}.") from error
    return decode_text(data, str(file))


def decode_text(data: bytes, name: str) -> str:
    encoding = next((kind for mark, kind in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        # UTF-16 without a mark: spaces and Latin letters have a zero as their high byte.
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise StorageError(
            f"{name} is not UTF-8 or UTF-16 text (at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise StorageError(f"{name} is not a text file: it holds zero bytes.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
