"""One block's weights and call, handed to the native library."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.units import MiB
from torch_tiers.decode import call_checks, kv_cache
from torch_tiers.decode.matchers import NotFusable, Parts
from torch_tiers.decode.weights import Parameters
from torch_tiers.kernels.decoder import pack_pass
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.storage import pages

SMALL_BYTES = MiB


class _SmallWorkspace(threading.local):
    """Serves every block that a thread runs on a few tokens. Its pages count once written."""

    def __init__(self) -> None:
        self._pages = pages(SMALL_BYTES)
        self.address = self._pages.data_ptr()


small_workspace = _SmallWorkspace()


class Runner:
    """Runs a block from its parts. Raises `NotFusable` before it has changed anything."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.shape = parts, parts.shape
        self.parameters = Parameters(parts)
        self._settings = vars(parts.config)

    def __call__(self, x: Any, options: Mapping[str, Any]) -> Tensor:
        parts, shape, parameters = self.parts, self.shape, self.parameters
        call_checks.check_options(options, self._settings)
        tensors, dtype = parameters.read(), parameters.dtype
        batch, tokens = call_checks.hidden_sizes(x, dtype, shape.width)
        cos, sin, angle_stride = call_checks.angles(
            options, dtype, (batch, tokens, shape.head_width)
        )
        heads = batch, shape.kv_heads, shape.head_width, dtype
        cache, layer, past = options.get("cache"), None, 0
        if cache is not None:
            layer, past = kv_cache.find_layer(cache, parts.layer_index, heads)
        scores = batch, shape.heads, tokens, past + tokens
        mask = call_checks.mask_fields(options.get("attention_mask"), dtype, scores, self._settings)
        if (nbytes := parameters.kernel.workspace_bytes(dtype, batch * tokens)) < 0:
            raise NotFusable("there are too many tokens")

        make_room, workspace = tensors[0]._weight.blob.make_room, small_workspace.address
        if nbytes > SMALL_BYTES:
            make_room(nbytes + x.nbytes)
            large = x.new_empty(nbytes, dtype=torch.uint8)
            workspace = large.data_ptr()
        if layer is None:
            unkept = x.new_empty((2, batch, shape.kv_heads, tokens, shape.head_width))
            cache_fields = unkept[0].data_ptr(), unkept[1].data_ptr(), tokens
        else:
            kv_buffer = kv_cache.reserve(layer, heads, tokens, make_room)
            cache_fields = kv_buffer.fields(past)
        x = x.contiguous()
        out = torch.empty_like(x)
        run = pack_pass(
            *(DTYPE_NUMBERS[dtype], batch, tokens, x.data_ptr(), out.data_ptr()),
            *((cos.data_ptr(), sin.data_ptr(), angle_stride) if parts.rotates else (0, 0, 0)),
            *(*cache_fields, past),
            *mask,
            *(workspace, nbytes),
        )
        parameters.run(tensors, run)
        if layer is not None:
            kv_cache.advance(layer, kv_buffer, tokens)
        return out
