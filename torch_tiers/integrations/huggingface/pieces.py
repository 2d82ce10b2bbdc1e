"""Has a transformers model that trains take long calls through its blocks in pieces."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_tiers._base.mixins import add_mixin
from torch_tiers._base.notes import notes
from torch_tiers._base.transformers_private import mask_functions
from torch_tiers.training.pieces.attention import lazy_mask
from torch_tiers.training.pieces.modules import cut_parts, is_long, may_cut

_KEY = "_tiers_pieces_note"
_lock = threading.Lock()  # Guards `_callers`, and our entry among the mask functions.
_callers: list[int] = []
"""The thread of each call that wants lazy masks."""


def use_pieces(model: Any) -> None:
    """peft may wrap the model before or after. The head is left to the chunked loss."""
    note: dict[str, Any] = {}
    notes(model)["pieces"] = vars(model.base_model)[_KEY] = note
    add_mixin(model.base_model, _TakesPieces)


class _TakesPieces(nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if _KEY not in vars(self) or not may_cut():
            return super().forward(*args, **kwargs)
        cut_parts(self, vars(self)[_KEY])  # At each call, since adapters replace layers.
        with _lazy_masks():
            return super().forward(*args, **kwargs)


@contextlib.contextmanager
def _lazy_masks() -> Iterator[None]:
    """For this thread. A function that someone else has registered stays in its place."""
    (functions, sdpa_mask), thread = mask_functions(), threading.get_ident()
    with _lock:
        _callers.append(thread)
        if functions["sdpa"] is sdpa_mask:
            functions["sdpa"] = _mask
    try:
        yield
    finally:
        with _lock:
            _callers.remove(thread)
            if not _callers and functions["sdpa"] is _mask:
                del functions["sdpa"]  # An entry of the instance, which hid that of its class.


def _mask(*args: Any, **options: Any) -> Tensor | None:
    _, sdpa_mask = mask_functions()
    is_ours = threading.get_ident() in _callers and not args and "q_offset" in options
    if not is_ours or not is_long(options["q_length"]):
        return sdpa_mask(*args, **options)
    # With a rule that all queries share, this takes no memory and tells if a mask is needed at all.
    shared = {"mask_function": lambda batch, head, query, key: key >= 0, "use_vmap": False}
    if (outline := sdpa_mask(**options | shared)) is None:
        return None
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    # Backward reads them again, by when the caller or a cache may have changed its own.
    options |= {name: each.clone() for name, each in options.items() if isinstance(each, Tensor)}

    def rows(start: int, stop: int) -> Tensor:
        queries = {"q_length": stop - start, "q_offset": options["q_offset"] + start}
        return sdpa_mask(**options | queries)

    return lazy_mask(rows, outline.shape, outline.device)
