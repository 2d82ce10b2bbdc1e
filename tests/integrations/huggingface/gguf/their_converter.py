"""Runs llama.cpp's converter on folders, in a process of its own since it has its own `gguf`.

    python their_converter.py LLAMA_CPP_SOURCE FOLDER...

Each folder gets `theirs.gguf`, and `joined.gguf` with all joined that the converter can join. The
converter knows checkpoints as their makers publish them, which is not always as transformers saves
them, so they are changed first.
"""

import json
import multiprocessing
import re
import sys
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer  # noqa: F401  Once, for all the forks.

OLDER_LAYER_TYPES = {
    "granitemoehybrid": {"full_attention": "attention", "linear_attention": "mamba"},
    "qwen4_exp_text": {"indexed_attention": "full_attention"},
}
OF_A_MIXTURE = "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"
DEEPSEEK_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
}


def published_config(config):
    kind, text = config["model_type"], config.get("text_config", config)
    if older := OLDER_LAYER_TYPES.get(kind):
        config["layer_types"] = [older.get(each, each) for each in config["layer_types"]]
    elif kind == "nemotron_h":
        signs = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(map(signs.get, config.pop("layers_block_type")))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        for name in OF_A_MIXTURE * ("E" not in pattern):
            del config[name]
    elif kind == "gpt2":
        config["n_ctx"] = config["n_positions"]
    elif kind == "glm":
        config["layernorm_epsilon"] = config["rms_norm_eps"]
    elif kind == "deepseek_v4":
        ratios = [config["compress_rates"].get(each, 0) for each in config["layer_types"]]
        far = config.pop("rope_parameters")["compress"]
        scaling = {name: far[name] for name in ("factor", "original_max_position_embeddings")}
        config |= {"compress_ratios": ratios, "rope_scaling": scaling | {"rope_type": "yarn"}}
        config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    elif kind == "glm5_next":
        sizes = {"num_heads": text["linear_num_heads"], "head_dim": text["linear_head_dim"]}
        sizes |= {"short_conv_kernel_size": 4, "gate_lower_bound": text["linear_lower_bound"]}
        text |= {"linear_attn_config": sizes, "mla_use_nope": True}
        text["first_k_dense_replace"] = text["mlp_layer_types"].count("dense")
    elif kind == "inkling2_loop_text":
        names = {"core_start": "layer_index_start", "core_end": "layer_index_end"}
        names |= {"num_passes": "num_passes", "gate_rank": "gate_rank"}
        loop = {theirs: config[f"loop_{own}"] for theirs, own in names.items()}
        config["loop_config"] = loop | {"is_varloop": False}
    return config


def published_tensors(kind, tensors):
    for name, tensor in tensors.items():
        if kind == "qwen3_vl_moe" and ".experts." in name:
            tensor = tensor.mT
        elif kind == "gemma3n_text" and re.search(r"\.[01]\.self_attn\.[kv]_", name):
            # For the last two layers, which do not use them.
            yield name.replace("layers.", "layers.2"), torch.ones_like(tensor)
        elif kind == "deepseek_v4":
            for own, theirs in DEEPSEEK_NAMES.items():
                name = name.replace(own, theirs)
        yield name, tensor.clone(memory_format=torch.contiguous_format)


def converter_for(config, is_sentencepiece):
    import conversion

    theirs = conversion.get_model_class(config["architectures"][0])
    theirs = getattr(theirs, "Ministral3Model", theirs)

    class Converter(theirs):
        """Theirs knows only published tokenizers, by a hash, and some by their special tokens."""

        model_arch, no_mtp = theirs.model_arch, True

        def get_vocab_base_pre(self, tokenizer):
            return "smollm"

        if not config["model_type"].startswith(("gemma4", "inkling")):
            set_vocab = theirs._set_vocab_llama_hf if is_sentencepiece else theirs._set_vocab_gpt2

        def _write_mxfp4_expert_tensor(self, block, part, kind):
            """DeepSeek V4's experts are floats here."""
            experts = range(config["n_routed_experts"])
            names = [f"layers.{block}.ffn.experts.{index}.{part}.weight" for index in experts]
            stack = torch.stack([self.model_tensors[name]() for name in names])
            self.gguf_writer.add_tensor(self.format_tensor_name(kind, block), stack.numpy())
            return names

    return Converter


def convert(folder):
    import gguf

    config = published_config(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    weights = folder / "model.safetensors"
    save_file(dict(published_tensors(config["model_type"], load_file(weights))), weights)
    is_sentencepiece = json.loads((folder / "tokenizer.json").read_text())["model"]["byte_fallback"]
    # A published `tokenizer.model` has scores that fall with the id. Without one, all are equal.
    gguf.LlamaHfVocab.get_token_score = lambda _, token_id: -float(token_id)
    converter = converter_for(config, is_sentencepiece)
    can_join = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[converter.model_arch]
    for name, joins in (("theirs", False), ("joined", True)):
        options = {"fuse_qkv": joins, "fuse_gate_up_exps": joins and can_join, "eager": True}
        # Otherwise it asks transformers, which would change these back.
        if config["model_type"] in ("nemotron_h", "qwen4_exp_text", "deepseek_v4"):
            options["hparams"] = json.loads(json.dumps(config))
        converter(folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf", **options).write()


def convert_or_note(folder):
    try:
        convert(folder)
    # The test of that folder fails with this, and the others go on.
    except Exception:
        (folder / "failure.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:0] = str(source), str(source / "gguf-py")
    # One model's conversion changes the tables of names for the next.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.map(convert_or_note, folders, chunksize=1)
