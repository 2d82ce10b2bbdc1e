"""Text files as people have them."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError


def read_text(path: PathLike) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, without its mark and with `\\n` line ends."""
    file = as_path(path)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {file}: {error.strerror}.") from error
    return decode_text(data, str(file))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StorageError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def decode_text(data: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise StorageError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
