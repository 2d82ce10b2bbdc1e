"""Tells between two tokens, in microseconds, that nothing in a model has been changed."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torch_tiers._base.code_reach import Reach
from torch_tiers._base.torch_private import child_table, dict_version, tensor_tables
from torch_tiers.fusion import linear
from torch_tiers.storage.buffers import bytes_of

_code_of = attrgetter("__code__")


class Stamp:
    """The versions of every dictionary that the modules, their configs and their code consist of.

    It knows only that something has been written. A `Watch` then tells whether that matters.
    """

    def __init__(self, modules: Iterable[nn.Module], reaches: Iterable[Reach]) -> None:
        tables: list[Any] = []
        functions: list[Any] = []
        for module in modules:
            own = [table for table in (child_table(module), *tensor_tables(module)) if table]
            tables += (
                own
                if isinstance(module, (nn.ModuleDict, nn.ParameterDict))
                else [vars(module), *own]
            )
            if linear.has_adapter(module):
                tables.append(module.scaling)
            if hasattr(config := vars(module).get("config"), "__dict__"):
                tables += vars(config), *(v for v in vars(config).values() if type(v) is dict)
        for reach in reaches:
            found = reach.sources()
            tables, functions = tables + found[0], functions + found[1]
        self._tables = [*{id(table): table for table in tables}.values()]
        self._functions = [*dict.fromkeys(functions)]

    def read(self) -> tuple[object, ...]:
        """Equal to an earlier result if nothing has been written since."""
        versions = [*map(dict_version, self._tables)]
        # Any new hook takes the next number.
        return RemovableHandle.next_id, versions, [*map(id, map(_code_of, self._functions))]


class Values:
    """The bytes of some small tensors. A write through `.data` leaves no other trace."""

    MOST_BYTES = 4 << 20

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        flat = [each.detach().contiguous().view(-1) for each in tensors]
        self.are_too_many = sum(each.nbytes for each in flat) > self.MOST_BYTES
        self._views = [bytes_of(each.view(torch.uint8)) for each in flat if not self.are_too_many]
        self.renew()

    def renew(self) -> None:
        self._bytes = b"".join(self._views)

    def are_unchanged(self) -> bool:
        return b"".join(self._views) == self._bytes
