"""The Triton kernels against the reference, on `device`."""

import sys

import torch

from torch_tiers import kernels
from torch_tiers.kernels import gpu, reference

FORMATS = ("int8", "q4", "q4_min")
SHAPES = ((16, 32), (7, 33), (20, 560))


def packed(format, rows, cols, device):
    torch.manual_seed(rows)
    return kernels.quantize(torch.randn(rows, cols) + 0.3, format).data.to(device)


def unpacked(data, format, rows, cols, dtype=torch.float32):
    out = torch.empty(rows, cols, dtype=dtype)
    reference.dequantize(data.cpu(), format, out)
    return out


def check_unpacking(format, dtype, device):
    for rows, cols in SHAPES:
        data = packed(format, rows, cols, device)
        guarded = torch.full((rows + 1, cols), 7.0, dtype=dtype, device=device)
        gpu.dequantize(data, format, guarded[:rows])
        expected = unpacked(data, format, rows, cols, dtype)
        torch.testing.assert_close(guarded[:rows].cpu(), expected)
        assert guarded[rows].eq(7).all()


def check_saturation(device):
    data = kernels.quantize(torch.full((16, 32), 1e5), "q4").data.to(device)
    gpu.dequantize(data, "q4", out := torch.empty(16, 32, dtype=torch.float16, device=device))
    assert out.eq(65504).all()


def check_products(format, dtype, device):
    for (rows, cols), tokens in zip((*SHAPES, SHAPES[1]), (1, 2, 1, 9), strict=True):
        data = packed(format, rows, cols, device)
        x, bias = torch.randn(cols, tokens).t().to(dtype), torch.randn(rows).to(dtype)
        expected = x.float() @ unpacked(data, format, rows, cols).t()
        for offset in (None, bias):
            wide = torch.full((tokens, rows + 2), 7.0, dtype=dtype, device=device)
            on_device = None if offset is None else offset.to(device)
            gpu.linear(data, format, x.to(device), on_device, wide[:, 1:-1])
            wanted = expected if offset is None else expected + offset
            error = (wide[:, 1:-1].cpu() - wanted).norm() / wanted.norm()
            assert error < (1e-5 if dtype == torch.float32 else 0.01)
            assert wide[:, [0, -1]].eq(7).all()


def check_all(device, dtypes=("float32", "float16", "bfloat16")):
    check_saturation(device)
    for format in FORMATS:
        for dtype in (getattr(torch, name) for name in dtypes):
            check_unpacking(format, dtype, device)
            check_products(format, dtype, device)


if __name__ == "__main__":
    from torch_tiers.kernels import triton_kernels

    triton_kernels.try_out(torch.device("cpu"))
    gpu._triton = lambda device: triton_kernels
    reference.linear = None
    check_all("cpu", sys.argv[1:])
