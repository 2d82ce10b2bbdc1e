"""Runs the decoder blocks that most open models share as a few native calls each.

An optional layer: `optimize` imports it for a model that has transformers modules, and nothing
depends on it. docs/fusion.md says what it covers.
"""

from __future__ import annotations

from collections import Counter

from torch import nn

from torch_tiers._base import transformers_private
from torch_tiers._base.mixins import add_mixin
from torch_tiers._base.notes import drop_notes, notes
from torch_tiers.decode import stack
from torch_tiers.decode.block import KEY, Fused, Fusion, Verdict
from torch_tiers.decode.matchers import is_candidate


def fuse(module: nn.Module) -> None:
    """Fuses each block that passes the probe, and tells of the others in the module's notes."""
    blocks = [part for part in module.modules() if is_candidate(part)]
    if not blocks:
        return
    transformers_private.check_names()
    verdicts = [Verdict(block) for block in blocks]
    note = {
        "blocks": len(blocks),
        "fused_blocks": sum(verdict.runner is not None for verdict in verdicts),
        "unfused_blocks": dict(Counter(v.reason for v in verdicts if v.runner is None)),
        "fused_calls": 0,
        "ordinary_calls": {},
        "whole_stack_steps": 0,
    }
    for part in module.modules():
        drop_notes(part, "fusion")
    notes(module)["fusion"] = note
    for block, verdict in zip(blocks, verdicts, strict=True):
        if verdict.runner is not None:
            add_mixin(block, Fused)
        if isinstance(block, Fused):
            vars(block)[KEY] = Fusion(note, verdict)
    for part in module.modules():
        # The module that was handed in keeps its class.
        if part is not module and stack.is_candidate(part):
            add_mixin(part, stack.FusedStack)
            vars(part)[KEY] = stack.StackFusion(note)
