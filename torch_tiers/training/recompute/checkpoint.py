"""`checkpoint`: trades activation memory for recomputation, on any module."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from torch_tiers._base import pickling
from torch_tiers._base.notes import drop_notes, notes
from torch_tiers._base.paths import PathLike, as_path, cache_folder
from torch_tiers.errors import TiersError
from torch_tiers.training.recompute.blocks import find_blocks
from torch_tiers.training.recompute.estimates import USUAL_STRATEGIES, estimate_checkpointing
from torch_tiers.training.recompute.mixin import cast_roles, replace_roles
from torch_tiers.training.recompute.recorder import Recorder
from torch_tiers.training.recompute.strategies import NoCheckpoint, Strategy, check_strategy

M = TypeVar("M", bound=nn.Module)


def checkpoint(
    module: M,
    strategy: Strategy,
    *,
    offload_activations: bool = False,
    offload_folder: PathLike | None = None,
    example: Any = None,
) -> M:
    """Has the module's blocks drop their activations as `strategy` says, and returns the module.

    Outputs, gradients and `state_dict` keys stay the same. Another call replaces this one, and
    `NoCheckpoint()` removes it. With `offload_activations`, what is still saved goes from a GPU to
    RAM, or from RAM to `offload_folder` (by default the cache folder). With an `example` input,
    the report shows what each strategy would save.

        tt.checkpoint(model, tt.EveryN(2))
    """
    if not isinstance(module, nn.Module):
        raise TiersError(f"checkpoint takes an nn.Module, not a {type(module).__name__}.")
    check_strategy(strategy)
    blocks = find_blocks(module)
    is_removal = type(strategy) is NoCheckpoint and not offload_activations
    if not blocks and not is_removal:
        raise TiersError(
            f"This {type(module).__name__} has no forward and holds only single layers, so there "
            "is nothing to recompute. Pass the module that calls them."
        )
    note: dict[str, Any] = {
        "strategy": repr(strategy),
        "blocks": len(blocks),
        "recomputed": None,
        "offload_activations": bool(offload_activations),
    }
    if example is not None:
        strategies = [strategy, *(other for other in USUAL_STRATEGIES if other != strategy)]
        estimates = estimate_checkpointing(module, example, strategies)
        note["recomputed"] = estimates[strategy].recomputed
        note |= {f"estimated_bytes {each!r}": estimates[each].kept_bytes for each in strategies}
    folder = cache_folder() if offload_folder is None else as_path(offload_folder)
    recorder = Recorder(strategy, len(blocks), folder if offload_activations else None, note)
    replace_roles(module, {} if is_removal else cast_roles(module, blocks, recorder))
    for inner in module.modules():
        drop_notes(inner, "checkpoint")
    if not is_removal or example is not None:
        notes(module)["checkpoint"] = note
        pickling.register(type(module))
    return module
