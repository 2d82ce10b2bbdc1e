"""Settings beyond the usual ones, for both engines to keep or for the export to refuse."""

import json

import transformers
from gguf_subjects import TEMPLATE, tiny_model, tiny_tokenizer
from tokenizers import AddedToken, normalizers, processors

from torch_tiers.integrations.huggingface.convert import convert

ENDS = [2, 300, 301, 302]
CHATS = (
    "<s>user: the budget</s><s> model</s> and</s>\n\nthe weights<tool> of<tool>a",
    " the leading space",
    "the first word , then\n\n  na\u00efve \u4e2d\u6587",
)


def yarn(**settings):
    stretch = {"factor": 4.0, "original_max_position_embeddings": 64}
    return {"rope_type": "yarn", "rope_theta": 1000.0, **stretch, **settings}


def _rotating(name, rope):
    return name, {"rope_parameters": rope}


def _gemma(full, sliding):
    return _rotating("gemma3", {"full_attention": full, "sliding_attention": sliding})


_PLAIN = {"rope_type": "default", "rope_theta": 100.0}
_HEAT = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 16}

KEPT_CONFIGS = {
    "truncate": _rotating("llama", yarn(truncate=False)),
    "attention_factor": _rotating("llama", yarn(attention_factor=1.6)),
    "qwen attention_factor": _rotating("qwen3", yarn(attention_factor=0.7)),
    "mscale": _rotating("qwen2", yarn(mscale=3.0, mscale_all_dim=0.5)),
    "betas": _rotating("granite", yarn(beta_fast=4.0, beta_slow=2.0, attention_factor=1.3)),
    "ministral ramp": _rotating("ministral3", yarn(truncate=False, beta_fast=2.0, **_HEAT)),
    "ministral plain": _rotating("ministral3", _PLAIN | _HEAT),
    "gemma yarn": _gemma(yarn(), _PLAIN),
    "deepseek mscale": _rotating("deepseek_v3", yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek without a rank": ("deepseek_v2", {"q_lora_rank": None}),
    "granite with groups": ("granite4", {"mamba_n_groups": 2, "position_embedding_type": "rope"}),
    "granite mixture without mamba": (
        "granite4",
        {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    ),
    "idle window": ("phi3", {"sliding_window": 1024}),
}
REFUSED_CONFIGS = {
    "truncate": _rotating("qwen2", yarn(truncate=False)),
    "beta_fast": _rotating("qwen3", yarn(beta_fast=2.0)),
    "'truncate': True": _rotating("gpt_oss", yarn(truncate=True)),
    "linear": _gemma(_PLAIN, _PLAIN | {"rope_type": "linear", "factor": 2.0}),
    "rope_parameters": _gemma(yarn(attention_factor=1.6), _PLAIN),
    "sliding_window=8": ("mistral", {"sliding_window": 8}),
    "sliding_window=9": ("phi3", {"sliding_window": 9}),
    "sliding_window=10": ("llama", {"sliding_window": 10}),
    "is_causal": ("llama", {"is_causal": False}),
    "topk_method": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1},
    ),
    "rope_interleave": ("deepseek_v3", {"rope_interleave": False}),
    "no_rope_layers": ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}),
    "use_qk_norm": ("llama4", {"use_qk_norm": False}),
    "query_pre_attn_scalar": ("gemma2", {"query_pre_attn_scalar": 48}),
    "routed_scaling_factor": ("lfm2_moe", {"routed_scaling_factor": 2.0}),
    "layers_block_type": ("nemotron_h_moe", {"hybrid_override_pattern": "-*E"}),
    "positions of deepseek2": _rotating("deepseek_v3", yarn()),
    "qkv_bias": ("qwen2_moe", {"qkv_bias": False}),
    "norm_topk_prob": ("qwen3_moe", {"norm_topk_prob": False}),
}


def llama_tokenizer(**options):
    pieces = json.loads(tiny_tokenizer(True).backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, pieces["merges"]))
    tokenizer = transformers.LlamaTokenizer(pieces["vocab"], merges, add_bos_token=True, **options)
    tokenizer.chat_template = TEMPLATE
    return with_token(tokenizer, "<tool>")


def byte_tokenizer(**steps):
    own = tiny_tokenizer(False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own.backend_tokenizer, chat_template=TEMPLATE, **own.special_tokens_map
    )
    for name, step in steps.items():
        setattr(tokenizer.backend_tokenizer, name, step)
    return tokenizer


def with_token(tokenizer, text, **options):
    tokenizer.add_tokens([AddedToken(text, **options)])
    return tokenizer


def _past_the_model():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(20)])
    tokenizer.chat_template += "<new19>"
    return tokenizer


_TWO_STARTS = processors.TemplateProcessing("<s> <unk> $A", None, [("<s>", 1), ("<unk>", 0)])

KEPT_TOKENIZERS = {
    "legacy=False": lambda: llama_tokenizer(legacy=False),
    "no prefix": lambda: llama_tokenizer(add_prefix_space=False),
    "added words": lambda: with_token(byte_tokenizer(), "the first"),
}
REFUSED_TOKENIZERS = {
    "legacy=True": lambda: llama_tokenizer(legacy=True),
    "lowercase": lambda: byte_tokenizer(normalizer=normalizers.Lowercase()),
    "nfkc": lambda: byte_tokenizer(normalizer=normalizers.NFKC()),
    "two starts": lambda: byte_tokenizer(post_processor=_TWO_STARTS),
    "lstrip": lambda: with_token(byte_tokenizer(), "<x>", lstrip=True),
    "rstrip": lambda: with_token(byte_tokenizer(), "<x>", rstrip=True),
    "single_word": lambda: with_token(byte_tokenizer(), "xyz", single_word=True),
    "past the model": _past_the_model,
}


def exported_with(folder, tokenizer=None, **generation):
    """A tiny Llama's file, by way of `folder / "source"`."""
    model = tiny_model("llama")
    model.generation_config.update(**generation)
    model.save_pretrained(folder / "source")
    (tokenizer or tiny_tokenizer(False)).save_pretrained(folder / "source")
    convert(folder / "source", path := folder / "a.gguf", format="fp32", progress=False)
    return path
