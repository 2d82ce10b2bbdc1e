"""A whole language model on a GPU, whose blocks keep their own `forward`."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

from torch import nn

from torch_tiers._base.mixins import mixins_of
from torch_tiers._base.notes import read_notes
from torch_tiers.fusion import linear, matchers
from torch_tiers.fusion.block import Fusion
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.whole_model import WholeModel

# So a model that is refused is not probed again at each call.
_fusions: weakref.WeakKeyDictionary[nn.Module, Fusion] = weakref.WeakKeyDictionary()


class GpuModel(WholeModel):
    """The same matchers and probes prove its programs. Only the engine runs them."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.head = dataclasses.replace(self.head, is_native=linear.is_linear(self.head.module))
        self.why_failed: str | None = None
        """Empty once its kernels have given the model's own logits on the GPU."""
        self.why_no_graphs = ""
        self.why_inexact = ""
        """Empty unless a row of a tree has had other bits than alone."""

    def _find_stack(self, model: Any) -> tuple[Any, Any, dict[str, Any]]:
        note = read_notes(model).get("fusion")
        found = [
            (part, child)
            for part in model.modules()
            if "config" in vars(part)
            for child in part.children()
            if type(child) is nn.ModuleList and any(map(matchers.is_block, child))
        ]
        require(note and len(found) == 1, "no block is fused")
        assert note is not None
        return *found[0], note

    def _fusion_of(self, part: nn.Module) -> Fusion:
        is_plain = not mixins_of(part) and "forward" not in vars(part)
        require(is_plain, f"a {type(part).__name__} has another forward")
        return _fusions.get(part) or _fusions.setdefault(part, Fusion({}))


def whole_model_of(model: Any) -> WholeModel:
    return WholeModel(model) if model.device.type == "cpu" else GpuModel(model)
