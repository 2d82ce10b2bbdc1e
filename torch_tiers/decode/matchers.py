"""Recognises a decoder block by its parts."""

from __future__ import annotations

from typing import Any

from torch import nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, tensor_tables
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH, BlockShape

ATTENTION_PRODUCTS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PRODUCTS = ("gate_proj", "up_proj", "down_proj")
BLOCK_NORMS = ("input_layernorm", "post_attention_layernorm")
HEAD_NORMS = ("q_norm", "k_norm")


class NotFusable(Exception):
    """Says why the ordinary path has to run."""


def is_candidate(module: nn.Module) -> bool:
    return {"self_attn", "mlp"} <= child_table(module).keys()


class Parts:
    """The modules inside a block, by their roles. Raises `NotFusable` for any other structure."""

    def __init__(self, block: Any) -> None:
        _expect(block, "self_attn", "mlp", *BLOCK_NORMS)
        attention, mlp = block.self_attn, block.mlp
        has_head_norms = HEAD_NORMS[0] in child_table(attention)
        _expect(attention, *ATTENTION_PRODUCTS, *HEAD_NORMS * has_head_norms)
        _expect(mlp, *MLP_PRODUCTS, "act_fn")
        self.attention = attention
        self.products = [getattr(attention, name) for name in ATTENTION_PRODUCTS]
        self.products += [getattr(mlp, name) for name in MLP_PRODUCTS]
        self.norms = [getattr(block, name) for name in BLOCK_NORMS]
        self.norms += [getattr(attention, name) for name in HEAD_NORMS * has_head_norms]
        if any(original_class(product) is not nn.Linear for product in self.products):
            raise NotFusable("a projection has an adapter, or is no plain Linear")
        for leaf in (*self.norms, mlp.act_fn):
            _expect(leaf)
        if any(list(tensor_tables(norm)[0]) != ["weight"] for norm in self.norms):
            raise NotFusable("a norm is no RMS norm")
        owners = block, attention, mlp, mlp.act_fn
        if any(any(tensor_tables(owner)) for owner in owners):
            raise NotFusable("the block has tensors that the pattern lacks")
        if any("forward" in vars(part) for part in block.modules() if part is not block):
            raise NotFusable("a forward inside the block is patched")
        self.rotates = bool(getattr(attention, "use_rope", True))
        self.shape = self._shape(block)

    def _shape(self, block: nn.Module) -> BlockShape:
        attention = self.attention
        sizes = [tuple(product.weight.shape) for product in self.products]
        try:
            head_width, (query, width), key = int(attention.head_dim), sizes[0], sizes[1][0]
            epsilons = [float(_epsilon(norm)) for norm in self.norms]
            shape = BlockShape(
                *(width, sizes[4][0], query // head_width, key // head_width, head_width),
                score_scale=float(attention.scaling),
                residual_scale=float(getattr(block, "residual_multiplier", 1.0)),
                epsilons=(*epsilons, 0.0, 0.0)[:4],
            )
            is_even = shape.heads % shape.kv_heads == head_width % 2 == 0
            self.layer_index, self.config = int(attention.layer_idx), attention.config
        except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise NotFusable(f"a setting of the pattern is missing ({error})") from error
        norm_sizes = [tuple(norm.weight.shape) for norm in self.norms]
        if (
            not (is_even and head_width <= MOST_HEAD_WIDTH)
            or sizes != shape.matrix_shapes
            or norm_sizes != [(size,) for size in shape.vector_sizes[: len(norm_sizes)]]
        ):
            raise NotFusable("the block's sizes do not fit the pattern")
        return shape


def _expect(module: nn.Module, *names: str) -> None:
    children = child_table(module)
    if children.keys() != set(names) or None in children.values():
        raise NotFusable(f"{type(module).__name__} has other parts than the pattern")


def _epsilon(norm: Any) -> Any:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
