"""Decoder blocks with random weights, and what plain torch makes of them."""

import itertools

import torch
import torch.nn.functional as F

from torch_tiers import kernels
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import BlockKernel, BlockShape, Mask, pack_pass
from torch_tiers.kernels.layout import DTYPE_NUMBERS

FORMATS = "q4", "int8", "q4_min", "int8", "q4", "q4_min", "q4"
_HEADS = (4, 2, 64), (3, 1, 34), (1, 1, 256), (2, 2, 2)
_LENGTHS = (1, 0), (1, 130), (3, 61), (70, 0), (150, 5)
_DTYPES = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
BLOCK_CASES = [
    (heads, lengths, Mask((index + index // 4) % 4), next(_DTYPES))
    for index, (lengths, heads) in enumerate(itertools.product(_LENGTHS, _HEADS))
]


class BlockCase:
    def __init__(self, heads, lengths, mask_kind, dtype):
        def random(*size):
            return torch.randn(size).to(dtype)

        self.shape = shape = BlockShape(
            70, 45, *heads, heads[2] ** -0.5, 0.9, (1e-5, 0.1, 0.2, 0.3)
        )
        self.mask_kind, (tokens, self.past) = mask_kind, lengths
        self.vectors = [1 + random(size) / 4 for size in shape.vector_sizes[:4]]
        self.vectors += [random(size) / 4 for size in shape.vector_sizes[4:]]
        self.matrices = [
            kernels.Matrix(kernels.quantize(random(*size) / size[1] ** 0.5, f).data, f, *size)
            for size, f in zip(shape.matrix_shapes, FORMATS, strict=True)
        ]
        self.x, self.out = random(2, tokens, shape.width), random(2, tokens, shape.width)
        angles = random(2, tokens, shape.head_width // 2).repeat(1, 1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.keys, self.values = random(2, 2, shape.kv_heads, sum(lengths), shape.head_width)
        scores = random(2, shape.heads, tokens, sum(lengths))
        self.mask = {Mask.SEE_WHERE_TRUE: scores > 0, Mask.ADD_TO_SCORES: scores}.get(mask_kind)

    def buffers(self):
        inputs = self.x, self.cos, self.sin, self.keys, self.values, self.mask
        matrices = (matrix.data for matrix in self.matrices)
        return [*self.vectors, *matrices, *(tensor for tensor in inputs if tensor is not None)]

    def structs(self, address):
        """A `tt_block` and a `tt_pass`."""
        (batch, tokens, _), dtype = self.x.shape, self.x.dtype
        self.kernel = BlockKernel(library.load(), self.shape, FORMATS)
        nbytes = self.kernel.workspace_bytes(dtype, batch * tokens)
        self.workspace = torch.full((nbytes,), 255, dtype=torch.uint8)
        matrices = [address(matrix.data) for matrix in self.matrices]
        mask = (0, 0, 0, 0) if self.mask is None else (address(self.mask), *self.mask.stride()[:3])
        return self.kernel.bind(list(map(address, self.vectors)), dtype, matrices), pack_pass(
            *(DTYPE_NUMBERS[dtype], batch, tokens, address(self.x), address(self.out)),
            *(address(self.cos), address(self.sin), self.cos.stride(0)),
            *(address(self.keys), address(self.values), self.past + tokens, self.past),
            *(self.mask_kind, *mask, address(self.workspace), nbytes),
        )

    def expected(self):
        shape, x = self.shape, self.x.float()

        def norm(x, which):
            return F.rms_norm(x, x.shape[-1:], self.vectors[which].float(), shape.epsilons[which])

        def product(x, which):
            weight = self.matrices[which].dequantize(torch.float32)
            return F.linear(x, weight, self.vectors[4 + which].float())

        def rotate(x):
            first, second = x.chunk(2, -1)
            return x * self.cos[:, None] + torch.cat([-second, first], -1) * self.sin[:, None]

        query, key, value = (
            product(norm(x, 0), which).unflatten(-1, (-1, shape.head_width)).transpose(1, 2)
            for which in range(3)
        )
        keys = torch.cat([self.keys[:, :, : self.past], rotate(norm(key, 3))], 2)
        values = torch.cat([self.values[:, :, : self.past], value], 2)
        mask = self.mask.float() if self.mask_kind is Mask.ADD_TO_SCORES else self.mask
        if self.mask_kind is Mask.SEE_EARLIER:
            mask = torch.ones(x.shape[1], keys.shape[2], dtype=torch.bool).tril(self.past)
        mixed = F.scaled_dot_product_attention(
            rotate(norm(query, 2)), keys, values, mask, scale=shape.score_scale, enable_gqa=True
        )
        x = x + shape.residual_scale * product(mixed.transpose(1, 2).flatten(2), 3)
        gated = F.silu(product(norm(x, 1), 4)) * product(norm(x, 1), 5)
        return x + shape.residual_scale * product(gated, 6)

    def assert_result(self, out):
        """Four roundings to int8 lie on the way, each good to the 1% of one product."""
        expected = self.expected()
        assert (out.float() - expected).norm() < 0.02 * (expected - self.x).norm()
