"""MiniMax M2."""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EXPERTS,
    GATING,
    SIGMOID,
    SILU,
    WIDTH,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links


def _block(config: Any) -> Links:
    bias = names.router_bias("mlp.e_score_correction_bias")
    return names.norms(names.NORMS | names.HEAD_NORMS) | names.attention() | names.experts() | bias


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    keys.expect(GATING, SIGMOID)
    keys.expect("expert_weights_norm", True)
    return {}


ROWS = (
    Architecture(
        "minimax-m2",
        "minimax_m2",
        _block,
        WIDTH | EXPERTS,
        assumed=SILU,
        read=_read,
        write=lambda config: {
            GATING: SIGMOID,
            "expert_feed_forward_length": config.intermediate_size,
        },
        rotates_part=True,
        can_tie=False,
    ),
)
