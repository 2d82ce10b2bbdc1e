"""Runs decoder blocks as native programs.

An optional layer: `optimize` imports it for a model that has transformers modules, and nothing
depends on it. docs/fusion.md says what it covers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_tiers._base import transformers_private
from torch_tiers._base.mixins import add_mixin, can_remove_mixin, remove_mixin
from torch_tiers._base.notes import drop_notes, notes
from torch_tiers.fusion import matchers
from torch_tiers.fusion.block import KEY, Fused, FusedStack, Fusion, Verdict, blocks_name, last_norm
from torch_tiers.fusion.matchers import connections, encoder_decoder, sparsity
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.quant.tensor import QuantizedTensor


def fuse(module: nn.Module) -> None:
    """Fuses each block that passes the probe, or else its halves. The notes tell of the others."""
    blocks = list(dict.fromkeys(_blocks_in(module)))
    # The engine takes a model with one fused stack, so a language model's encoders are left alone.
    decoders = [block for block in blocks if not encoder_decoder.is_block(block)]
    if not (blocks := decoders or blocks):
        return
    transformers_private.check_names()
    note: dict[str, Any] = {
        "blocks": len(blocks),
        "fused_blocks": 0,
        "unfused_blocks": {},
        "fused_halves": 0,
        "fused_calls": 0,
        "ordinary_calls": {},
    }
    for part in module.modules():
        drop_notes(part, "fusion")
        if can_remove_mixin(part, Fused):
            remove_mixin(part, Fused)
        vars(part).pop(KEY, None)
    notes(module)["fusion"] = note
    reasons: Counter[str] = Counter()
    for block in blocks:
        # Sparse attention declines a padded batch, which must not cost the other half its program.
        is_sparse = any(map(sparsity.is_sparse, block.children()))
        halves = _fuse_parts(block, note) if is_sparse else 0
        if reason := _try_to_fuse(block, note):
            reasons[reason] += 1
            note["fused_halves"] += halves if is_sparse else _fuse_parts(block, note)
    note.update(fused_blocks=len(blocks) - reasons.total(), unfused_blocks=dict(reasons))
    for stack in filter(blocks_name, module.modules()):
        if stack is not module:  # The module that was handed in keeps its class.
            add_mixin(stack, FusedStack)
            vars(stack)[KEY] = Fusion(note)
        if decoders and not reasons and (norm := last_norm(stack)) is not None:
            _try_to_fuse(norm, {"fused_calls": 0, "ordinary_calls": {}})


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    if matchers.is_block(module) or encoder_decoder.is_block(module):
        yield module
    else:
        for child in module.children():
            yield from _blocks_in(child)


def _fuse_parts(module: nn.Module, note: dict[str, Any]) -> int:
    """Of a block or a mixture that is not fused as a whole. Gives how many."""
    count = 0
    for part in matchers.fusable_parts(module):
        # A connection is in fp32 in any model.
        if not _try_to_fuse(part, note, module if connections.is_connection(part) else part):
            count += 1
        elif matchers.is_mixture(part):
            count += _fuse_parts(part, note)
    return count


def _try_to_fuse(module: nn.Module, note: dict[str, Any], whole: nn.Module | None = None) -> str:
    """Gives the reason if it cannot. It is left alone if all of `whole`, or of it, is in fp32."""
    weights = [weight for weight in (whole or module).parameters() if weight.ndim > 1]
    plain = [w for w in weights if w.dtype is torch.float32 and not isinstance(w, QuantizedTensor)]
    if len(plain) == len(weights) > 0:
        return "the weights are in fp32"
    # Before the verdict, which holds only while the module gains no attribute.
    fusion = vars(module)[KEY] = Fusion(note)
    fusion.verdict = Verdict(module)
    if reason := _why_not_bound(module, fusion.verdict):
        del vars(module)[KEY]
    else:
        add_mixin(module, Fused)
    return reason


def _why_not_bound(module: nn.Module, verdict: Verdict) -> str:
    if verdict.match is None:
        return verdict.reason
    try:
        verdict.match.executor.bind_to(module)
    except NotFusable as reason:
        return str(reason)
    return ""
