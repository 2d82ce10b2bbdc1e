"""A decoder stack's own classes at a small size, with random weights."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from torch_tiers._base import transformers_private
from torch_tiers._base.loops import loop_of
from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import DispatchMode, child_table, written_arguments
from torch_tiers.engine.prefill import chunks
from torch_tiers.engine.prefill.twin_config import TwinSize, layer_count, shrink
from torch_tiers.fusion.twin import Random

_MOST_VALUES = 1 << 20
"""In one tensor, and in all of a twin's weights for each eight layers."""
_TOKENWISE = nn.Linear, Conv1D, nn.Embedding, nn.Identity, nn.ModuleList, nn.Sequential
_SWITCHES = "training", "gradient_checkpointing"


class Unproved(Exception):
    """Why a twin cannot show that chunks give the whole prompt's result."""


class Sandbox(DispatchMode):
    """On this thread, random ops leave torch's generator alone, and no large tensor is made."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)
        self.draws = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_factory = "device" in kwargs and args and isinstance(args[0], (list, tuple))
        if is_factory and kwargs["device"].type != "meta" and math.prod(args[0]) > _MOST_VALUES:
            raise Unproved(f"its small twin would have a tensor of the shape {tuple(args[0])}")
        if (
            written_arguments(op) == [(0, "self")]
            and isinstance(args[0], torch.Tensor)
            and args[0].is_meta
            and torch.Tag.inplace_view not in op.tags
        ):
            return args[0]  # torch would work this out in Python, and import its compiler.
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            self.draws += 1
            generator = kwargs.get("generator") or self._generator
            return op.overloadpacket(*args, **kwargs | {"generator": generator})
        return op(*args, **kwargs)


def twin_of(stack: Any, size: TwinSize) -> Any:
    """It has as few of the first layers as show every kind of module, or else all of them."""
    decoder = chunks.text_decoder(stack)
    settings = decoder.config.to_dict()
    for part in decoder.modules():
        # A config may leave these to a default in the code, which fits only the real heads.
        if isinstance(sections := vars(part).get("mrope_section"), (list, tuple)):
            settings["rope_parameters"].setdefault("mrope_section", sections)
    layers = layer_count(settings)
    for count in dict.fromkeys((min(_telling_layers(decoder, settings), layers), layers)):
        small = shrink(settings, dataclasses.replace(size, layers=count))
        try:
            twin = _construct(decoder, _config(decoder.config, small), count)
        # Constructors object in their own ways to settings that name a layer which is gone.
        except Exception:
            if count == layers:
                raise
        else:
            if not (lacking := kinds(decoder) - kinds(twin)):
                return twin if decoder is stack else _wrapped(stack, decoder, twin)
    name = min(kind[0].__name__ for kind in lacking)
    raise Unproved(f"its {name} is not as the config would make it")


def kinds(module: nn.Module) -> frozenset[Any]:
    """The classes of the modules that might mix tokens, each with its switches."""
    if _is_adapter(module):
        inner = getattr(module, "base_layer", None)
        return kinds(module.get_submodule("original_module") if inner is None else inner)
    found = frozenset().union(*map(kinds, module.children()))
    if isinstance(module, _TOKENWISE):
        return found
    public = ((k, v) for k, v in vars(module).items() if k[0] != "_" and k not in _SWITCHES)
    switches = frozenset((k, v) for k, v in public if isinstance(v, (bool, str)))
    return found | {(original_class(module), switches)}


def _is_adapter(module: nn.Module) -> bool:
    """Whether it is peft's, and changes one layer's result for each token alone."""
    is_peft = type(module).__module__.startswith("peft.")
    return is_peft and (hasattr(module, "base_layer") or hasattr(module, "original_module"))


def _telling_layers(decoder: nn.Module, settings: dict[str, Any]) -> int:
    """One more than it takes to see each kind of layer and a loop, so that one reads their work."""
    layers = layer_count(settings)
    columns = [each for each in settings.values() if isinstance(each, list) and len(each) == layers]
    columns = [each for each in columns if each != list(range(layers))]
    lists = (each for each in decoder.modules() if isinstance(each, nn.ModuleList))
    columns += [list(map(kinds, each)) for each in lists if len(each) == layers]
    rows = list(zip(*columns, strict=True))
    return max(max(map(rows.index, rows), default=layers) + 2, loop_of(decoder.config).end + 1)


def _config(original: Any, settings: dict[str, Any]) -> Any:
    # Other kernels need a GPU, and are given the same masks and positions as torch's.
    is_eager = transformers_private.attention_implementation(original) == "eager"
    off = ("quantization_config", "output_hidden_states", *chunks.WHOLE_OUTPUTS, "return_dict")
    own = {name: value for name, value in settings.items() if name not in off}
    config = type(original).from_dict(own | {"dtype": None})
    transformers_private.set_attention_implementation(config, "eager" if is_eager else "sdpa")
    transformers_private.set_experts_implementation(config, "eager")
    return config


def _construct(decoder: nn.Module, config: Any, layers: int) -> Any:
    cls = original_class(decoder)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    if count > _MOST_VALUES * (1 + layers // 8):
        raise Unproved(f"its small twin would have {count:,} weights")
    twin = cls(config).float().eval()
    randomize(twin.parameters())
    for name, weight in twin.named_parameters():
        if name.endswith("A_log"):
            # A recurrence must remember across a cut, and fast decay is also badly rounded.
            weight.fill_(-2.5)
    return twin


def randomize(weights: Iterator[Any]) -> None:
    """Products keep the size of their inputs, so that attention is sharp and a fault shows."""
    random = Random()
    for weight in weights:
        if not weight.is_floating_point():
            continue
        if weight.ndim > 1:
            weight.copy_(random(*weight.shape) / weight.shape[-1] ** 0.5)
        else:
            weight.add_(random(*weight.shape), alpha=0.1)


def _wrapped(stack: Any, decoder: nn.Module, twin: Any) -> Any:
    """The wrapper around the twin of its decoder. Its encoders stay on `meta`: text needs none."""
    config = copy.deepcopy(stack.config)
    names = [name for name in config.sub_configs if getattr(stack.config, name) is decoder.config]
    for name in names:
        setattr(config, name, twin.config)
    for name in "output_hidden_states", *chunks.WHOLE_OUTPUTS:
        vars(config).pop(name, None)
    config.return_dict = True
    with torch.device("meta"):
        wrapper = original_class(stack)(config if names else twin.config).eval()
    wrapper.set_submodule(next(k for k, v in stack.named_modules() if v is decoder), twin)
    for part in wrapper.children():
        tensors = [*part.parameters(), *part.buffers()]
        is_small = sum(each.numel() for each in tensors) <= _MOST_VALUES
        if is_small and not isinstance(part, PreTrainedModel) and all(t.is_meta for t in tensors):
            part.to_empty(device="cpu").float()
            randomize(each.zero_() for each in (*part.parameters(), *part.buffers()))
    # A model's `device` is that of its first parameter.
    children = child_table(wrapper)
    for name in [
        name for name, part in children.items() if part is not None and twin not in part.modules()
    ]:
        children[name] = children.pop(name)
    return wrapper
