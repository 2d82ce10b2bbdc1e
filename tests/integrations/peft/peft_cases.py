"""A config for every method of peft, and for the options that touch the base."""

from dataclasses import dataclass, field, fields

import peft
import torch
from tuning_subjects import TOKENS, VOCAB

ATTENTION = ["q_proj", "v_proj"]
TASKS = {"task_ids": torch.zeros(2, dtype=torch.long)}


@dataclass(frozen=True)
class Case:
    config: type
    options: dict
    inputs: dict = field(default_factory=dict)
    added_tokens: int = 0
    rewrites_base: bool = False
    merges_by_product: bool = False
    noise: float = 0.05
    """How far the adapter is moved. Its change must stay below the size of the base's weights."""


def layers(config, **options):
    own = {each.name: options.pop(each.name) for each in fields(Case) if each.name in options}
    return Case(config, {"target_modules": ATTENTION, **options}, **own)


def lora(**options):
    return layers(peft.LoraConfig, **{"r": 4, **options})


def prompt(config, inputs=None, **options):
    return Case(
        config, {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4, **options}, inputs or {}
    )


METHODS = {
    "adalora": layers(peft.AdaLoraConfig, init_r=4, target_r=2, total_step=10),
    "adamss": layers(peft.AdamssConfig, r=8, num_subspaces=2),
    "adaption_prompt": Case(
        peft.AdaptionPromptConfig, {"task_type": "CAUSAL_LM", "adapter_len": 4, "adapter_layers": 1}
    ),
    "beft": layers(peft.BeftConfig),
    "boft": layers(peft.BOFTConfig),
    "c3a": layers(peft.C3AConfig, block_size=16),
    "cartridge": prompt(peft.CartridgeConfig),
    "cpt": Case(
        peft.CPTConfig,
        {
            "task_type": "CAUSAL_LM",
            "cpt_token_ids": [1, 2, 3, 4],
            "cpt_mask": [1, 1, 1, 1],
            "cpt_tokens_type_mask": [1, 2, 3, 4],
        },
    ),
    "deft": layers(peft.DeftConfig),
    "delora": layers(peft.DeloraConfig),
    "fourierft": layers(peft.FourierFTConfig, n_frequency=200, scaling=10.0),
    "frod": layers(peft.FrodConfig, progressbar=False),
    "glora": layers(peft.GloraConfig),
    "gralora": layers(peft.GraloraConfig, r=8, alpha=8),
    "hira": layers(peft.HiraConfig),
    "hra": layers(peft.HRAConfig),
    "ia3": layers(
        peft.IA3Config, target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
    "lily": layers(peft.LilyConfig, r=8),
    "ln_tuning": layers(peft.LNTuningConfig, target_modules=["input_layernorm", "norm"]),
    "loha": layers(peft.LoHaConfig),
    "lokr": layers(peft.LoKrConfig),
    "lora": lora(),
    "miss": layers(peft.MissConfig, r=8, noise=0.01),
    "multitask_prompt_tuning": prompt(peft.MultitaskPromptTuningConfig, TASKS),
    "oft": layers(peft.OFTConfig, oft_block_size=8),
    "osf": layers(peft.OSFConfig),
    "p_tuning": prompt(peft.PromptEncoderConfig, encoder_hidden_size=32),
    "paca": layers(peft.PacaConfig, random_seed=0),
    "peanut": layers(peft.PeanutConfig, r=8),
    "poly": layers(peft.PolyConfig, inputs=TASKS, task_type="CAUSAL_LM"),
    "prefix_tuning": prompt(peft.PrefixTuningConfig),
    "prompt_tuning": prompt(peft.PromptTuningConfig),
    "psoft": layers(peft.PsoftConfig, r=8, psoft_alpha=8),
    "pvera": layers(peft.PveraConfig, r=16),
    "randlora": layers(peft.RandLoraConfig, r=8, randlora_alpha=16, noise=0.01),
    "road": layers(peft.RoadConfig, group_size=16),
    "shadow": Case(peft.ShadowConfig, {"task_type": "CAUSAL_LM"}),
    "shira": layers(peft.ShiraConfig, r=4, random_seed=0),
    "supertuning": layers(peft.SupertuningConfig, sparsity=0.9, noise=0.01),
    "tinylora": layers(peft.TinyLoraConfig),
    "trainable_tokens": layers(
        peft.TrainableTokensConfig,
        target_modules=["embed_tokens"],
        token_indices=TOKENS[0, :4].tolist(),
    ),
    "unilora": layers(peft.UniLoraConfig),
    "vblora": layers(peft.VBLoRAConfig, num_vectors=8, vector_length=16),
    "vera": layers(peft.VeraConfig, r=16),
    "waveft": layers(peft.WaveFTConfig, n_frequency=200, scaling=1.0),
    "xlora": Case(
        peft.XLoraConfig,
        {"task_type": "CAUSAL_LM", "hidden_size": 64, "xlora_size": 16},
    ),
}

OPTIONS = {
    "dora": lora(use_dora=True),
    "rslora and patterns": lora(use_rslora=True, rank_pattern={"v_proj": 2}, noise=0.01),
    "all-linear": lora(target_modules="all-linear"),
    "biases": lora(bias="all", lora_bias=True),
    "saved head": lora(modules_to_save=["lm_head"]),
    "saved embeddings and head": lora(modules_to_save=["embed_tokens", "lm_head"]),
    "saved and tied": lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "saved mlp": lora(modules_to_save=["mlp"]),
    "on embeddings": lora(target_modules=["embed_tokens", "v_proj"]),
    "dora on embeddings": lora(target_modules=["embed_tokens"], use_dora=True, noise=0.003),
    "on the head": lora(target_modules=["lm_head"]),
    "on both and tied": lora(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "resized": lora(added_tokens=1),
    "resized and saved": lora(added_tokens=3, modules_to_save=["embed_tokens", "lm_head"]),
    "resized with new tokens": lora(
        added_tokens=1, trainable_token_indices=[int(TOKENS[0, 0]), VOCAB]
    ),
    "target_parameters": lora(target_modules=[], target_parameters=["v_proj.weight"]),
    "layer_replication": lora(layer_replication=[(0, 2), (1, 2)]),
    "alora": lora(task_type="CAUSAL_LM", alora_invocation_tokens=TOKENS[0, 1:3].tolist()),
    "velora": lora(velora_config={"num_groups": 8}),
    "kasa": lora(kasa_config={}, rewrites_base=True),
    **{
        start: lora(init_lora_weights=start, noise=0.01)
        for start in ("gaussian", "orthogonal", "mica", "nora")
    },
    **{
        start: lora(init_lora_weights=start, rewrites_base=True)
        for start in ("pissa", "pissa_niter_4", "olora")
    },
    "ia3 with a saved head": layers(
        peft.IA3Config, feedforward_modules=[], modules_to_save=["lm_head"]
    ),
    "prompt from the vocabulary": prompt(
        peft.PromptTuningConfig, prompt_tuning_init="SAMPLE_VOCAB"
    ),
    "prefix with projection": prompt(
        peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=32
    ),
    "bat": layers(peft.MissConfig, r=8, init_weights="bat", noise=0.01),
    "oft on embeddings": layers(
        peft.OFTConfig, oft_block_size=8, target_modules=["embed_tokens"], merges_by_product=True
    ),
}

CASES = METHODS | OPTIONS
