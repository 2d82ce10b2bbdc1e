"""Tiny checkpoints with a head for multi-token prediction, named as the published ones are."""

import copy
import re

import torch
import transformers
from decoders import floats
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

_QWEN = {"mtp_num_hidden_layers": 1, "linear_value_head_dim": 16}
_ROUTING = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
}
_LATENT = {
    **{"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4},
    **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32, "head_dim": 16},
}
HEADED = {
    "qwen3.5": _QWEN,
    "qwen3_5_moe_text": _QWEN
    | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"shared_expert_intermediate_size": 64},
    "glm4_moe": _ROUTING,
    "deepseek_v3": _ROUTING | _LATENT,
    "glm4_moe_lite": _ROUTING | _LATENT,
}
_OF_QWEN = {
    **{"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"},
    **{"eh_proj": "mtp.fc", "post_norm": "mtp.norm", "mtp_block": "mtp.layers.0"},
}


def with_head(family="qwen3.5", **overrides):
    """A model, and transformers' own module for its head."""
    torch.manual_seed(0)
    model = floats(family, **HEADED[family] | overrides)
    described = copy.copy(model)
    described.config = config = copy.deepcopy(model.config)
    # Not every config says what transformers' module asks.
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel(described, 1).eval()
    with torch.no_grad():
        for weight in head.layers.parameters():
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight) / 5)
            else:
                weight.normal_(0, config.initializer_range)
    return model, head


def save(folder, model, head):
    """Experts are stored one by one."""
    model.save_pretrained(folder)
    block = f"model.layers.{model.config.get_text_config().num_hidden_layers}"
    starts = {name: f"{block}.{name}" for name in _OF_QWEN}
    starts |= {"post_norm": f"{block}.shared_head.norm", "mtp_block": block}
    tensors = load_file(file := folder / "model.safetensors")
    for own, tensor in head.layers[0].state_dict().items():
        part, _, rest = own.partition(".")
        name = f"{(_OF_QWEN if 'qwen' in model.config.model_type else starts)[part]}.{rest}"
        if (stack := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)) is None:
            tensors[name] = tensor
            continue
        kinds = stack[2].split("_")
        for index, expert in enumerate(tensor):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                tensors[f"{stack[1]}.{index}.{kind}_proj.weight"] = matrix.clone()
    save_file(tensors, file, {"format": "pt"})
    return folder


def head_states(head, ids, states):
    """transformers' head over whole sequences. Each of `ids` came from one of `states`."""
    positions = torch.arange(1, ids.shape[1] + 1)[None]
    cache = transformers.cache_utils.MtpCache(config=head.config)
    return head.forward_layer(0, states, positions, cache, input_ids=ids)
