"""llama.cpp as a peer: a Hugging Face Llama checkpoint, quantized by llama.cpp's own quantizer.

    python benchmarks/llama_peer.py HuggingFaceTB/SmolLM2-135M-Instruct Q4_0

Needs `gguf`, and a native build: pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import ctypes
import hashlib
import json
import logging
import os
from contextlib import contextmanager
from pathlib import Path

import gguf
import torch
import transformers

from torch_tiers._base.paths import cache_folder
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source


def gguf_file(model_name: str, kind: str) -> Path:
    """The model as `F16`, `Q8_0`, `Q4_0`, `Q4_K_M` or the like, made once in the cache folder."""
    source, kind = Source.open(model_name), kind.upper()
    digest = hashlib.sha256(json.dumps(source.identity(), sort_keys=True).encode()).hexdigest()
    path = cache_folder() / "gguf" / f"{Path(model_name).name}-{digest[:8]}-{kind}.gguf"
    if not path.exists():
        with _whole_or_not_at_all(path) as partial:
            if kind == "F16":
                _write_fp16(model_name, source, partial)
            else:
                _quantize(gguf_file(model_name, "F16"), partial, kind)
    return path


def weight_bytes(path: Path) -> int:
    """The bytes of the file's tensors, without its vocabulary."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def dequantized_model(model_name: str, path: Path):
    """The transformers model in fp32, holding the values that the file's weights stand for."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = _names(model.config)
    for name, parameter in model.named_parameters():
        tensor = stored[names(name)]
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
        order = _row_order(name, len(parameter), model.config)
        parameter.detach()[order] = values.view(parameter.shape)
    return model


@contextmanager
def _whole_or_not_at_all(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _names(config):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return lambda name: table.get_name(name, try_suffixes=(".weight", ".bias"))


def _row_order(name, rows, config):
    """llama.cpp rotates neighbouring features, where transformers rotates the halves of a head."""
    order = torch.arange(rows)
    if ".q_proj." not in name and ".k_proj." not in name:
        return order
    return order.view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()


def _write_fp16(model_name, source, path):
    model = skeleton.build(source, dtype=torch.float32)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{model_name} is not a Llama model with plain rotary embeddings.")
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(model_name), config)
    names = _names(config)
    for name, parameter in model.named_parameters():
        values = parameter.read()[_row_order(name, len(parameter), config)]
        writer.add_tensor(names(name), (values.half() if values.ndim > 1 else values).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, tokenizer, config):
    """Enough for llama.cpp to load the file. The benchmarks hand it token ids, never text."""
    tokens = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), config.vocab_size)))
    tokens += [f"[PAD{index}]" for index in range(len(tokens), config.vocab_size)]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for index in tokenizer.all_special_ids:
        kinds[index] = gguf.TokenType.CONTROL
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def _quantize(fp16_path, path, kind):
    import llama_cpp

    # llama.cpp would print a line for each tensor.
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"].value
    options.nthread = torch.get_num_threads()
    files = os.fsencode(fp16_path), os.fsencode(path)
    if llama_cpp.llama_model_quantize(*files, ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize {fp16_path} to {kind}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("kind")
    arguments = parser.parse_args()
    print(gguf_file(arguments.model, arguments.kind))
