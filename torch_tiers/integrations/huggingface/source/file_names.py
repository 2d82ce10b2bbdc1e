"""What each file in a model's folder is for, by the names that loaders look for."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from pathlib import Path

from torch_tiers.integrations.peft.rounding import BASE_NAME, CONFIG_NAME
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME

CONFIG = "config.json"
FLOAT_WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = CONFIG_NAME
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"

VOCABULARY = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json"),
    *("vocab.json", "vocab.txt", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "tiktoken.model", "*.tiktoken"),
    *("vocab-src.json", "vocab-tgt.json", "prophetnet.tokenizer"),
)
"""A tokenizer can be made from any one of these, with the files that go with it."""
CHAT_TEMPLATE = "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"
TOKENIZER = (
    *VOCABULARY,
    *CHAT_TEMPLATE,
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes"),
    *("dict.txt", "emoji.json", "normalizer.json", "entity_vocab.json", "target_vocab.json"),
    *("byte_maps.json", "word_pronunciation.json", "word_shape.json"),
)
PROCESSOR = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
ADAPTER = ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", BASE_NAME
QUANTIZER = "quantize_config.json", "quantization_config.json", "quant_config.json", MODELOPT_CONFIG
SHARDS = "model.safetensors.index.json", "model-[0-9]*-of-[0-9]*.safetensors"
INDEXES = "model.safetensors.index*.json", "pytorch_model.bin.index*.json"
WEIGHTS = (
    *(WEIGHTS_NAME, FLOAT_WEIGHTS, "model.[bf][fp][13][26].safetensors", *SHARDS, *INDEXES),
    *(
        "pytorch_model.bin",
        "pytorch_model-[0-9]*-of-[0-9]*.bin",
        "tf_model.h5",
        "flax_model.msgpack",
    ),
)
MODEL = (
    *(CONFIG, GENERATION_CONFIG, "custom_generate/*"),
    *(*WEIGHTS, *TOKENIZER, *PROCESSOR, *ADAPTER, *QUANTIZER),
)
"""What a loader takes for a part of the model, by its name alone."""

_SIDE_FILES = (
    *TOKENIZER,
    *("*config*.json", "*token*.json", "*vocab*.json", "*vocab*.txt", "merges*.txt", "dict*.txt"),
    *("chat_template*", "modules.json", "tokenizer.model*", "*.model", "*.spm", "*.codes", "*.py"),
    # The last is for sentence-transformers, which would pool by the mean without its `1_Pooling`.
    *("custom_generate/*", "[1-9]_[A-Z]*/*"),
)


def names_in(folder: Path) -> list[str]:
    """The files at the top and one folder down."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Only a pattern with a folder in it matches a file in a folder."""
    return any(("/" in name) == ("/" in p) and fnmatch.fnmatchcase(name, p) for p in patterns)


def is_side_file(name: str) -> bool:
    """Whether a copy of the model may need it. A model's own code names its files as it likes."""
    # Beside saved weights, the last two kinds would make a loader look for what is not there.
    return matches(name, _SIDE_FILES) and not matches(name, (*ADAPTER, *QUANTIZER))
