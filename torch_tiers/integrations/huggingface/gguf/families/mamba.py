"""Mamba-2's mixer, which Granite 4 and Nemotron-H share."""

from __future__ import annotations

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links


def mixer(heads: int, head_size: int, groups: int) -> Links:
    return names.linears({"in_proj": "ssm_in", "out_proj": "ssm_out"}) | {
        "conv1d.weight": names.convolution("ssm_conv1d.weight"),
        "conv1d.bias": names.vector("ssm_conv1d.bias"),
        "dt_bias": names.vector("ssm_dt.bias"),
        "A_log": names.vector("ssm_a", stored_shape=(heads, 1), **names.DECAY),
        "D": names.vector("ssm_d", stored_shape=(heads, 1)),
        "norm.weight": names.vector(
            "ssm_norm.weight", stored_shape=(groups, heads * head_size // groups)
        ),
    }
