"""Llama models of any size with random weights, made in seconds.

A weight is drawn from a small pool of random rows, so nothing large is generated or quantized.
"""

import functools

import torch
import transformers

import torch_tiers as tt
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.selection import select
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight

DTYPE = torch.bfloat16
HEAD_WIDTH = 128
_POOL_ROWS = 256


def config_of(layers, width, vocabulary):
    """32, 4096 and 128256 give the shape of Llama 3 8B."""
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_WIDTH,
        num_key_value_heads=max(width // (4 * HEAD_WIDTH), 1),
        max_position_embeddings=8192,
    )


def on_meta(config):
    """A model whose buffers are real and whose parameters are not."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def fill(model, device_of):
    """Gives each parameter of a model on `meta` values, on the device for its name.

    Layers in RAM share their memory. One layer of a large model already exceeds the CPU's caches.
    """
    in_ram, state = functools.cache(lambda _role, shape: _floats(shape, "cpu")), {}
    for name, old in model.named_parameters():
        device, role = device_of(name), name.split(".")[-2]
        state[name] = in_ram(role, old.shape) if device == "cpu" else _floats(old.shape, device)
    model.load_state_dict(state, assign=True)
    return model


def save_packed(config, format, folder):
    """Writes a folder that `tt.from_pretrained` opens without a conversion."""
    model = on_meta(config)
    layouts = select(model, parameters.slots(model), format).layouts
    packed_bytes = functools.cache(_packed_bytes)
    for name, old in list(model.named_parameters()):
        if (layout := layouts.get(name)) is None:
            new = _floats(old.shape, "cpu")
        else:
            blob = MemoryBlob(packed_bytes(layout), layout.panel_bytes)
            new = wrap(Weight(layout, blob, Record(name, old.nbytes), fixed=True), DTYPE)
        holder, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(holder), attribute, torch.nn.Parameter(new, False))
    tt.save(model, folder)


def _pool(cols):
    return torch.randn(_POOL_ROWS, cols, generator=torch.Generator().manual_seed(cols)) / 50


def _draw(pool, count):
    return pool.index_select(0, torch.randint(len(pool), (count,)).to(pool.device))


def _floats(shape, device):
    if len(shape) == 1:
        return torch.ones(shape, dtype=DTYPE).to(device)
    return _draw(_pool(shape[1]).to(DTYPE).to(device), shape[0])


def _packed_bytes(layout):
    """Whole panels are drawn, so every scale is valid."""
    panels = layout.encode(_pool(layout.cols), Loss()).view(-1, layout.panel_bytes)
    return _draw(panels, layout.nbytes // layout.panel_bytes).view(-1)
