"""Triton's kernels on the formats without a quantizer. As a script, it needs no GPU.

TRITON_INTERPRET=1 python imported_cases.py interpret DTYPE [FORMAT ...]
python imported_cases.py build FOLDER ARCHITECTURE DTYPE [FORMAT ...]
"""

import sys
from pathlib import Path

import torch
from triton_cases import assert_near, blank, disassembled, idle

from torch_tiers.kernels import gpu, reference
from torch_tiers.kernels.layout import IMPORTED_GRIDS
from torch_tiers.quant.codecs import STORED_FORMATS


def check(format, dtype, device):
    from imported_blocks import source_rows

    torch.manual_seed(0)
    source, values = source_rows(format, 20, 256)
    data = STORED_FORMATS[format].from_source(source, 256).to(device)
    # Inputs that int8 holds exactly: over so few sums, their rounding would hide a fault.
    x = torch.randint(-127, 128, (3, 256)).index_fill(1, torch.arange(0, 256, 32), 127)
    matrix, x = gpu.PackedMatrix(data, format, 20, 256), x.div(4096).to(dtype)
    out = torch.empty_like(values, device=device)
    matrix.gather(torch.arange(19, -1, -1, device=device), out)
    assert torch.equal(out.cpu(), values.flip(0))
    bias, wide = torch.randn(20).to(dtype), torch.full((3, 22), 7.0, dtype=dtype, device=device)
    matrix.linear(x.to(device), bias.to(device), wide[:, 1:-1])
    assert_near(wide[:, 1:-1], x.float() @ values.t() + bias)
    assert wide[:, [0, -1]].eq(7).all()
    assert torch.equal(matrix.linear(x[1:2].to(device), bias.to(device)), wide[1:2, 1:-1])
    out = matrix.grouped(x.to(device), torch.tensor([0, 2], device=device))
    assert_near(out[:2], x[:2].float() @ values[10:].t())
    assert not out[2].any()


def interpret(dtype, *formats):
    from torch_tiers.kernels import triton_launch

    sys.path.append(str(Path(__file__).parents[2]))
    gpu._tried = lambda device, setting: triton_launch
    reference.linear = reference.gather = None
    for format in formats or IMPORTED_GRIDS:
        check(format, getattr(torch, dtype), "cpu")


def build(folder, architecture, dtype, *formats):
    idle(folder, architecture)
    from torch_tiers.kernels import triton_launch

    # This driver runs nothing, so no product could be right.
    triton_launch._is_right = lambda format, device: True
    x, formats = torch.empty(32, 4096, dtype=getattr(torch, dtype)), formats or IMPORTED_GRIDS
    for format in formats:
        matrix = blank(format, 64, 4096)
        matrix.gather(torch.arange(32), x)
        for tokens in 1, 8, 32:
            matrix.linear(x[:tokens])
    builds = list(Path(folder).glob("*/*_kernel.cubin"))
    assert len(builds) == 3 + 4 * len({IMPORTED_GRIDS[format] for format in formats})
    usages = [disassembled(each, "-res-usage").splitlines()[-1] for each in builds]
    spills = [
        (b.stem, usage) for b, usage in zip(builds, usages, strict=True) if " STACK:0 " not in usage
    ]
    assert not spills, spills


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]](*sys.argv[2:])
