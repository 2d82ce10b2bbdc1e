"""Decodes one token through all of a stack's fused blocks, with no Python between them.

Weights flush the interpreter from the CPU's caches, so checking every block first and then running
them back to back takes a fraction of the time. The bits are the same. A call that this does not
cover goes to the stack's own forward, where each block decides for itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from torch_tiers._base.mixins import mixins_of, original_class
from torch_tiers._base.torch_private import child_table
from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
    OUTPUT_ATTENTIONS_KEY,
)
from torch_tiers.decode import call_checks, kv_cache, stack_probe
from torch_tiers.decode.block import KEY, Fused
from torch_tiers.decode.matchers import NotFusable
from torch_tiers.decode.runner import SMALL_BYTES, Runner, small_workspace
from torch_tiers.decode.watch import Watch
from torch_tiers.decode.weights import ResidentParameters
from torch_tiers.kernels.decoder import pack_pass
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.memory import events
from torch_tiers.tiers.module.offload import RemovableMixin

_PARTS = "embed_tokens", "rotary_emb", "norm", "layers"
_UNDERSTOOD = frozenset({"input_ids", "attention_mask", "position_ids", "cache", "use_cache"})
# Each of these makes the stack's own forward do more than the pattern.
_OTHER_SETTINGS = "output_hidden_states", OUTPUT_ATTENTIONS_KEY, "attention_chunk_size"
_SDPA = {ATTENTION_KEY: "sdpa"}


def is_candidate(module: nn.Module) -> bool:
    children = child_table(module)
    return (
        children.keys() == set(_PARTS)
        and type(children["layers"]) is nn.ModuleList
        and any(isinstance(block, Fused) for block in children["layers"])
    )


class _Plan:
    """A stack's blocks as they were found. It has no runners if they or the probe will not do."""

    def __init__(self, stack: Any) -> None:
        self._layers = layers = stack.layers
        self._watch, self._form = Watch(layers), self._read(stack)
        try:
            self.runners = self._judge(stack)
        except NotFusable:
            self.runners = []
        self.parameters = ResidentParameters([runner.parameters for runner in self.runners])

    @staticmethod
    def _judge(stack: Any) -> list[Runner]:
        runners = []
        for index, block in enumerate(stack.layers):
            if mixins_of(block) != (Fused,) or "forward" in vars(block):
                raise NotFusable("a block has another forward")
            runners.append(runner := vars(block)[KEY].judge(block))
            parts = runner.parts
            if (parts.layer_index, parts.shape) != (index, runners[0].shape):
                raise NotFusable("the blocks differ")
            if parts.config is not stack.config:
                raise NotFusable("a block has a config of its own")
        stack_probe.check(stack)
        return runners

    @staticmethod
    def _read(stack: Any) -> tuple[object, ...]:
        layers, config = child_table(stack).get("layers"), stack.__dict__["config"]
        count = config.__dict__.get("num_hidden_layers")
        cls: Any = original_class(stack)
        return id(layers), len(layers or ()), id(config), count, cls.forward

    def is_current(self, stack: nn.Module) -> bool:
        return self._form == self._read(stack) and self._watch.is_unchanged(self._layers)

    def is_free(self) -> bool:
        watch = self._watch
        return bool(self.runners) and not (watch.has_training_part() or watch.has_hooks())


class StackFusion:
    """A stack's state. A copy shares the note of its own model, and plans afresh."""

    def __init__(self, note: dict[str, Any]) -> None:
        self.note = note
        self._plan: _Plan | None = None

    def __reduce__(self) -> Any:
        return StackFusion, (self.note,)

    def decode(self, stack: Any, options: Mapping[str, Any]) -> BaseModelOutputWithPast:
        """Raises `NotFusable` before it has changed anything."""
        ids, cache, settings = options.get("input_ids"), options.get("cache"), vars(stack.config)
        _check_call(ids, options, settings)
        assert ids is not None
        if (plan := self._plan) is None or not plan.is_current(stack):
            plan = self._plan = _Plan(stack)
        if not plan.is_free():
            raise NotFusable("the blocks are not all fused")
        blocks, _held = plan.parameters.bind()
        shape, first = plan.runners[0].shape, plan.runners[0].parameters
        batch, dtype, kernel = len(ids), first.dtype, first.kernel
        heads = batch, shape.kv_heads, shape.head_width, dtype
        layers, past = _layers(cache, len(blocks), heads)
        nbytes = kernel.workspace_bytes(dtype, batch)
        if past >= (settings.get("sliding_window") or past + 1) or not 0 < nbytes <= SMALL_BYTES:
            raise NotFusable("a window slides, or the batch is large")
        mask = _padding(options.get("attention_mask"), batch, past + 1)
        mask_fields = call_checks.mask_fields(mask, dtype, (batch, shape.heads, 1, past + 1), _SDPA)

        embed, rotate, normalize, _ = map(child_table(stack).__getitem__, _PARTS)
        x = embed(ids)
        if (multiplier := stack.__dict__.get("embedding_multiplier")) is not None:
            x = x * multiplier
        if (positions := options.get("position_ids")) is None:
            positions = torch.full((1, 1), past, device="cpu")
        given = {"position_embeddings": rotate(x, position_ids=positions)}
        if call_checks.hidden_sizes(x, dtype, shape.width) != (batch, 1):
            raise NotFusable("the embedding has an unusual shape")
        cos, sin, stride = call_checks.angles(given, dtype, (batch, 1, shape.head_width))

        x = x.clone(memory_format=torch.contiguous_format)
        front = DTYPE_NUMBERS[dtype], batch, 1, x.data_ptr(), x.data_ptr()
        fronts = (*front, 0, 0, 0), (*front, cos.data_ptr(), sin.data_ptr(), stride)
        back = past, *mask_fields, small_workspace.address, nbytes
        make_room = first.tables[0]["weight"]._weight.blob.make_room
        kv_buffers = [kv_cache.reserve(layer, heads, 1, make_room) for layer in layers]
        runs = [
            pack_pass(*fronts[runner.parts.rotates], *kv_buffer.fields(past), *back)
            for runner, kv_buffer in zip(plan.runners, kv_buffers, strict=True)
        ]
        kernel.run_all(blocks, runs)
        for layer, kv_buffer in zip(layers, kv_buffers, strict=True):
            kv_cache.advance(layer, kv_buffer, 1)
        self.note["fused_calls"] += len(blocks)
        self.note["whole_stack_steps"] += 1
        return BaseModelOutputWithPast(last_hidden_state=normalize(x), cache=cache)


def _check_call(ids: Any, options: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    call_checks.check_torch_state()
    if type(ids) is not Tensor or ids.shape[1:] != (1,) or events.tracing():
        raise NotFusable("this is no plain step of one token")
    if (
        any(options[name] is not None for name in options.keys() - _UNDERSTOOD)
        or any(map(settings.get, _OTHER_SETTINGS))
        or "is_causal" in settings
        or not settings.get("return_dict", True)
        or settings.get(ATTENTION_KEY) not in ("sdpa", "eager")
    ):
        raise NotFusable("more is wanted than the last hidden state")


def _layers(cache: Any, count: int, heads: kv_cache.Heads) -> tuple[list[Any], int]:
    found = [kv_cache.find_layer(cache, index, heads) for index in range(count)]
    past = cache.get_seq_length()
    if any(visible != past for _, visible in found):
        raise NotFusable("the layers of the cache hold different tokens")
    return [layer for layer, _ in found], past


def _padding(mask: Any, batch: int, length: int) -> Tensor | None:
    if mask is None:
        return None
    if type(mask) is not Tensor or mask.shape != (batch, length):
        raise NotFusable("the mask is no padding mask")
    return mask.bool()[:, None, None]


class FusedStack(RemovableMixin, nn.Module):
    """The mixin."""

    _tiers_state = (KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not args and (fusion := self.__dict__.get(KEY)):
            # Nothing is lost: where a block too must take the ordinary path, it tells the report.
            with contextlib.suppress(NotFusable):
                return fusion.decode(self, kwargs)
        return super().forward(*args, **kwargs)
