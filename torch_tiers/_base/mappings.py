"""Memory straight from the operating system, which takes it back as soon as it is let go."""

from __future__ import annotations

from torch_tiers._base.system import Pages, system
from torch_tiers._base.units import format_size
from torch_tiers.errors import BudgetError


def mapping(nbytes: int, kind: type[Pages] = Pages, *, is_sparse: bool = False) -> Pages:
    """Page-aligned zeros, on huge pages where they fit. Raises `BudgetError` if it is refused.

    A sparse mapping gets no huge pages, since one would make much unwritten space resident.
    """
    try:
        return system.pages(kind, nbytes, is_sparse)
    except (OSError, OverflowError) as error:
        raise BudgetError(
            f"The operating system refused {format_size(nbytes)} of memory ({error}). "
            "Free some, or set a lower budget."
        ) from error
