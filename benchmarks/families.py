"""Decoding in the families of large models, and a sigmoid-routed mixture in an eighth of its size.

    python benchmarks/families.py [--rows rates newest large] [--only NAME...] [--layers 24]

The families have random weights in q4, 1,024 wide and 12 deep, and are compared with a Llama of
that shape in bytes of active weights a second: a stack counts by the share that a token picks.
`large` writes 8.5 GB of GLM-4.5's blocks to the cache folder twice, or less with fewer `--layers`.
Run `torch-tiers detect --measure` before it.
"""

import argparse
import time

import torch
from decoders import SHAPE
from experts import answers, streamed  # noqa: F401  A side runs `answers` and `disk`.
from harness import (
    PROMPT_TOKENS,
    Median,
    Row,
    added_mib,
    decode,
    run_side,
    serve_side,
    show,
    token_ids,
)
from llama import disk  # noqa: F401
from random_model import packed_model

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.paths import cache_folder
from torch_tiers._base.units import MiB
from torch_tiers.quant.parameters import stored_bytes
from torch_tiers.tiers.module.needs import repeated_parts

NEW_TOKENS, LARGE_RAM_MIB = 48, 1024
# A token takes as many weights from a mixture as from the Llama's feed-forward part, or nearly.
PICKS = {"num_experts_per_tok": 6, "moe_intermediate_size": 512}
EXPERTS = PICKS | {"n_routed_experts": 32, "n_shared_experts": 1, "n_group": 4, "topk_group": 2}
LOCAL = {"num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512}
LATENT = {
    **{"num_key_value_heads": 8, "q_lora_rank": 384, "kv_lora_rank": 512, "head_dim": 64},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
DEEPSEEK = EXPERTS | LATENT | {"first_k_dense_replace": 1}
MAMBA = {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128}
MOSTLY_LINEAR = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3}
KIMI = {"linear_num_heads": 8, "linear_head_dim": 128}
QWEN4 = {
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 16, "hc_lowrank": 160},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
INDEXER = {"index_n_heads": 8, "index_head_dim": 128}
FAMILIES = {
    "DeepSeek V3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "Kimi Linear": ("KimiLinearForCausalLM", EXPERTS | LATENT | KIMI | MOSTLY_LINEAR),
    "GLM-4.5": ("Glm4MoeForCausalLM", EXPERTS),
    "GLM-5": ("GlmMoeDsaForCausalLM", DEEPSEEK | INDEXER),
    "MiniMax M2": ("MiniMaxM2ForCausalLM", LOCAL),
    "Mistral 4": ("Mistral4ForCausalLM", DEEPSEEK | {"head_dim": 192}),
    "Ministral 3": ("Ministral3ForCausalLM", {}),
    "Llama 4": (
        "Llama4ForCausalLM",
        {"num_local_experts": 8, "intermediate_size": 2048, "intermediate_size_mlp": 4096},
    ),
    "Nemotron-H": (
        "NemotronHForCausalLM",
        EXPERTS
        | {"mamba_num_heads": 32, "moe_shared_expert_intermediate_size": 1024}
        | {"moe_intermediate_size": 1024}
        | {"layers_block_type": ["linear_attention", "moe"] * 5 + ["full_attention", "moe"]},
    ),
    "Granite 4": (
        "GraniteMoeHybridForCausalLM",
        MAMBA | LOCAL | MOSTLY_LINEAR | {"shared_intermediate_size": 512},
    ),
    "LFM2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "conv", "full_attention"] * 4}),
    "Falcon-H1": ("FalconH1ForCausalLM", MAMBA | {"mamba_d_ssm": 2048}),
}
NEWEST = {
    "Qwen4": ("Qwen4ForCausalLM", QWEN4),
    "Qwen4 experimental": (
        "Qwen4ExpForCausalLM",
        QWEN4 | PICKS | {"num_experts": 32, "ple_layer_ids": [2], "ngram_vocab_size_base": 20_000},
    ),
    "DeepSeek V4": (
        "DeepseekV4ForCausalLM",
        PICKS
        | INDEXER
        | {"n_routed_experts": 32, "num_key_value_heads": 1, "head_dim": 512}
        | {"q_lora_rank": 256, "o_groups": 2, "o_lora_rank": 512, "intermediate_size": 512},
    ),
    "GLM-5 Next": (
        "Glm5NextForConditionalGeneration",
        EXPERTS | LATENT | KIMI | INDEXER | {"qk_rope_head_dim": 0, "head_dim": 0},
    ),
    "Inkling 2 Loop": (
        "Inkling2LoopForCausalLM",
        PICKS
        | {"n_routed_experts": 32, "swa_num_attention_heads": 8, "swa_num_key_value_heads": 4}
        | {"n_layers_per_attn_res_block": 3, "unpadded_vocab_size": SHAPE["vocab_size"]}
        | {"loop_layer_index_start": 3, "loop_layer_index_end": 9, "intermediate_size": 512},
    ),
}


def build(class_name, own):
    settings = SHAPE | {"tie_word_embeddings": False} | own
    if "Conditional" in class_name:
        settings = {"text_config": settings, "vision_config": {"depth": 1}}
    return tt.optimize(packed_model(class_name, settings))


def active_bytes(model):
    """What one token reads. A table is only looked up in, and a looped block counts each time."""
    config = model.config.get_text_config()
    decoder, total = model.get_decoder(), stored_bytes(model.get_output_embeddings().weight)
    uses = repeated_parts(model)
    for part in decoder.modules():
        for name, weight in part.named_parameters(recurse=False):
            is_stack = weight.ndim == 3 and name.endswith("_proj")
            share = config.num_experts_per_tok / len(weight) if is_stack else 1
            if not isinstance(part, torch.nn.Embedding):
                total += stored_bytes(weight) * share * uses.get(part, 1)
    return total


def rate(model):
    # A random model would repeat one token, and so pick the same experts for ever.
    speed = decode(model, token_ids(PROMPT_TOKENS), NEW_TOKENS, repetition_penalty=100.0)
    return speed * active_bytes(model) / 1e9


def rates(families, target, arguments):
    """Each family takes turns with the Llama, since a shared host's speed drifts."""
    llama, rows = build("LlamaForCausalLM", {}), []
    for name in filter((arguments.only or families).__contains__, families):
        model = build(*families[name])
        _warming, *rounds = [(rate(model), rate(llama)) for _ in range(arguments.rounds + 1)]
        ours, theirs = map(Median, zip(*rounds, strict=True))
        runner = tt.report(model).notes["engine"]["runner"]
        rows.append(Row(f"{name} ({runner}), GB/s", ours, "Llama", theirs, target))
    return rows


def large_model(layers):
    folder = cache_folder() / "benchmarks" / f"sigmoid-mixture-{layers}"
    if not (folder / "config.json").exists():
        settings = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
        settings |= {"head_dim": 128, "n_routed_experts": 128, "moe_intermediate_size": 768}
        settings |= {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 0}
        settings |= {"num_hidden_layers": layers, "vocab_size": SHAPE["vocab_size"]}
        tt.save(packed_model("Glm4MoeForCausalLM", settings, shares_bytes=True), folder)
    return str(folder)


def lora_step(name, ram_mib, tokens=64):
    import peft

    with torch.inference_mode(False), torch.enable_grad():
        lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
        # peft imports other libraries at its first use, which is no part of the model's memory.
        peft.get_peft_model(torch.nn.ModuleDict({"q_proj": torch.nn.Linear(8, 8)}), lora)
        tt.plan(name)
        start_bytes, ids = hardware.restart_peak(), token_ids(tokens)
        options = {"ram": ram_mib * MiB, "context": tokens, "training": True, "progress": False}
        model = peft.get_peft_model(tt.from_pretrained(name, **options), lora).train()
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        start = time.perf_counter()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return {"seconds": time.perf_counter() - start, "peak": added_mib(start_bytes)}


def large(arguments):
    name, label = large_model(arguments.layers), "Sigmoid-routed mixture"
    ram_mib = max(LARGE_RAM_MIB * arguments.layers // 24, 320)
    rows = streamed(label, name, (ram_mib,), 32, arguments.rounds)
    step = run_side(lora_step, name=name, ram_mib=ram_mib)
    title = f"{label}, peak of a LoRA step of {step['seconds']:.0f} s"
    return [*rows, Row(title, step["peak"], "MiB", ram_mib, most=1)]


ROWS = {
    "rates": lambda arguments: rates(FAMILIES, 0.8, arguments),
    "newest": lambda arguments: rates(NEWEST, 0.6, arguments),
    "large": large,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--only", nargs="+", choices=FAMILIES | NEWEST, metavar="NAME")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    tt.detect().tune()
    show([row for name in arguments.rows for row in ROWS[name](arguments)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
