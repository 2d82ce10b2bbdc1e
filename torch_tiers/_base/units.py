"""Sizes as people type them and read them."""

from __future__ import annotations

import math
import numbers
import re
from fractions import Fraction

from torch_tiers.errors import BudgetError, option

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

Size = int | str
"""Bytes as an integer, or text such as `"8GB"`, `"512MiB"`, `"8g"` or `"50%"`."""

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS[f"{_letter}b"] = 1000**_power
    _UNITS[_letter] = _UNITS[f"{_letter}i"] = _UNITS[f"{_letter}ib"] = 1024**_power

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*|%)", re.ASCII)
_FORMS = 'Write it as "8GB", "8GiB", "512MiB", "8g", "50%" or a whole number of bytes.'


def parse_size(size: Size, name: str = "size", *, limit_bytes: int | None = None) -> int:
    """Bytes in `size`. A percentage is of `limit_bytes`; `name` is the argument to blame.

    `GB` is decimal; `GiB` and a bare `g` are binary. A number without a unit is bytes, and is
    refused between 1 and 1 MiB, where the unit was surely forgotten.

    >>> parse_size("1.5GiB")
    1610612736
    """
    whole = isinstance(size, numbers.Real) and size % 1 == 0
    text = str(int(size)) if whole and not isinstance(size, bool) else size
    typed = option(name, size)
    match = _SIZE.fullmatch(" ".join(text.lower().split())) if isinstance(text, str) else None
    if match is None or (match[2] != "%" and match[2] not in _UNITS):
        raise BudgetError(f"{typed} is not a size. {_FORMS}")
    number, unit = Fraction(match[1]), match[2]
    if unit == "%":
        if limit_bytes is None:
            raise BudgetError(f'{typed}: there is no limit to take a share of. Write "512MiB".')
        if number > 100:
            raise BudgetError(f"{typed} is more than there is. {_FORMS}")
        return int(limit_bytes * number / 100)
    if unit == "" and 0 < number < MiB:
        raise BudgetError(f"{typed} has no unit, and is too small to mean bytes. {_FORMS}")
    return int(number * _UNITS[unit])


def format_size(nbytes: float, *, at_least: bool = False) -> str:
    """A size to three figures in binary units. A need is shown `at_least`, so it can be typed in.

    >>> format_size(3 * 2**29), format_size(3 * 2**29 + 1, at_least=True)
    ('1.50 GiB', '1.51 GiB')
    """
    value = float(nbytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(value) < 1024 or unit == "TiB":
            break
        value /= 1024
    decimals = 0 if unit == "B" or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    if at_least:
        value = math.ceil(value * 10**decimals) / 10**decimals
    return f"{value:.{decimals}f} {unit}"


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
