"""A generous bound on activations, from shapes alone, for a model that cannot run without data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torch_tiers._base.torch_private import tensors_in
from torch_tiers.loading.config_sizes import setting
from torch_tiers.loading.footprint.live_bytes import NODE_BYTES
from torch_tiers.loading.footprint.measure import Footprint
from torch_tiers.training.recompute.blocks import find_blocks

_FP32 = 4
# How many of each kind of tensor are taken to be alive at once.
_WIDE_COPIES, _SCORE_COPIES, _LOGIT_COPIES, _SIGNAL_COPIES = 8, 3, 3, 64
# The ops of one token in a recurrence that is written as a loop.
_LOOP_NODES = 16


def bound(model: Any, rows: tuple[int, int], trains: bool, example: Any, reason: str) -> Footprint:
    """For the batch and the tokens in `rows`. Everything is counted as fp32."""
    (batch, tokens), blocks = rows, len(find_blocks(model))
    config = model.config.get_text_config(decoder=True)
    head, table = model.get_output_embeddings(), setting(config, "vocab_size")
    shapes = [weight.shape for weight in model.parameters() if weight.ndim > 1]
    widest = max((size for shape in shapes for size in shape[-2:] if size != table), default=1)
    hidden = setting(config, "hidden_size", "d_model", default=widest)
    routes = setting(config, "num_experts_per_tok", "moe_topk", default=1)
    # A recurrent layer may write out its state for every token, and attention all of its scores.
    state = setting(config, "state_size", "ssm_state_size", "mamba_d_state", default=1)
    heads = setting(config, "num_attention_heads", "num_heads", default=0)
    per_token = _WIDE_COPIES * widest * max(routes, state // 2) + _SCORE_COPIES * heads * tokens
    logits = _LOGIT_COPIES * table * isinstance(head, nn.Module)
    kv = 2 * hidden * blocks * model.can_generate()
    given = tensors_in(dict(example) if isinstance(example, Mapping) else example)
    signals = sum(t.numel() for t in given if isinstance(t, Tensor) and t.is_floating_point())
    size = batch * tokens * _FP32
    kv_bytes, block_bytes = size * kv, size * per_token
    nbytes = block_bytes + size * logits + _SIGNAL_COPIES * signals * _FP32
    if trains:
        kv_bytes, nbytes = 0, nbytes + kv_bytes + block_bytes
        nbytes += (state > 1) * blocks * tokens * _LOOP_NODES * NODE_BYTES
    return Footprint(kv_bytes, nbytes, block_bytes, blocks, f"a generous bound, since {reason}")
