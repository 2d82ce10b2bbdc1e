"""Every private name of bitsandbytes that the package uses."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers.errors import TiersError

_FLAG = "packing_format_for_cpu"
_INVERSE = "_convert_weight_packed_for_cpu_inverse"


def in_stored_order(functional: Any, weight: Any, state: Any) -> tuple[torch.Tensor, Any]:
    """A 4-bit weight's codes and state, which its CPU kernel may have rearranged in place."""
    inverse = getattr(functional, _INVERSE, None)
    # The flag is set only once the bytes are rearranged, so a weight cannot show that it is gone.
    if inverse is None or _FLAG not in inverse.__code__.co_names:
        raise TiersError(
            f"This bitsandbytes lacks {_INVERSE} or {_FLAG}, so the order of its weights' bytes "
            "is not known. Install 'bitsandbytes==0.50.*', or load the model with "
            "tt.from_pretrained."
        )
    if getattr(state, _FLAG, False):
        weight.data, state = inverse(weight.data, state)
    return weight.data, state
