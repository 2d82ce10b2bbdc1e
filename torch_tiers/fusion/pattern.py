"""Recognises a decoder block by its parts, and notices when they change."""

from __future__ import annotations

import itertools
from operator import attrgetter, is_
from typing import Any

from torch import nn

from torch_tiers._torch_private import child_table, forward_hook_tables, tensor_tables
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH, BlockShape
from torch_tiers.subclassing import original_class

ATTENTION_PRODUCTS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PRODUCTS = ("gate_proj", "up_proj", "down_proj")
BLOCK_NORMS = ("input_layernorm", "post_attention_layernorm")
HEAD_NORMS = ("q_norm", "k_norm")
_ATTENTION_SETTINGS = ("head_dim", "scaling", "layer_idx", "is_causal", "use_rope", "config")
_CAPTURING_HOOKS = "transformers.utils.output_capturing"
_class_forward = attrgetter("__class__.forward")


class Uncovered(Exception):
    """Says why the ordinary path has to run."""


def is_candidate(module: nn.Module) -> bool:
    return {"self_attn", "mlp"} <= child_table(module).keys()


class Parts:
    """The modules inside a block, by their roles. Raises `Uncovered` for any other structure."""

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
            raise Uncovered("a projection has an adapter, or is no plain Linear")
        for leaf in (*self.norms, mlp.act_fn):
            _expect(leaf)
        if any(list(tensor_tables(norm)[0]) != ["weight"] for norm in self.norms):
            raise Uncovered("a norm is no RMS norm")
        owners = block, attention, mlp, mlp.act_fn
        if any(any(tensor_tables(owner)) for owner in owners):
            raise Uncovered("the block has tensors that the pattern lacks")
        if any("forward" in vars(part) for part in block.modules() if part is not block):
            raise Uncovered("a forward inside the block is patched")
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
            raise Uncovered(f"a setting of the pattern is missing ({error})") from error
        norm_sizes = [tuple(norm.weight.shape) for norm in self.norms]
        if (
            not (is_even and head_width <= MOST_HEAD_WIDTH)
            or sizes != shape.matrix_shapes
            or norm_sizes != [(size,) for size in shape.vector_sizes[: len(norm_sizes)]]
        ):
            raise Uncovered("the block's sizes do not fit the pattern")
        return shape


class Watch:
    """Whether a block is still as it was. It is asked at every call, so its loops run in C.

    It holds the parts but not the block, which holds it, so that no cycle keeps weights alive.
    """

    def __init__(self, block: nn.Module) -> None:
        parts = [part for part in block.modules() if part is not block]
        self._parts = parts
        self._hook_tables = list(
            {id(table): table for part in parts for table in forward_hook_tables(part)}.values()
        )
        entries = [(child_table(m), name) for m in (block, *parts) for name in child_table(m)]
        entries += [(vars(part), "forward") for part in parts]
        entries += [
            (vars(part), name)
            for part in parts
            for name in ("variance_epsilon", "eps", *_ATTENTION_SETTINGS)
            if name in vars(part)
        ]
        self._tables = [table for table, _ in entries]
        self._names = [name for _, name in entries]
        self._state = self._read(block)

    def _read(self, block: nn.Module) -> list[object]:
        return [
            *map(dict.get, self._tables, self._names),
            *map(_class_forward, self._parts),
            *map(type, self._parts),
            block.__dict__.get("residual_multiplier"),
        ]

    def is_unchanged(self, block: nn.Module) -> bool:
        return all(map(is_, self._read(block), self._state))

    def has_hooks(self) -> bool:
        """transformers' own hooks stay once installed, and are idle until attentions are wanted."""
        if not any(self._hook_tables):
            return False
        hooks = itertools.chain.from_iterable(table.values() for table in self._hook_tables)
        return any(getattr(hook, "__module__", None) != _CAPTURING_HOOKS for hook in hooks)


def _expect(module: nn.Module, *names: str) -> None:
    children = child_table(module)
    if children.keys() != set(names) or None in children.values():
        raise Uncovered(f"{type(module).__name__} has other parts than the pattern")


def _epsilon(norm: Any) -> Any:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
