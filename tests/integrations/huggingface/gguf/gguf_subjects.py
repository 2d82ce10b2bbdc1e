"""A tiny model of each architecture that GGUF holds, and tokenizers of both kinds."""

import functools
import json
from pathlib import Path

import gguf
import numpy as np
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
}
# fmt: on
SENTENCEPIECE = {"mistral", "mixtral", "gemma3", "phi3"}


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
    settings = json.loads(json.dumps(settings | overrides))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            noise = torch.randn_like(parameter)
            parameter.add_(noise, alpha=0.2 if parameter.ndim == 1 else 0.8 * width**-0.5)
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


def exported(folder, name, format="fp32", width=64, **overrides):
    """The model, and the GGUF file that `convert` makes of it."""
    model = saved(folder / name, name, width, **overrides)
    convert(folder / name, path := folder / f"{name}.gguf", format=format, progress=False)
    return model, path


def token_ids(count=40):
    return torch.randint(3, VOCAB, (1, count), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits(model, ids=None):
    return model(token_ids() if ids is None else ids).logits[0]


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def rewritten(path, target, keys=None, change=lambda name, data: data, type=None, **options):
    """A copy by the `gguf` package, with its matrices in `type`. None drops a key or tensor."""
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
        if type is not None and data.ndim > 1 and "_inp" not in tensor.name:
            writer.add_tensor(tensor.name, gguf.quantize(data, type), raw_dtype=type)
        else:
            writer.add_tensor(tensor.name, data)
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
