"""The Triton kernels against the reference. As a script, it runs them without a GPU.

TRITON_INTERPRET=1 python triton_cases.py interpret DTYPE [FORMAT ...]
python triton_cases.py launch FOLDER ARCHITECTURE DTYPE [FORMAT ...]
"""

import itertools
import sys
from pathlib import Path

import torch

from torch_tiers import kernels
from torch_tiers.kernels import gpu, reference

SHAPES = ((16, 32), (7, 33), (20, 560))


def packed(format, rows, cols, device):
    """A matrix on `device`, and its values on the CPU."""
    torch.manual_seed(rows)
    data = kernels.quantize(torch.randn(rows, cols) + 0.3, format).data
    reference.dequantize(data, format, values := torch.empty(rows, cols))
    return gpu.PackedMatrix(data.to(device), format, rows, cols), values


def assert_near(actual, wanted):
    error = (actual.cpu() - wanted).norm() / wanted.norm()
    assert error < (1e-5 if actual.dtype == torch.float32 else 0.01), error


def check_unpacking(format, dtype, device):
    for rows, cols in SHAPES[1:]:
        matrix, values = packed(format, rows, cols, device)
        guarded = torch.full((rows + 1, cols), 7.0, dtype=dtype, device=device)
        matrix.dequantize(guarded[:rows])
        torch.testing.assert_close(guarded[:rows].cpu(), values.to(dtype))
        indices = torch.tensor([rows - 1, 0, 3, 3])
        matrix.gather(indices.to(device), guarded[-5:-1])
        torch.testing.assert_close(guarded[-5:-1].cpu(), values[indices].to(dtype))
        assert guarded[rows].eq(7).all()


def check_saturation(device):
    data = kernels.quantize(torch.full((16, 32), 1e5), "q4").data.to(device)
    out = torch.empty(16, 32, dtype=torch.float16, device=device)
    gpu.PackedMatrix(data, "q4", 16, 32).dequantize(out)
    assert out.eq(65504).all()


def check_products(format, dtype, device):
    cases = zip((*SHAPES, SHAPES[1]), (1, 2, 1, 9), (False, True, False, True), strict=True)
    for (rows, cols), tokens, has_bias in cases:
        matrix, values = packed(format, rows, cols, device)
        x, bias = torch.randn(cols, tokens).t().to(dtype), torch.randn(rows).to(dtype)
        wide = torch.full((tokens, rows + 2), 7.0, dtype=dtype, device=device)
        matrix.linear(x.to(device), bias.to(device) if has_bias else None, wide[:, 1:-1])
        assert_near(wide[:, 1:-1], x.float() @ values.t() + bias * has_bias)
        assert wide[:, [0, -1]].eq(7).all()


def check_groups(format, dtype, device):
    """Three matrices that end within panels. One has no tokens, and the last token has none."""
    matrix, values = packed(format, 3 * 13, 290, device)
    for ends in ([1, 1, 2], [0, 35, 37]):
        x = torch.randn(ends[-1] + 1, 290).to(dtype)
        out = matrix.grouped(x.to(device), torch.tensor(ends, device=device))
        groups = zip(itertools.pairwise([0, *ends]), values.split(13), strict=True)
        assert_near(out[:-1], torch.cat([x[a:b].float() @ rows.t() for (a, b), rows in groups]))
        assert not out[-1].any()


def check_all(device, dtypes=("float32", "float16", "bfloat16"), formats=kernels.PACKED_FORMATS):
    check_saturation(device)
    for format, dtype in itertools.product(formats, (getattr(torch, name) for name in dtypes)):
        check_unpacking(format, dtype, device)
        check_products(format, dtype, device)
        check_groups(format, dtype, device)


def interpret(dtype, *formats):
    from torch_tiers.kernels import triton_launch

    triton_launch.try_out(torch.device("cpu"))
    gpu._tried = lambda device, setting: triton_launch
    reference.linear = reference.gather = None
    check_all("cpu", [dtype], formats or kernels.PACKED_FORMATS)


def launch(folder, architecture, dtype, *formats):
    """Each kernel is built and launched by Triton's call, and then by our shortcut."""
    import idle_driver

    driver, dtype = idle_driver.install(folder), getattr(torch, dtype)
    driver.capability = divmod(int(architecture), 10)
    rows, cols, ends = 64, 4096, torch.tensor([1, 3], dtype=torch.int32)
    x, bias, out = (torch.empty(*shape, dtype=dtype) for shape in ((9, cols), (rows,), (3, rows)))
    for format in formats or kernels.PACKED_FORMATS:
        data = torch.empty(rows // 16 * kernels.panel_bytes(format, cols), dtype=torch.uint8)
        matrix, before = gpu.PackedMatrix(data, format, rows, cols), driver.count("launches")
        for tokens in (1, 3):
            driver.watch([])
            matrix.dequantize(torch.empty(rows, cols, dtype=dtype))
            matrix.gather(torch.arange(tokens), x[:tokens])
            matrix.grouped(x[:tokens], ends)
            matrix.grouped(x[tokens:], ends)
            driver.watch([8] * 4 + [4] * 3)
            matrix.linear(x[:tokens], bias, out[:tokens])
            addresses = [tensor.data_ptr() for tensor in (data, x, bias, out)]
            assert driver.arguments() == [*addresses, rows, tokens, rows]
            assert driver.count("programs") == rows // 16 * tokens
        assert driver.count("launches") - before == 10
    builds = list(Path(folder).glob("*/*_kernel.cubin"))
    assert len(builds) == 5 * len(formats or kernels.PACKED_FORMATS)
    for build in builds:
        assert f"sm_{architecture}" in build.with_suffix(".ptx").read_text()


if __name__ == "__main__":
    {"interpret": interpret, "launch": launch}[sys.argv[1]](*sys.argv[2:])
