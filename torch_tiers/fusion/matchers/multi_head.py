"""The attention of encoders and their decoders: no rotation, but perhaps a bias for each score."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, EncoderDecoderCache

from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
    OUTPUT_ATTENTIONS_KEY,
    cache_argument,
)
from torch_tiers.fusion import attention_inputs, call_checks, linear
from torch_tiers.fusion.matchers.parts import find, parts_of
from torch_tiers.fusion.pattern import Options, require
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import ABSENT, MOST_HEAD_WIDTH, Cache, Code, Mask, MaskKind, Span
from torch_tiers.kv.paged_cache import Heads, is_dynamic

ENCODED_KEYS = "the encoder's keys"
"""Among a call's options. No argument can have this name."""
# Large queries and values bring out clipping.
_GAIN = 100.0


class Role(enum.Enum):
    ENCODER = enum.auto()
    DECODER = enum.auto()
    CROSSING = enum.auto()  # From a decoder to the encoder's keys.


class Encoded(NamedTuple):
    """What a decoder's block makes of the encoder's output."""

    keys: Tensor
    values: Tensor
    is_new: bool

    def view(self, heads: Heads) -> attention_inputs.KeyView:
        (batch, count, width, dtype), keys, values = heads, self.keys, self.values
        require(
            all(is_plain(each, dtype) and each.is_contiguous() for each in (keys, values))
            and keys.shape == values.shape == (batch, count, *keys.shape[2:3], width),
            "the encoder's keys have another shape, dtype or device",
        )
        length = keys.shape[2]
        fields = Cache(keys.data_ptr(), values.data_ptr(), length, 0, length)
        return attention_inputs.KeyView(fields, 0, length, lambda: (keys, values))


@dataclass(frozen=True)
class MultiHead:
    """Its names lead from the block to its parts."""

    name: str
    role: Role
    width: int
    heads: int
    head_width: int
    inputs: tuple[str, ...]
    """Of the queries, the keys and the values."""
    output: str
    scale: float
    layer_index: int
    is_eager: bool
    mask_name: str
    bias_name: str
    """The block's argument with the biases of the scores, if it has one."""
    bias_table: str | None
    """The embedding from which it makes those if they are not given."""
    settings: dict[str, Any] = field(compare=False)

    PROBE_KEYS: ClassVar[int] = 7

    @classmethod
    def of(cls, block: nn.Module, name: str, layers: list[str], role: Role) -> MultiHead:
        """`layers` are its four projections, of which the output is the last."""
        module: Any = block.get_submodule(name)
        own, settings, crosses = vars(module), vars(module.config), role is Role.CROSSING
        implementation = settings.get(ATTENTION_KEY)
        require(
            implementation in ("sdpa", "eager"), f"the attention implementation is {implementation}"
        )
        by_letter = {layer.rpartition(".")[2][0]: layer for layer in layers[:3]}
        require(by_letter.keys() == {*"qkv"}, "the projections of attention have unusual names")
        width, cols = linear.shape_of(block.get_submodule(layers[3]))
        require(all(linear.shape_of(block.get_submodule(k)) == (cols, width) for k in layers[:3]))
        size = int(
            own.get(find(own, "head_dim", "attention_head_size", "key_value_proj_dim") or "", 0)
        )
        require(0 < size <= MOST_HEAD_WIDTH and cols % size == 0)
        bias_name = "encoder_decoder_position_bias" if crosses else "position_bias"
        takes_bias = bias_name in call_checks.signature(block).names
        tables = (f"{name}.{k}" for k, v in parts_of(module).items() if type(v) is nn.Embedding)
        return cls(
            *(name, role, width, cols // size, size),
            inputs=tuple(map(by_letter.__getitem__, "qkv")),
            output=layers[3],
            scale=float(own.get("scaling", size**-0.5)),
            layer_index=-1 if role is Role.ENCODER else int(module.layer_idx),
            is_eager=implementation == "eager",
            mask_name="encoder_attention_mask" if crosses else "attention_mask",
            bias_name=bias_name if takes_bias else "",
            bias_table=next(tables, None) if takes_bias else None,
            settings=settings,
        )

    def emit(self, block: Any, program: Program, x: Span, out: Span) -> None:
        inputs = self.inputs[:1] if self.role is Role.CROSSING else self.inputs
        query, *stored = program.project(x, *map(block.get_submodule, inputs))
        if stored:
            keys, values = (each.split(self.heads) for each in stored)
            program.add(Code.STORE, ABSENT, keys, other=values)
        heads = query.split(self.heads)
        program.add(Code.ATTEND, heads, heads, count=self.heads, scale=self.scale)
        program.project(query, block.get_submodule(self.output), out=out)

    def encoded_keys(self, block: Any, encoded: Any, cache: Any) -> Encoded:
        """Those in the cache. Without any, the block's own layers make them."""
        require(isinstance(encoded, Tensor) and encoded.ndim == 3, "there is no encoder's output")
        if cache is not None:
            require(
                type(cache) is EncoderDecoderCache
                and is_dynamic(cache.self_attention_cache)
                and is_dynamic(cache.cross_attention_cache),
                "the cache is no EncoderDecoderCache of two DynamicCaches in memory",
            )
            crossing, index = cache.cross_attention_cache, self.layer_index
            layer = crossing.layers[index] if index < len(crossing.layers) else DynamicLayer()
            is_usual = type(layer) is DynamicLayer and "update" not in vars(layer) | vars(crossing)
            require(is_usual, "the cache has another kind of layer")
            if cache.is_updated.get(index):
                return Encoded(layer.keys, layer.values, is_new=False)
            require(not layer.get_seq_length(), "the cache holds the keys of an earlier input")
        keys, values = (
            block.get_submodule(name)(encoded)
            .unflatten(2, (self.heads, -1))
            .transpose(1, 2)
            .contiguous()
            for name in self.inputs[1:]
        )
        return Encoded(keys, values, is_new=True)

    def store(self, encoded: Encoded, cache: Any) -> None:
        cache.cross_attention_cache.update(encoded.keys, encoded.values, self.layer_index)
        cache.is_updated[self.layer_index] = True

    def default_bias(self, block: Any, x: Tensor, options: Options) -> Tensor:
        tokens, index, cache = x.shape[1], self.layer_index, options.get(cache_argument())
        past, length = 0, tokens
        if self.role is not Role.ENCODER and cache is not None:
            past = cache.get_seq_length(index)
            length += cache.self_attention_cache.get_seq_length(index)
        if self.role is Role.CROSSING:
            length = options[ENCODED_KEYS].keys.shape[2]
        if self.bias_table is None:
            return x.new_zeros(1, self.heads, tokens, length)
        module = block.get_submodule(self.name)
        return module.compute_bias(tokens, length, device=x.device, past_seen_tokens=past)

    def prepare(self, options: Options, step: Step) -> None:
        wants_weights = options.get("output_attentions", self.settings.get(OUTPUT_ATTENTIONS_KEY))
        require(not wants_weights, "attentions are wanted as outputs")
        heads, index = (step.batch, self.heads, self.head_width, step.dtype), self.layer_index
        if self.role is Role.CROSSING:
            view = options[ENCODED_KEYS].view(heads)
        else:
            cache = options.get(cache_argument())
            cache = None if cache is None or index < 0 else cache.self_attention_cache
            view = attention_inputs.own_keys(cache, index, heads, step)
        given = options.get(self.mask_name)
        if given is None and self.role is not Role.DECODER:
            mask = Mask(MaskKind.SEE_ALL)
        else:
            mask = attention_inputs.mask(given, self.heads, view, self.is_eager, step)
        if self.bias_name:
            if mask.kind == MaskKind.SEE_EARLIER:
                given = torch.ones(step.tokens, step.tokens, dtype=torch.bool, device="cpu").tril()
            step.held.append(terms := self._terms(options[self.bias_name], given, view, step))
            mask = attention_inputs.mask(terms, self.heads, view, self.is_eager, step)
        step.context.cache, step.context.mask = view.fields, mask

    def _terms(self, bias: Any, mask: Any, keys: attention_inputs.KeyView, step: Step) -> Tensor:
        """What is added to the scores."""
        require(
            is_plain(bias, step.dtype)
            and bias.shape[1:] == (self.heads, step.tokens, keys.length)
            and len(bias) in (1, step.batch),
            "the bias of the scores has an unusual shape or dtype",
        )
        if mask is not None:
            is_boolean = mask.dtype is torch.bool
            bias = bias.where(mask, torch.finfo(step.dtype).min) if is_boolean else bias + mask
        return bias.contiguous()

    def fill(self, twin: Any, random: Random) -> MultiHead:
        cols = self.heads * self.head_width
        spread = self.scale * self.head_width**0.5
        for name, gain in zip(self.inputs, (_GAIN, 1 / (_GAIN * spread), _GAIN), strict=True):
            fill_linear(twin.get_submodule(name), cols, WIDTH, gain, random)
        fill_linear(twin.get_submodule(self.output), WIDTH, cols, 1 / _GAIN, random)
        if self.bias_table is not None:
            table = twin.get_submodule(self.bias_table)
            give(table, weight=random(table.num_embeddings, self.heads))
        return dataclasses.replace(self, width=WIDTH, settings={})

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        """A first call and a lone token go without a mask or a bias."""
        mask = bias = None
        if past and tokens > 1:
            lengths = {Role.ENCODER: tokens, Role.DECODER: past + tokens}
            length = lengths.get(self.role, self.PROBE_KEYS)
            mask, bias = random(BATCH, 1, tokens, length), random(1, self.heads, tokens, length)
            mask = mask if self.is_eager else mask > mask.amin(-1, keepdim=True)
        return {self.mask_name: mask} | ({self.bias_name: bias} if self.bias_name else {})
