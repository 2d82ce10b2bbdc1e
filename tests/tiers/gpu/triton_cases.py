"""The Triton kernels against the reference. As a script, it runs them without a GPU.

TRITON_INTERPRET=1 python triton_cases.py interpret DTYPE [FORMAT ...]
python triton_cases.py launch FOLDER ARCHITECTURE DTYPE [FORMAT ...]
python triton_cases.py count FOLDER ARCHITECTURE FORMAT
"""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import torch

from torch_tiers import kernels
from torch_tiers.kernels import gpu, reference

SHAPES = ((7, 33), (20, 560))
# Rows, columns, tokens, and whether there is a bias. The last is too many tokens to stay packed.
PRODUCTS = (
    (16, 32, 1, False),
    (7, 33, 2, True),
    (20, 1120, 1, True),
    (7, 33, 9, False),
    (7, 33, 65, True),
)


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
    for rows, cols in SHAPES:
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
    for rows, cols, tokens, has_bias in PRODUCTS:
        matrix, values = packed(format, rows, cols, device)
        x, bias = torch.randn(cols, tokens).t().to(dtype), torch.randn(rows).to(dtype)
        wide = torch.full((tokens, rows + 2), 7.0, dtype=dtype, device=device)
        matrix.linear(x.to(device), bias.to(device) if has_bias else None, wide[:, 1:-1])
        assert_near(wide[:, 1:-1], x.float() @ values.t() + bias * has_bias)
        assert wide[:, [0, -1]].eq(7).all()


def check_tokens_apart(format, dtype, device, cols=2048, counts=(3, 33)):
    """A token has the same bits alone as among others, though one of those is NaN."""
    matrix, values = packed(format, 40, cols, device)
    x = torch.randn(max(counts), cols).to(dtype)
    x[0, 5], x[2, :64] = torch.nan, 0
    alone = torch.cat([matrix.linear(token[None].to(device)) for token in x[:3]])
    assert alone[0].isnan().all()
    for count in counts:
        together = matrix.linear(x[:count].to(device))
        assert together[0].isnan().all() and torch.equal(together[1:3], alone[1:])
        assert_near(together[1:], x[1:count].float() @ values.t())


def check_rounding(format, device):
    """The CPU's kernels round activations alike, so only the result's own rounding differs."""
    matrix, _ = packed(format, 32, 256, device)
    x = torch.randn(4, 256).half()
    native = kernels.Matrix(matrix._data.cpu(), format, 32, 256).linear(x.float())
    assert (matrix.linear(x.to(device)).cpu() - native).norm() < 5e-4 * native.norm()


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
        if dtype is torch.float16:
            check_rounding(format, device)


def interpret(dtype, *formats):
    from torch_tiers.kernels import triton_launch

    triton_launch.try_out(torch.device("cpu"))
    gpu._tried = lambda device, setting: triton_launch
    reference.linear = reference.gather = None
    check_all("cpu", [dtype], formats := formats or kernels.PACKED_FORMATS)
    check_tokens_apart(formats[0], getattr(torch, dtype), "cpu", 1120, (3,))


def disassembled(build, option):
    from triton import knobs

    tool = Path(knobs.nvidia.cuobjdump.path)
    return subprocess.check_output([tool, option, build], text=True, env={"PATH": tool.parent})


def idle(folder, architecture):
    import idle_driver

    driver = idle_driver.install(folder)
    driver.capability = divmod(int(architecture), 10)
    return driver


def blank(format, rows, cols):
    data = torch.empty(rows // 16 * kernels.panel_bytes(format, cols), dtype=torch.uint8)
    return gpu.PackedMatrix(data, format, rows, cols)


def launch(folder, architecture, dtype, *formats):
    """Each kernel is built and launched by Triton's call, and then by our shortcut."""
    driver, dtype = idle(folder, architecture), getattr(torch, dtype)
    rows, cols, ends = 64, 4096, torch.tensor([1, 3], dtype=torch.int32)
    x, bias, out = (torch.empty(*shape, dtype=dtype) for shape in ((64, cols), (rows,), (64, rows)))
    for format in formats or kernels.PACKED_FORMATS:
        matrix, before = blank(format, rows, cols), driver.count("launches")
        for tokens in (1, 3):
            driver.watch([])
            matrix.dequantize(torch.empty(rows, cols, dtype=dtype))
            matrix.gather(torch.arange(tokens), x[:tokens])
            matrix.grouped(x[:tokens], ends)
            matrix.grouped(x[tokens:], ends)
        for tokens in (1, 7, 16, 32, 64) * 2:
            driver.watch([8] * 3)
            matrix.linear(x[:tokens], bias, out[:tokens])
            assert driver.arguments()[::2] == [matrix._data.data_ptr(), bias.data_ptr()]
        assert driver.count("launches") - before == 2 * 5 + 10 * 2
    builds = list(Path(folder).glob("*/*_kernel.cubin"))
    assert len(builds) >= 6 * len(formats or kernels.PACKED_FORMATS)
    for build in builds:
        assert f"sm_{architecture}" in build.with_suffix(".ptx").read_text()
    usages = {build: disassembled(build, "-res-usage").splitlines()[-1] for build in builds}
    spills = [
        f"{build.name} {usage}" for build, usage in usages.items() if " STACK:0 " not in usage
    ]
    assert not spills, f"In {formats}, for sm_{architecture}, registers spill: {spills}"


def count(folder, architecture, format):
    """Prints the instructions that one token's product takes for each weight."""
    idle(folder, architecture)
    blank(format, 16, 14336).linear(torch.empty(1, 14336, dtype=torch.float16))
    (build,) = Path(folder).glob("*/token_kernel.cubin")
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", disassembled(build, "-sass"))
    code = {int(address, 16): text for address, text in lines}
    jumps = ((at, re.search(r"BRA.* 0x(\w+)", text)) for at, text in code.items())
    ((first, last),) = [(to, at) for at, m in jumps if m and (to := int(m[1], 16)) < at]
    loop = [text for at, text in code.items() if first <= at <= last]
    # A warp's `mma` takes 16 columns of 16 rows, or of 8 on Turing.
    weights = sum(128 if ".8816" in text else 256 for text in loop if "IMMA" in text)
    print(32 * len(loop) / weights)


if __name__ == "__main__":
    {"interpret": interpret, "launch": launch, "count": count}[sys.argv[1]](*sys.argv[2:])
