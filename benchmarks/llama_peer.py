"""llama.cpp as a peer: a Llama or Granite MoE checkpoint, quantized by llama.cpp's own quantizer.

    python benchmarks/llama_peer.py HuggingFaceTB/SmolLM2-135M-Instruct Q4_0

Needs `gguf`, and a native build: pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import ctypes
import hashlib
import json
import logging
import os
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import torch
import transformers
from torch.overrides import TorchFunctionMode

from torch_tiers._base.paths import cache_folder
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
RANDOM_KINDS = "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"
_RANDOM_SCALE = 1e-4
EXPERTS = {
    "router.weight": ["ffn_gate_inp"],
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
}


def gguf_file(model_name: str, kind: str, windows=None) -> Path:
    """The model as `F16`, `Q8_0`, `Q4_0`, `Q4_K_M` or the like, made once in the cache folder.

    With `windows` of token ids, the quantizer gets an importance matrix from them.
    """
    kind = kind.upper()
    path = kept_file(model_name, f"{kind}.gguf", windows)
    if not path.exists():
        with whole_or_not_at_all(path) as partial:
            if kind == "F16":
                _write_model(model_name, partial)
            else:
                importance = {} if windows is None else importance_matrix(model_name, windows)
                _quantize(gguf_file(model_name, "F16"), partial, kind, importance)
    return path


def random_file(model_name: str, kind: str) -> Path:
    """The model's shapes with random blocks, for timing a type that takes hours to quantize to.

    Every matrix is of `kind`, but for the embeddings, which llama.cpp gives Q5_K beside such types.
    """
    kind = kind.upper()

    def noise(name, shape):
        own = "Q5_K" if name.startswith(("token_embd", "output")) else kind
        type = gguf.GGMLQuantizationType[own]
        size, nbytes = gguf.GGML_QUANT_SIZES[type]
        blocks = torch.randint(256, (*shape[:-1], shape[-1] // size, nbytes), dtype=torch.uint8)
        # Any other bytes are valid. These are the scale, and Q5_K's minimum.
        scales = torch.full((2 if own == "Q5_K" else 1,), _RANDOM_SCALE).half().view(torch.uint8)
        blocks[..., : len(scales)] = scales
        return blocks.flatten(-2).numpy(), type

    path = kept_file(model_name, f"random-{kind}.gguf")
    if not path.exists():
        with whole_or_not_at_all(path) as partial:
            _write_model(model_name, partial, noise)
    return path


def kept_file(model_name: str, ending: str, windows=None) -> Path:
    """Where something is kept that depends only on the model and on these token ids."""
    identity = Source.open(model_name).identity()
    identity = identity if windows is None else [identity, windows.tolist()]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "gguf" / f"{Path(model_name).name}-{digest[:8]}-{ending}"


def float_model(model_name: str):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, experts_implementation="eager"
    )


def importance_matrix(model_name: str, windows) -> dict:
    """As llama-imatrix has it: each input's mean square, for each expert, and none for the head."""
    path = kept_file(model_name, "importance.pt", windows)
    if not path.exists():
        model = float_model(model_name)
        with torch.no_grad(), _InputSquares() as seen:
            for ids in windows:
                model.base_model(ids[None], use_cache=False)
        importance = {}
        for name, weight in model.named_parameters():
            matrices = weight if weight.ndim == 3 else [weight]
            if any(matrix.data_ptr() in seen.sums for matrix in matrices):
                means = torch.cat([seen.mean(matrix) for matrix in matrices])
                importance |= dict.fromkeys(_names(name, model.config), means)
        with whole_or_not_at_all(path) as partial:
            torch.save(importance, partial)
    return torch.load(path)


class _InputSquares(TorchFunctionMode):
    """Sums the squared inputs of every matrix, by its address."""

    def __init__(self):
        super().__init__()
        self.sums = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            rows, address = args[0].flatten(0, -2), args[1].data_ptr()
            squares, count = self.sums.get(address, (0, 0))
            self.sums[address] = squares + rows.square().sum(0), count + len(rows)
        return func(*args, **(kwargs or {}))

    def mean(self, matrix):
        squares, count = self.sums.get(matrix.data_ptr(), (torch.ones(matrix.shape[1]), 1))
        return squares / count


@contextmanager
def running(path: Path, context: int):
    """Gives a function from token ids to the logits that llama.cpp computes for them."""
    import llama_cpp

    threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    model = llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False, **threads)

    def logits(ids):
        model.reset()
        model.eval(ids.tolist())
        return torch.from_numpy(model.scores[: len(ids)].copy())

    with closing(model):
        yield logits


def weight_bytes(path: Path) -> int:
    """The bytes of the file's tensors, without its vocabulary."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def dequantized_model(model_name: str, path: Path):
    """The transformers model in fp32, holding the values that the file's weights stand for."""
    model = float_model(model_name)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        order = _row_order(name, len(parameter), model.config)
        for key, part in _parts(name, parameter.detach(), model.config):
            values = gguf.dequantize(stored[key].data, stored[key].tensor_type)
            part[order] = torch.from_numpy(values.copy()).view(part.shape)
    return model


@contextmanager
def whole_or_not_at_all(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _names(name, config):
    """What llama.cpp calls the parts of a parameter."""
    block, _, rest = name.partition(".block_sparse_moe.")
    if rest:
        return [f"blk.{block.rpartition('.')[2]}.{part}.weight" for part in EXPERTS[rest]]
    table = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    return [table.get_name(name, try_suffixes=(".weight", ".bias"))]


def _parts(name, values, config):
    names = _names(name, config)
    return zip(names, values.chunk(len(names), -2) if len(names) > 1 else [values], strict=True)


def _head_size(config):
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def _row_order(name, rows, config):
    """llama.cpp rotates neighbouring features, where transformers rotates the halves of a head."""
    order = torch.arange(rows)
    if ".q_proj." not in name and ".k_proj." not in name:
        return order
    return order.view(-1, 2, _head_size(config) // 2).transpose(1, 2).flatten()


def _write_model(model_name, path, blocks_for=None):
    """Matrices are in fp16, unless a function of their name and shape gives blocks and a type."""
    model = skeleton.build(Source.open(model_name), dtype=torch.float32)
    config = model.config
    if config.model_type not in ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"{model_name} is no Llama or Granite MoE with plain rotary embeddings.")
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    _add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(model_name), config)
    for name, parameter in model.named_parameters():
        if blocks_for and parameter.ndim > 1 and "router" not in name:
            values = torch.empty(parameter.shape, device="meta")
        else:
            values = parameter.read()[_row_order(name, len(parameter), config)]
        for key, part in _parts(name, values, config):
            is_half = part.ndim > 1 and "ffn_gate_inp" not in key
            if is_half and blocks_for:
                blocks, type = blocks_for(key, part.shape)
                writer.add_tensor(key, blocks, raw_dtype=type)
            else:
                writer.add_tensor(key, (part.half() if is_half else part).contiguous().numpy())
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


def _quantize(fp16_path, path, kind, importance):
    import llama_cpp

    # llama.cpp would print a line for each tensor.
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"].value
    options.nthread = torch.get_num_threads()
    if importance:
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [
            (name.encode(), ctypes.cast(means.data_ptr(), floats), len(means))
            for name, means in importance.items()
        ]
        # An empty entry ends the array.
        options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    files = os.fsencode(fp16_path), os.fsencode(path)
    if llama_cpp.llama_model_quantize(*files, ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize {fp16_path} to {kind}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("kind")
    arguments = parser.parse_args()
    print(gguf_file(arguments.model, arguments.kind))
