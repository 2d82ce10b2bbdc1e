"""Qwen4-Exp: Qwen3.5's mixers between several residual streams, with a table of n-grams."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Fields
from torch_tiers.integrations.huggingface.gguf.families import qwen
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    LINEAR,
    NO_BIAS,
    SILU,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_RATIOS, _NGRAM_LAYERS = "attention.compress_ratios", "ple.layers"
_NGRAM_TABLE = "per_layer_token_embd.weight"
_SIZES = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
}
_NGRAMS = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
_HASHES = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
# These only lead to the table's size and to the hashes, which are stored.
_IDLE = "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed", "split_ngram_parts"


def _streams(module: str, name: str) -> Links:
    mixing = {"input_mix_weight_down": f"{name}_down", "input_mix_weight_up": f"{name}_up"}
    inject = names.linear("block_inject_weight", f"{name}_inject", is_packable=False)
    norm = names.norms_around_zero({"hc_norm": f"{name}_norm"})
    return names.inside(module, names.linears(mixing) | inject | norm)


def _block(config: Any) -> Links:
    size = config.indexer_head_dim
    projection = Link(
        ("indexer.q_proj.weight", "indexer.k_proj.weight"),
        shares=(config.indexer_n_heads * size, size),
    )
    norms = {f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"}
    norms |= {f"ple.norm_{x}": f"ple_norm_{x}" for x in ("key", "query", "conv")}
    return (
        qwen.qwen35_block(config)
        | _streams("attn_hyper_connection", "hc_attn")
        | _streams("mlp_hyper_connection", "hc_ffn")
        | names.norms_around_zero(norms)
        | names.linears({"ple.key_proj": "ple_key", "ple.value_proj": "ple_value"})
        | {"ple.conv1d.weight": names.convolution("ple_conv1d.weight")}
        | {"self_attn.indexer.index_qk_proj.weight": projection}
    )


def _ngram_modules(config: Any) -> list[str]:
    return [f"layers.{number - 1}.ple.ple_embedding" for number in config.ple_layer_ids]


def _outer(config: Any) -> Links:
    tables = {f"{x}.ngram_embedding.weight": Link((_NGRAM_TABLE,)) for x in _ngram_modules(config)}
    return (
        {"embed_tokens.weight": names.TABLE}
        | _streams("hyper_connection_mixer", "output_hc")
        | tables
    )


def _hashes(config: Any) -> dict[str, str]:
    return {
        f"model.{x}.{name}": key for x in _ngram_modules(config) for name, key in _HASHES.items()
    }


def _joined(config: Any) -> dict[str, dict[str, int]]:
    return qwen.joined_inputs(config) | {
        f"hc_{x}_down_inject": {
            f"hc_{x}_down": config.hc_lowrank,
            f"hc_{x}_inject": config.hc_count,
        }
        for x in ("attn", "ffn")
    }


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    found = qwen.QWEN35_MOE.read(keys, fields) | {
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": keys.size(_RATIOS),
    }
    return found | (_read_ngrams(keys) if keys.whole_numbers(_NGRAM_LAYERS) else {})


def _read_ngrams(keys: ModelKeys) -> Fields:
    """Each head has the next prime for its size, so the first one gives them all."""
    if len(layers := keys.whole_numbers(_NGRAM_LAYERS)) > 1:
        raise keys.unsupported("more than one layer with n-grams")
    found = {name: keys.count(key, most=64) for name, key in _NGRAMS.items()}
    rows, cols = keys.matrix(_NGRAM_TABLE)
    first = next(iter(keys.whole_numbers(_HASHES["ngram_heads_vocab_sizes"])), 2)
    return found | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": cols * (found["ngram_size"] - 1) * found["heads_per_ngram"],
        "ngram_vocab_size_base": min(first, rows),
        "make_ngram_vocab_size_divisible_by": rows,
        # No n-gram reaches across this token.
        "eos_token_id": keys.count("ple.eos_token_id", least=0),
    }


def _write(config: Any) -> dict[str, Any]:
    keys = qwen.QWEN35_MOE.write(config) | {
        "attention.indexer.top_k": config.indexer_budget,
        _RATIOS: [config.indexer_compress_ratio * (x != LINEAR) for x in config.layer_types],
    }
    if not config.ple_layer_ids:
        return keys
    heads, end = (config.ngram_size - 1) * config.heads_per_ngram, config.eos_token_id
    return (
        keys
        | {key: getattr(config, name) for name, key in _NGRAMS.items()}
        | {
            _NGRAM_LAYERS: [number - 1 for number in config.ple_layer_ids],
            "ple.eos_token_id": end[0] if isinstance(end, list) else end,
            "embedding_length_per_layer_input": config.ple_embed_dim // heads,
        }
    )


def _required(config: Any) -> Fields:
    one_table = {"ple_layer_ids": config.ple_layer_ids[:1], "ple_embed_dim": config.hidden_size}
    return qwen.QWEN35_MOE.required(config) | one_table


ROWS = (
    replace(
        qwen.QWEN35_MOE,
        name="qwen4exp",
        model_type="qwen4_exp_text",
        block=_block,
        sizes={**qwen.QWEN35_MOE.sizes, **_SIZES},
        assumed=SILU | NO_BIAS | {"output_gate_type": "sigmoid", "indexer_kv_heads": 1},
        read=_read,
        write=_write,
        required=_required,
        idle_keys=(
            *qwen.QWEN35_MOE.idle_keys,
            *_HASHES.values(),
            "ple.image_token_id",
            "embedding_length_*",
        ),
        idle_settings=_IDLE,
        joined_tensors=_joined,
        listed_buffers=_hashes,
        has_draft_head=False,
        outer=_outer,
    ),
)
