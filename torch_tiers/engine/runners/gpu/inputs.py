"""What the kernels are told of each row of a pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torch_tiers.engine.sequence import Rows
from torch_tiers.kernels.gpu_ops import MOST_ROWS, Field

_NO_TREE = (1 << 31) - 1


class Addresses(Protocol):
    """Of a sequence's table."""

    start: int
    address: int
    layer_pages: int
    angles_address: int
    angles_stride: int


def inputs_of(parts: list[Rows], tables: Iterable[Addresses]) -> np.ndarray:
    """[`Field` and then each row's path, `MOST_ROWS`]."""
    rows = sum([len(part.tokens) for part in parts])
    fields, row, picked = np.zeros((Field.PATHS + rows, MOST_ROWS), np.int64), 0, 0
    for part, table in zip(parts, tables, strict=True):
        count, past = len(part.tokens), part.sequence.computed
        own, nodes = fields[:, row : row + count], np.arange(part.known, part.known + count)
        own[Field.TOKEN], own[Field.PAST], own[Field.KNOWN] = part.tokens, past, part.known
        own[Field.SLOT] = own[Field.POSITION] = past + nodes
        own[Field.TREE_START] = past if part.parents else _NO_TREE
        own[Field.ENDS, -1] = not part.parents
        for index, node in enumerate(nodes.tolist() if part.parents else ()):
            path = np.add(part.path(node), past)
            fields[Field.PATHS + row + index, : len(path)] = path
            own[Field.POSITION, index] = past + len(path) - 1
        own[Field.PAGE_TABLE], own[Field.LAYER_PAGES] = table.address, table.layer_pages
        own[Field.PLACE] = own[Field.POSITION] + part.sequence.position_offset
        ahead = own[Field.POSITION] - table.start
        own[Field.ANGLES] = table.angles_address + ahead * table.angles_stride
        row += count
        fields[Field.PICK, picked : picked + part.wanted] = range(row - part.wanted, row)
        picked += part.wanted
    return fields


def send(target: Tensor, values: np.ndarray) -> Tensor:
    """Into contiguous memory, with no wait: the driver takes unpinned bytes before it returns."""
    source = torch.from_numpy(values).view(-1).view(torch.uint8)
    target.view(-1).view(torch.uint8)[: len(source)].copy_(source, non_blocking=True)
    return target


def sent(numbers: np.ndarray | list[int], device: torch.device) -> Tensor:
    """As flat int64s."""
    values = np.asarray(numbers, np.int64)
    return send(torch.empty(values.size, dtype=torch.long, device=device), values)
