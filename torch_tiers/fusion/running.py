"""One block's weights and call, handed to the native library."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._torch_private import tensor_tables
from torch_tiers.fusion import cache as caches
from torch_tiers.fusion import inputs
from torch_tiers.fusion.pattern import Parts, Uncovered
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import PRODUCT_STEPS, STEPS, BlockKernel, pack_pass
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.quant.tensor import WeightTensor, unpacked, whole_weight
from torch_tiers.quant.weight import Weight
from torch_tiers.units import MiB

# A workspace under this size does not matter to a budget.
_NOTABLE_BYTES = MiB
_view_of = attrgetter("_geometry", "_layout", "_dtype")
_weight_of = attrgetter("_weight")
_resident = attrgetter("blob.resident")


class Runner:
    """Runs a block from its parts. Raises `Uncovered` before it has changed anything.

    Tensors are looked up at every call and never kept, so they may be replaced, rewritten or
    evicted between calls.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.shape = parts, parts.shape
        self._tables = [tensor_tables(product)[0] for product in parts.products]
        norm_tables = [tensor_tables(norm)[0] for norm in parts.norms]
        self._vector_tables = [*[*norm_tables, {}, {}][:4], *self._tables]
        self._vector_names = ["weight"] * 4 + ["bias"] * 7
        self._vector_shapes = [(size,) for size in self.shape.vector_sizes]
        self._views: list[object] = []
        self.weights()

    def weights(self) -> list[Weight]:
        tensors = list(map(dict.get, self._tables, repeat("weight")))
        try:
            views = list(map(_view_of, tensors))
        except AttributeError:
            raise Uncovered("the weights are not all packed") from None
        if views != self._views:
            self._choose_kernel(tensors)
            self._views = list(views)
        return list(map(_weight_of, tensors))

    def _choose_kernel(self, tensors: list[Any]) -> None:
        formats = []
        for tensor, shape in zip(tensors, self.shape.matrix_shapes, strict=True):
            weight = whole_weight(tensor)
            if weight is None or not weight.layout.format.packed or weight.layout.transposed:
                raise Uncovered("the weights are not all packed")
            if (weight.layout.rows, weight.layout.cols) != shape or tensor.dtype != tensors[
                0
            ].dtype:
                raise Uncovered("the weights' shapes or dtypes disagree")
            formats.append(weight.layout.format.name)
        if (native := library.load()) is None:
            raise Uncovered("the native kernels are not in use")
        self.kernel, self.dtype = BlockKernel(native, self.shape, formats), tensors[0].dtype

    def vectors(self) -> list[Tensor | None]:
        """The norms' weights and the biases."""
        vectors = list(map(dict.get, self._vector_tables, self._vector_names))
        for index, vector in enumerate(vectors):
            if vector is None:
                continue
            if isinstance(vector, WeightTensor):
                vector = vectors[index] = unpacked(vector)
            if not (
                type(vector) in (nn.Parameter, Tensor)
                and vector.dtype is self.dtype
                and vector.is_cpu
                and vector.shape == self._vector_shapes[index]
                and vector.is_contiguous()
            ):
                raise Uncovered("a norm or a bias has an unusual dtype, device or shape")
        return vectors

    def __call__(self, x: Any, options: Mapping[str, Any]) -> Tensor:
        parts, shape = self.parts, self.shape
        inputs.check_options(options, parts.config)
        x = inputs.check_hidden(x, shape.width)
        batch, tokens, _ = x.shape
        weights, vectors, dtype = self.weights(), self.vectors(), x.dtype
        if dtype is not self.dtype or any(w.blob.device.type != "cpu" for w in weights):
            raise Uncovered("the weights have another dtype or device than the input")
        angles = inputs.Angles(options.get("position_embeddings"), x, shape.head_width)
        heads = batch, shape.kv_heads, shape.head_width, dtype
        cache, layer, past = options.get("cache"), None, 0
        if cache is not None:
            layer, past = caches.find_layer(cache, parts.layer_index, heads)
        attention = parts.config._attn_implementation
        mask = inputs.mask_fields(options.get("attention_mask"), x, shape.heads, past, attention)
        if (nbytes := self.kernel.workspace_bytes(dtype, batch * tokens)) < 0:
            raise Uncovered("there are too many tokens")

        make_room = weights[0].blob.make_room
        if nbytes >= _NOTABLE_BYTES:
            make_room(nbytes + x.nbytes)
        if layer is None:
            held = x.new_empty((2, batch, shape.kv_heads, tokens, shape.head_width))
            keys, half_bytes, capacity = held.data_ptr(), held.nbytes // 2, tokens
        else:
            room = caches.reserve(layer, heads, tokens, make_room)
            keys = room.address + (room.end - past) * room.token_bytes
            half_bytes, capacity = room.half_bytes, room.capacity
        workspace, out = x.new_empty(nbytes, dtype=torch.uint8), torch.empty_like(x)
        run = pack_pass(
            *(DTYPE_NUMBERS[dtype], batch, tokens, x.data_ptr(), out.data_ptr()),
            *(angles.fields if parts.rotates else (0, 0, 0)),
            *(keys, keys + half_bytes, capacity, past),
            *mask,
            *(workspace.data_ptr(), nbytes),
        )
        self._execute(weights, vectors, run)
        if layer is not None:
            caches.advance(layer, room, tokens)
        return out

    def _execute(self, weights: list[Weight], vectors: list[Tensor | None], run: bytes) -> None:
        """Resident matrices take part in one call. The others break it up, a piece at a time."""
        kernel = self.kernel
        matrices = [None] * len(weights) if events.tracing() else list(map(_resident, weights))
        block, done = kernel.bind(vectors, matrices), 0
        for step, weight, matrix in zip(PRODUCT_STEPS, weights, matrices, strict=True):
            if matrix is not None:
                continue
            if done < step:
                kernel.run_steps(block, run, done, step)
            for piece in weight.pieces(0, weight.layout.rows, Use.COMPUTE):
                with events.span("compute", weight.record.name):
                    kernel.run_piece(block, run, step, *piece)
            done = step + 1
        kernel.run_steps(block, run, done, STEPS)
