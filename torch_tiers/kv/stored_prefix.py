"""A prefix's layers as JSON, in which a page is a number. docs/file-format.md specifies it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_tiers.errors import StorageError
from torch_tiers.kernels.kv_layout import KvLayout
from torch_tiers.kv.layer_pages import LayerPages
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.kv.snapshot import PagedTensor
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.tiers.runtime.pages import Page, PageSpace

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def encode(value: Any, number: Callable[[Page], int]) -> Any:
    def tagged(kind: str, *parts: Any) -> list[Any]:
        return [kind, *(encode(part, number) for part in parts)]

    match value:
        case None | bool() | int() | float() | str():
            return value
        case Page():
            return number(value)
        case dict():
            return tagged("dict", *value.items())
        case list() | tuple():
            return tagged("list" if isinstance(value, list) else "tuple", *value)
        case torch.dtype() | torch.device():
            return tagged(type(value).__name__, str(value))
        case Tensor():
            data = bytes_of(value.cpu().contiguous().view(-1).view(torch.uint8))
            return tagged("tensor", data.hex(), value.shape, value.dtype, value.device)
        case PagedTensor():
            return tagged("paged", value.pages, value.shape, value.dtype, value.device)
        case LayerPages(shape=PageShape(layout=layout) as shape):
            form = layout.format, layout.dtype, layout.key_width, layout.value_width, layout.exact
            sizes = shape.batch, shape.heads, shape.tokens
            return tagged("kv", value.pages, form, sizes, value.start, value.end, value.device)
    raise StorageError(f"This model's cache holds a {type(value).__name__}, which is not stored.")


@dataclass
class Decoder:
    """Makes the layers without their pages. Keys and values are to serve `tokens` at most."""

    space: PageSpace
    tokens: int
    lacking: list[tuple[list[Page], list[int], torch.device]] = field(default_factory=list)
    """Each list that is still to be filled, with the numbers of its pages and their device."""

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        match [value[0], *map(self.decode, value[1:])]:
            case ["dict", *pairs]:
                return dict(pairs)
            case ["list" | "tuple" as kind, *items]:
                return items if kind == "list" else tuple(items)
            case ["dtype", name]:
                return _DTYPES[name]
            case ["device", name]:
                return torch.device(name)
            case ["tensor", text, shape, dtype, device]:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                bytes_of(tensor.view(-1).view(torch.uint8))[:] = bytes.fromhex(text)
                return tensor.to(device)
            case ["paged", numbers, shape, dtype, device]:
                paged = PagedTensor([], shape, dtype, device)
                self.lacking.append((paged.pages, numbers, device))
                return paged
            case ["kv", numbers, form, sizes, start, end, device]:
                shape = PageShape(KvLayout(*form), *sizes)
                layer = LayerPages(shape, self.space, device, start)
                # It is cut to `tokens` before any use, so its later pages are never missed.
                layer.end, count = end, -(-self.tokens // shape.tokens) - start // shape.tokens
                self.lacking.append((layer.pages, numbers[:count], device))
                return layer
        raise ValueError(f"{value[0]!r} is no part of a prefix")
