"""Finds the features of a layer's keys that a bias makes large.

Rounding errs in proportion to a key's size. A bias of 300, as Qwen2 has, tells nothing about the
token but would set that size, so pages keep such features as they are and round the others.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.quant.tensor import unpacked

# Children of attention that make queries or keys. A large query magnifies a key's error as well.
_SCORING = "q", "k", "c_attn", "Wqkv", "W_pack"
# The mean square of what is left of the bias. Keys without one are about as large.
_MOST_LEFT = 1.0


@dataclass(frozen=True, eq=False)
class KeyBias:
    """The biases of one layer, and the share of each head that is rotated."""

    biases: tuple[Tensor, ...] = ()
    rotated: float = 1.0

    def large_features(self, width: int) -> tuple[int, ...]:
        """The fewest that leave a small bias in every head, and those that they turn into."""
        fitting = [unpacked(bias) for bias in self.biases if bias.numel() % width == 0]
        if not fitting:
            return ()
        squares = torch.cat([b.detach().cpu().float().reshape(-1, width) for b in fitting]).square()
        order = squares.amax(0).argsort(stable=True)
        is_large = squares[:, order].cumsum(1).amax(0) > _MOST_LEFT * width
        large = set(order[is_large].tolist())
        # Rotation pairs a feature with its neighbour, or with its like in the other half.
        cols = int(width * self.rotated) // 2 * 2
        turned = {each for f in large if f < cols for each in (f ^ 1, (f + cols // 2) % cols)}
        return tuple(sorted(large | turned))


def key_biases(stack: nn.Module) -> dict[int, KeyBias]:
    """By the index of their layer in the cache."""
    found: dict[int, KeyBias] = {}
    for part in stack.modules():
        # A latent is normed, so that no bias reaches the cache.
        if type(index := vars(part).get("layer_idx")) is int and not hasattr(part, "kv_b_proj"):
            children = (child for name, child in part.named_children() if name.startswith(_SCORING))
            biases = (getattr(child, "bias", None) for child in children)
            if own := tuple(bias for bias in biases if isinstance(bias, Tensor)):
                rope = rope_settings(part, getattr(part, "config", stack.config))
                found[index] = KeyBias(own, rope.get("partial_rotary_factor", 1.0))
    return found


def rope_settings(attention: nn.Module, config: object) -> dict[str, Any]:
    """Those of the config for this kind of layer. They are empty if nothing is rotated."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get(getattr(attention, "layer_type", None)) or rope
