"""A tiny model of each architecture that GGUF holds, and tokenizers of both kinds."""

import contextlib
import copy
import functools
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers
from twins import values

from torch_tiers.integrations.huggingface.convert import convert

VOCAB = 512
TEXTS = (
    "Hello, world! It's 2024 and I'LL pay 1234567 for the weights.",
    "  def add(x,y):\n\n\treturn x+y  # camelCase\r\n",
    "na\u00efve \u4e2d\u6587 \U0001f999 <s>the budget</s> <tool>ends",
    "",
)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"

_DENSE = {"num_key_value_heads": 2, "intermediate_size": 256}
_HEADS = _DENSE | {"head_dim": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_FINE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SHARED = _FINE | {"shared_expert_intermediate_size": 64}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 8, "layer_types": ["linear_attention", "full_attention"]}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA_ROPE = {
    "full_attention": _rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_ROUTED |= {"routed_scaling_factor": 1.5}
_GROUPED = _ROUTED | {"n_group": 2, "topk_group": 1}
_LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 64}
_LATENT |= {"num_key_value_heads": 4, "intermediate_size": 256}
_DAMPED = _rope("yarn", mscale=0.707, mscale_all_dim=0.707, **_STRETCH)
_SHARING = {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "sliding_window": 8}
_GEMMA4 = _HEADS | _SHARING | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCAB}
_GRANITE4 = _DENSE | _GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_d_head": "auto"}
_GRANITE4 |= {"shared_intermediate_size": 128, "layer_types": _DELTA_NET["layer_types"]}
_NEMOTRON = _HEADS | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 16, "num_hidden_layers": 3}
_INKLING = {
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "rel_extent": 16,
}
_INKLING |= {"vocab_size": VOCAB + 8, "unpadded_vocab_size": VOCAB, "sliding_window_size": 8}
_INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 32}
_INKLING |= {"num_key_value_heads": 2, "head_dim": 32, "n_layers_per_attn_res_block": 2}
_INKLING |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LFM2 = _DENSE | {"layer_types": ["conv", "full_attention"]}

# fmt: off
SUBJECTS = {
    "llama": ("llama", _DENSE | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", _HEADS | {"tie_word_embeddings": True}
               | _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH)),
    "mistral": ("mistral", _HEADS),
    "mixtral": ("mixtral", _DENSE | _EXPERTS),
    "ministral3": ("ministral3", _HEADS | _rope(
        "yarn", factor=16.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3)),
    "granite": ("granite", _DENSE | _GRANITE),
    "granitemoe": ("granitemoe", _DENSE | _GRANITE | _EXPERTS),
    "qwen2": ("qwen2", _DENSE | _rope("yarn", **_STRETCH)),
    "qwen2_moe": ("qwen2_moe", _DENSE | _SHARED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _HEADS),
    "qwen3_moe": ("qwen3_moe", _HEADS | _FINE | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _HEADS | _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HEADS | _DELTA_NET | _SHARED),
    "gemma3": ("gemma3_text", _HEADS | _WINDOWS | {
        "query_pre_attn_scalar": 48, "rope_parameters": _GEMMA_ROPE}),
    "phi3": ("phi3", _DENSE | {"max_position_embeddings": 1024}
             | {"original_max_position_embeddings": 256}),
    "gpt_oss": ("gpt_oss", _HEADS | _EXPERTS | _WINDOWS | {"max_position_embeddings": 131072}),
    "gpt2": ("gpt2", {}),
    "smollm3": ("smollm3", _DENSE | {"num_hidden_layers": 4}),
    "llama4": ("llama4_text", _HEADS | _EXPERTS | {
        "num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 128}
        | _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH)),
    "qwen3_next": ("qwen3_next", _HEADS | _DELTA_NET | _SHARED),
    "qwen2_vl": ("qwen2_vl", _DENSE),
    "qwen2_5_vl": ("qwen2_5_vl", _DENSE),
    "qwen3_vl": ("qwen3_vl", _HEADS),
    "qwen3_vl_moe": ("qwen3_vl_moe", _HEADS | _FINE),
    "gemma2": ("gemma2", _HEADS | _WINDOWS | {"query_pre_attn_scalar": 32}),
    "gemma3n": ("gemma3n_text", _HEADS | {
        "num_hidden_layers": 22, "num_kv_shared_layers": 2, "sliding_window": 8,
        "vocab_size_per_layer_input": VOCAB}),
    "gemma4": ("gemma4_text", _GEMMA4 | {
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 20.0}),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 256, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "final_logit_softcapping": 30.0}),
    "deepseek_v2": ("deepseek_v2", _LATENT | _ROUTED | _DAMPED | {
        "q_lora_rank": 64, "first_k_dense_replace": 1}),
    "deepseek_v3": ("deepseek_v3", _LATENT | _GROUPED | _DAMPED | {
        "q_lora_rank": 64, "first_k_dense_replace": 1, "scoring_func": "sigmoid"}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | _ROUTED | {
        "q_lora_rank": 64, "first_k_dense_replace": 1, "scoring_func": "sigmoid"}),
    "glm": ("glm", _DENSE),
    "glm4": ("glm4", _HEADS),
    "glm4_moe": ("glm4_moe", _HEADS | _GROUPED | {"attention_bias": True, "use_qk_norm": True}),
    "minimax_m2": ("minimax_m2", _HEADS | _EXPERTS | {"scoring_func": "sigmoid", "rotary_dim": 16}
                   | _rope("default", partial_rotary_factor=0.5)),
    "granite4": ("granitemoehybrid", _GRANITE4 | _EXPERTS),
    "granite4_dense": ("granitemoehybrid", _GRANITE4 | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 128}),
    "granite4_micro": ("granitemoehybrid", _GRANITE4 | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 128,
        "layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON | _GROUPED | {
        "hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 32}),
    "lfm2": ("lfm2", _LFM2),
    "lfm2_moe": ("lfm2_moe", _LFM2 | _FINE | {"num_dense_layers": 1}),
    "qwen4_exp": ("qwen4_exp_text", _HEADS | _DELTA_NET | _SHARED | {
        "hc_lowrank": 32, "ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100,
        "split_ngram_parts": 2, "indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32,
        "indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
        | _rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2])),
    "deepseek_v4": ("deepseek_v4", _ROUTED | _rope("yarn", **_STRETCH) | {
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
        "head_dim": 128, "qk_rope_head_dim": 64, "q_lora_rank": 32, "o_groups": 2,
        "o_lora_rank": 32, "index_n_heads": 8, "index_head_dim": 64, "sliding_window": 8}),
    "inkling2_loop": ("inkling2_loop_text", _INKLING | {
        "loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_gate_rank": 16}),
    "glm5_next": ("glm5_next", _LATENT | _ROUTED | {
        "qk_rope_head_dim": 0, "q_lora_rank": 64, "layer_types": _DELTA_NET["layer_types"],
        "mlp_layer_types": ["dense", "sparse"], "linear_head_dim": 32, "linear_num_heads": 4,
        "index_n_heads": 8, "index_head_dim": 128, "index_topk": 64, "index_kpool": 4,
        "rms_norm_eps": 1e-6}),
    "inkling2": ("inkling2_text", _INKLING),
}
# fmt: on
SENTENCEPIECE = {"mistral", "mixtral", "phi3", *(name for name in SUBJECTS if "gemma" in name)}
SEEING = {name for name in SUBJECTS if "_vl" in name} | {"glm5_next"}
_SIGHT = {"depth": 1, "hidden_size": 16, "embed_dim": 16, "num_heads": 2, "intermediate_size": 16}
_SIGHT |= {"projection_intermediate_size": 16}
_SIGHT |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def tiny_model(name, width=64, **overrides):
    """Its weights are large enough for attention, norms and biases all to matter."""
    model_type, settings = SUBJECTS[name]
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings = {**sizes, **ids, "max_position_embeddings": 256, **settings}
    if name == "phi3":
        pairs = width // 16
        factors = {
            "short_factor": torch.linspace(1, 2, pairs),
            "long_factor": torch.ones(pairs) * 4,
        }
        lists = {key: values.tolist() for key, values in factors.items()}
        settings |= _rope("longrope", partial_rotary_factor=0.5, **lists)
    auto = transformers.AutoModelForCausalLM
    settings = json.loads(json.dumps(settings | overrides))
    if name == "glm":
        settings["head_dim"] = width // 4
    if name in SEEING:
        pairs = settings.get("head_dim", width // 4) // 2
        sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
        # llama.cpp does not read Qwen2-VL's epsilon.
        text = settings | _rope("default", mrope_section=sections) | {"rms_norm_eps": 1e-9}
        text = settings if name == "glm5_next" else text
        settings = {"text_config": text, "vision_config": _SIGHT | {"out_hidden_size": width}}
        auto = transformers.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = auto.from_config(config)
        stored = model.state_dict()
        buffers = (buffer for key, buffer in model.named_buffers() if key in stored)
        for parameter in (*model.parameters(), *buffers):
            if not parameter.is_floating_point():
                continue
            noise = torch.randn_like(parameter)
            parameter.add_(noise, alpha=0.2 if parameter.ndim == 1 else 0.8 * width**-0.5)
        if name == "deepseek_v4":
            model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(VOCAB, 8).argsort()[:, :2])
        if name.startswith("gemma4"):
            # It does not scale its scores, which would leave each query one key.
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight.mul_(0.2)
        if name == "gemma3n":
            # llama.cpp needs it deep, and at full strength its layers would blow rounding up.
            for key, parameter in model.named_parameters():
                parameter.mul_(0.1 if "post_" in key or "q_norm" in key else 1)
    return model.eval()


@functools.cache
def tiny_tokenizer(is_sentencepiece):
    """Trained on this project's README, with fewer tokens than the models have rows."""
    text = (Path(__file__).parents[4] / "README.md").read_text().splitlines()
    special = ["<unk>", "<s>", "</s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        first = special + [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=first, show_progress=False)
        backend.train_from_iterator(text, trainer)
        trained = json.loads(backend.to_str())["model"]
        merges = list(map(tuple, trained["merges"]))
        model = tokenizers.models.BPE(
            trained["vocab"], merges, unk_token="<unk>", byte_fallback=True
        )
        backend = tokenizers.Tokenizer(model)
        spaces = normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")
        backend.normalizer = normalizers.Sequence(list(spaces))
        steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    else:
        steps = pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
        backend.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, **options)
        backend.train_from_iterator(text, trainer)
    backend.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **roles
    )


def saved(folder, name, width=64, **overrides):
    """The model, which is also in `folder` with a tokenizer."""
    model = tiny_model(name, width, **overrides)
    model.save_pretrained(folder)
    tiny_tokenizer(name in SENTENCEPIECE).save_pretrained(folder)
    return model


def saved_for_their_converter(folder, name):
    """As `saved`, with a token for each row, and with no setting that the converter would lose."""
    usual = {"qwen2_moe": {"tie_word_embeddings": False}}
    usual["gemma3"] = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None}
    model = saved(folder, name, **usual.get(name, {}))
    tokenizer = copy.deepcopy(tiny_tokenizer(name in SENTENCEPIECE))
    tokenizer.add_tokens("<|endoftext|>", special_tokens=True)
    tokenizer.add_tokens([f"<unused{index}>" for index in range(len(tokenizer), VOCAB)])
    tokenizer.save_pretrained(folder)
    return model


def exported(folder, name, format="fp32", width=64, **overrides):
    """The model, and the GGUF file that `convert` makes of it."""
    model = saved(folder / name, name, width, **overrides)
    with pytest.warns(match="only the language") if name in SEEING else contextlib.nullcontext():
        convert(folder / name, path := folder / f"{name}.gguf", format=format, progress=False)
    return model, path


def token_ids(count=40):
    return torch.randint(3, VOCAB, (1, count), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits(model, ids=None):
    return model(token_ids() if ids is None else ids).logits[0]


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def rewritten(
    path,
    target,
    keys=None,
    change=lambda name, data: data,
    type=None,
    names=None,
    more=None,
    **options,
):
    """A copy by the `gguf` package, with its matrices in `type`. None drops a key or tensor.

    `names` replaces parts of the tensors' names, and `more` are further tensors.
    """
    reader = gguf.GGUFReader(path)
    fields = {key: x for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    given = {key: field.contents() for key, field in fields.items()} | (keys or {})
    writer = gguf.GGUFWriter(target, given.pop("general.architecture"), **options)
    for key, value in given.items():
        if value is not None:
            is_same = key in fields and key not in (keys or {})
            kinds = fields[key].types if is_same else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *kinds)
    for tensor in reader.tensors:
        if (data := change(tensor.name, np.array(tensor.data))) is None:
            continue
        name = tensor.name
        for old, new in (names or {}).items():
            name = name.replace(old, new)
        if type is not None and data.ndim > 1 and "_inp" not in name:
            writer.add_tensor(name, gguf.quantize(data, type), raw_dtype=type)
        elif data.dtype == np.uint8:
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
        else:
            writer.add_tensor(name, data)
    for name, data in (more or {}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(target.parent.glob(f"{target.stem}*.gguf"))


def stored_values(path):
    """By llama.cpp's names, as the `gguf` package decodes them."""
    tensors = gguf.GGUFReader(path).tensors
    return {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in tensors}


def stored_types(path):
    return {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}


def assert_holds_values_of(model, path):
    """For a Qwen3, whose rows llama.cpp leaves in their order. `gguf` gives the names."""
    architecture = gguf.MODEL_ARCH["QWEN3MOE" if "moe" in model.config.model_type else "QWEN3"]
    names, theirs = gguf.get_tensor_name_map(architecture, 2), stored_values(path)
    for name, weight in model.named_parameters():
        parts = (
            [name.replace("gate_up", x) for x in ("gate", "up")] if "gate_up" in name else [name]
        )
        keys = (names.get_name(x.removesuffix(".weight")) + ".weight" for x in parts)
        expected = torch.cat([theirs.pop(key) for key in keys], 1 if parts[1:] else 0)
        assert torch.equal(values(weight), expected), name
    assert not theirs
