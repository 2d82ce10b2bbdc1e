"""Every type of causal language model that transformers has, and their vision wrappers, tiny.

>>> build("qwen3_vl wrapper")(torch.ones(1, 3, dtype=torch.long)).logits.shape
torch.Size([1, 3, 256])
"""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from torch_tiers.engine.prefill.twin_config import TwinSize, layer_count, shrink

# Windows end inside a chunk of 64 tokens, and are not those of the probe's twin.
SIZE = TwinSize(heads=4, vocab=256, length=24, positions=512, layers=4)
_TOWER = dataclasses.replace(SIZE, length=1 << 12, layers=1)
FIRST_TOKEN, LAST_TOKEN = 8, 200
"""Of ordinary text. Those that stand for pictures come after."""

CLASSES = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CLASSES |= {
    f"{kind} wrapper": name
    for kind, name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
    if CLASSES.get(kind) != name
}

_HEAD = {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SECTIONS = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_HALF = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
_VISION_START = {"vision_start_token_id": 240}
_TWO_KINDS = ["sliding_attention", "full_attention"]
_SHARED = {"num_hidden_layers": 4, "layer_types": _TWO_KINDS * 2, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED | {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
_HYBRID = ["linear_attention", "full_attention"]
# With few heads several keys score zero, and torch breaks that tie by the length of the call.
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SMALL_CODEC = {"codebook_size": 16, "base_channels": 32, "channel_multiplier": [1]}
_PICTURE_NAMES = {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254, "IMGIMGAZ": 253}}

# By type of config, what its defaults lack, or where they are unlike the published models.
# fmt: off
_SETTINGS = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEAD),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text",
                     "glm_ocr_text"), _SECTIONS),
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text"), _HALF),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA4),
    **dict.fromkeys(("chameleon", "emu3"), _PICTURE_NAMES),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), _VISION_START),
    "apertus1p5": {"image_token_offset": 208, "audio_token_offset": 224},
    "apertus1p5_vision_tokenizer": _SMALL_CODEC,
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 16, "num_filters": 4},
    "emu3_vqgan": _SMALL_CODEC,
    "blt": {"use_cache": False, "encoder_hash_byte_group_vocab": 64},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"layer_types": _TWO_KINDS, "rope_parameters": dict.fromkeys(
        _TWO_KINDS, _SECTIONS["rope_parameters"])},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
             "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_top_k": 2}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1,
             "n_output_layers": 1, "layer_types": None},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_out_dim": 64, "adapter_input_size": 64},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "dots3_note_text": {"head_dim": 32},
    "dots1": _EXPERTS,
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "gemma3n_text": _SHARED | {"intermediate_size": 128, "activation_sparsity_pattern": [0.9] * 4},
    "glm5_next_text": {"index_kpool": 4},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2",
                        "spatial_target_layers": []},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 1},
    "hunyuan_vl_text": _HEAD | {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": _SMALL_CODEC | {"num_embeddings": 64},
    "kolibri1_1": {"index_layers": [4], "index_compression": 4, "index_num_heads": 2,
                   "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"num_hidden_layers": 4, "moe_layers": [1, 3]},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 24, "indexer_compress_ratio": 4},
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text"), _INDEXER),
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"],
                 "local_attn_chunk_length": 5},
    "step3p5": {"sliding_window": 24},
    "xlstm": {"num_blocks": 2, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3,
              "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}
# fmt: on

_NEEDS_PICTURE = "it takes no prompt without a picture"
NOT_BUILT = {
    **dict.fromkeys(
        ("gemma3n", "fast_vlm wrapper", "perception_lm wrapper"), "its encoder needs timm"
    ),
    "shieldgemma2 wrapper": "transformers does not load what it saves; its class is gemma3's",
    "inkling_mm_model wrapper": "it needs scipy",
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "it runs only on another model's states"
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "it takes codebooks of sound, not text"),
    **dict.fromkeys(("pi0 wrapper", "pi05 wrapper"), "it gives a robot's actions, not text"),
    **dict.fromkeys(
        (f"{kind} wrapper" for kind in ("blip", "blip-2", "idefics", "instructblip", "kosmos-2")),
        _NEEDS_PICTURE,
    ),
    "instructblipvideo wrapper": _NEEDS_PICTURE,
    **{
        f"{kind} wrapper": "it is an encoder-decoder"
        for kind in (
            *("florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop"),
            *("vision-encoder-decoder", "diffusion_gemma"),
        )
    },
}


def tiny_config(name, **text_settings):
    kind = name.split()[0]
    config = transformers.AutoConfig.for_model(kind)
    wanted = getattr(transformers, CLASSES[name]).config_class
    if config.sub_configs and isinstance(config.get_text_config(), wanted):
        config = config.get_text_config()
    text = config.get_text_config(decoder=True) if config.sub_configs else config
    return type(config).from_dict(_shrunk(config, text, text_settings))


def _shrunk(config, text, text_settings):
    settings = config.to_dict()
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    parts = {k: v for k, v in parts.items() if v is not None and v.model_type}
    # A part is shrunk by its own sizes.
    settings = {name: value for name, value in settings.items() if name not in parts}
    if config is text:
        small = shrink(settings, dataclasses.replace(SIZE, layers=_layers(settings)))
        small |= {"is_decoder": True} if "is_decoder" in small else {}
    else:
        small = shrink(settings, _TOWER)
        small |= {name: 1 for name in ("depth", "encoder_layers") if name in small}
    special = (k for k, v in small.items() if re.search("token_(id|index)$", k) and type(v) is int)
    for index, name in enumerate(special):
        if small[name] >= FIRST_TOKEN:
            small[name] = SIZE.vocab - 1 - index
    small |= {name: _shrunk(part, text, text_settings) for name, part in parts.items()}
    own = _SETTINGS.get(config.model_type, {}) | (text_settings if config is text else {})
    return small | copy.deepcopy(own)


def _layers(settings):
    """Enough for each kind of layer."""
    count = layer_count(settings)
    lists = [v for k, v in settings.items() if "type" in k and type(v) is list and len(v) == count]
    return max([2, *(each.index(kind) + 1 for each in lists for kind in each)])


def build(name, **text_settings):
    """Seeded, in float32 and eval mode, with products that keep the size of their inputs."""
    model_class, config = getattr(transformers, CLASSES[name]), tiny_config(name, **text_settings)
    with torch.device("meta"):
        count = sum(each.numel() for each in model_class(copy.deepcopy(config)).parameters())
    assert count < 30e6, f"{name} has {count:,} weights"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config).float().eval()
        table = model.get_input_embeddings().weight
        for weight in filter(torch.is_floating_point, model.parameters()):
            if weight.ndim > 1:
                weight.normal_(std=1.0 if weight is table else weight.shape[-1] ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.generation_config.use_cache = getattr(config, "use_cache", True)
    return model
