"""Models of every kind at their least budgets. As a script, it prints each peak as a line of JSON.

python tests/budget_cases.py llama t5    # Without names, all of them.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import transformers
from budget_inputs import inputs_for
from forked_peaks import in_child
from tiny_models import GQA, HEAD, VIT, recipe

import torch_tiers as tt
from torch_tiers.integrations.huggingface import loader  # noqa: F401  A budget leaves out imports.

NEW_TOKENS = 4
# fmt: off
_WIDER = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim"), 256),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim"), 1536),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 1536),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "n_layers"), 3),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_target_positions"), 1024),
    "moe_intermediate_size": 256, "head_dim": 64, "d_kv": 64, "sliding_window": 128,
    "image_size": 128, "max_source_positions": 500, "num_mel_bins": 80, "conv_dim": (256, 256),
    "embedding_size": 64, "embed_dim": 96,
}
_DELTA_NET = HEAD | {
    "layer_types": ["linear_attention"] * 2 + ["full_attention"], "linear_num_key_heads": 4,
    "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
_OTHER_RECIPES = {
    "qwen3_5": ("Qwen3_5ForCausalLM", _DELTA_NET),
    "qwen3_next": ("Qwen3NextForCausalLM", _DELTA_NET | {
        "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 256}),
    "smolvlm": ("SmolVLMForConditionalGeneration", {
        "text_config": GQA | {"model_type": "llama"}, "vision_config": VIT, "image_token_id": 159,
        "scale_factor": 4, "pad_token_id": 0}),
}
# fmt: on


@dataclass(frozen=True)
class Case:
    """A tiny architecture made 256 wide. Sizes left at 0 are drawn, seeded by the name."""

    architecture: str
    settings: dict = field(default_factory=dict)
    batch: int = 0
    context: int = 0
    dtype: str = "float32"
    picture_tokens: int = 0
    tiles: int = 0
    trains: bool = True
    also_adapted: tuple = ()


_PLAIN = """llama mistral qwen3 gemma2 phi3 gpt2 gpt_neox bloom falcon mixtral qwen2_moe granitemoe
gpt_oss deepseek_v3 bert modernbert deberta_v2 t5 bart vit swin convnext whisper wav2vec2
clip"""
CASES = {name: Case(name) for name in _PLAIN.split()} | {
    "llama in bfloat16": Case("llama", dtype="bfloat16"),
    # Its one linear layer is the last, so no gradient would go through a block.
    "resnet": Case("resnet", also_adapted=(torch.nn.Conv2d,)),
    "mamba": Case("mamba", batch=1, context=256),
    # Its loop over tokens makes a large graph, and states that are small enough for the heap.
    "deep mamba": Case("mamba", {"num_hidden_layers": 24, "state_size": 48}, 1, 64),
    "long mamba": Case("mamba", {"num_hidden_layers": 8, "state_size": 48}, 1, 512, trains=False),
    "jamba": Case("jamba", batch=1, context=256),
    "mamba2": Case("mamba2", {"head_dim": 64, "num_heads": 8, "chunk_size": 64}, 2, 768),
    "qwen3_5": Case("qwen3_5", batch=2, context=768),
    "qwen3_next": Case("qwen3_next", batch=2, context=768),
    "lfm2": Case("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    "llava": Case("llava", picture_tokens=64),
    "gemma3": Case("gemma3", picture_tokens=4),
    "smolvlm": Case("smolvlm", batch=1, context=256, picture_tokens=16 * 13, tiles=13),
    "large vocabulary": Case(
        "qwen2", {"vocab_size": 152_000, "hidden_size": 128}, 1, 256, trains=False
    ),
    "whisper's vocabulary": Case("whisper", {"vocab_size": 52_000}, 1, 448, trains=False),
    "bart's vocabulary": Case("bart", {"vocab_size": 50_000}, 4, 256, trains=False),
    "a batch's logits": Case("llama", {"vocab_size": 49_152}, 25, 128, trains=False),
    "many short samples": Case(
        "llama",
        {"num_hidden_layers": 24, "hidden_size": 256, "intermediate_size": 256}
        | {"num_attention_heads": 8, "num_key_value_heads": 8},
        batch=64,
        context=18,
        trains=False,
    ),
    "many experts": Case(
        "qwen3_moe",
        {"num_hidden_layers": 48, "num_experts": 128, "hidden_size": 64}
        | {"moe_intermediate_size": 32, "head_dim": 16},
        batch=1,
        context=32,
        trains=False,
    ),
}


def widened(settings, vocab):
    sizes = _WIDER | {"vocab_size": vocab}
    return {
        key: widened(value, vocab) if isinstance(value, dict) else sizes.get(key, value)
        for key, value in settings.items()
    }


def model_class(case):
    class_name, _ = _OTHER_RECIPES.get(case.architecture) or recipe(case.architecture)
    return getattr(transformers, class_name)


def prepare(name, folder):
    """Saves the model, and returns the options of its loads, each with its least budget."""
    case, draw = CASES[name], random.Random(name)
    _, settings = _OTHER_RECIPES.get(case.architecture) or recipe(case.architecture)
    settings = widened(settings, draw.choice((2048, 8192, 16384))) | case.settings
    torch.manual_seed(0)
    kind = model_class(case)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    batch = case.batch or draw.choice((1, 2, 4))
    context = case.context or draw.choice((640, 1000)) // batch
    options = {"format": "q4", "batch": batch, "context": context, "dtype": case.dtype}
    loads = [options, options | {"training": True}][: 1 + case.trains]
    return {"loads": [each | {"ram": tt.plan(folder, **each).least_ram_bytes} for each in loads]}


def infer(model, case, batch, context):
    if model.can_generate():
        prompt, _ = inputs_for(model, batch, context - NEW_TOKENS, case.picture_tokens, case.tiles)
        model.generate(
            **prompt,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            top_p=0.9,
        )
    inputs, labels = inputs_for(model, batch, context, case.picture_tokens, case.tiles)
    with torch.no_grad():
        model(**inputs, **labels)


def take_lora_step(model, case, batch, context):
    kinds = torch.nn.Linear, transformers.pytorch_utils.Conv1D, *case.also_adapted
    # peft refuses these projections of a state-space layer, whose code reads their weights.
    unfit = ("lm_head", "out_proj", "dt_proj", "router", "gate", "decoder", "proj_out")
    layers = [n for n, m in model.named_modules() if isinstance(m, kinds) and not n.endswith(unfit)]
    inputs, labels = inputs_for(model, batch, context, case.picture_tokens, case.tiles)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=layers))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    output = model(**inputs, **labels)
    output[0].mean().backward()
    optimizer.step()


def load_and_use(name, folder, options):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TiersWarning)
        model = tt.from_pretrained(folder, progress=False, **options)
        work = take_lora_step if options.get("training") else infer
        work(model, CASES[name], options["batch"], options["context"])
    return {"warnings": [str(w.message) for w in caught if w.category is tt.TiersWarning]}


def run(name, folder):
    """A result for each load of the case. Each starts with an empty cache, and so converts."""
    model_class(CASES[name])
    prepared = in_child(prepare, name, folder / "model")
    if "error" in prepared:
        yield {"case": name} | prepared
    for index, options in enumerate(prepared.get("loads", ())):
        os.environ["TORCH_TIERS_CACHE"] = str(folder / f"cache{index}")
        yield {"case": name} | options | in_child(load_and_use, name, folder / "model", options)
    shutil.rmtree(folder)


if __name__ == "__main__":
    # peft and the optimizer import more at their first use.
    _adapted = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"])
    )
    torch.optim.AdamW(_adapted.parameters())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for each in sys.argv[1:] or CASES:
        for result in run(each, Path(tempfile.mkdtemp())):
            print(json.dumps(result), flush=True)
