"""Other builds of the C++: with sanitizers, for Arm, as a wheel, and with no compiler."""

import io
import itertools
import os
import platform
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from imported_blocks import source_rows
from kernel_oracles import (
    DTYPES,
    FORMATS,
    PLAIN,
    SHAPES,
    TOKENS,
    assert_product,
    assert_transposed_product,
    dense,
    matrix_of,
    relative_error,
    transposed_product,
)
from program_oracle import CASES, make_case
from wheels import extract_library, make_wheel

from torch_tiers import kernels
from torch_tiers.kernels import codebooks
from torch_tiers.kernels.block_search import Effort, effort_for
from torch_tiers.kernels.layout import ALL_GRIDS, DTYPE_NUMBERS, GRIDS, IMPORTED_GRIDS, CodebookGrid
from torch_tiers.quant.codecs import STORED_FORMATS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NUMBERS = {"fp16": 1, "bf16": 2} | {name: grid.number for name, grid in ALL_GRIDS.items()}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return done.stdout


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def build_driver(folder, *settings):
    driver = Path(__file__).with_name("driver.cpp")
    run("cmake", "-S", ROOT / "csrc", "-B", folder, f"-DTT_TEST_DRIVER={driver}", *settings)
    run("cmake", "--build", folder, "--target", "driver", "--parallel", "2")
    return folder / "driver"


def build_wheel(folder, **environment):
    options = "--no-build-isolation", "--no-deps", "--no-index", "--wheel-dir", folder
    run(sys.executable, "-m", "pip", "wheel", *options, ROOT, env=os.environ | environment)
    (wheel,) = folder.glob("*.whl")
    return wheel


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def make_cases():
    dtypes = itertools.cycle(DTYPES)
    sizes = [*itertools.product(SHAPES, TOKENS), ((700, 500), 2), ((700, 500), 40)]
    others = [format for format in GRIDS if format not in FORMATS]
    few = [((83, 305), tokens) for tokens in (1, 2, 3, 4, 6, 13)]
    cases = *itertools.product(FORMATS, sizes), *itertools.product(others, few)
    for format, ((rows, cols), tokens) in cases:
        dtype = next(dtypes)
        weight = (torch.randn(rows, cols) * torch.logspace(0, -8, rows)[:, None]).to(dtype)
        x, bias = torch.randn(tokens, cols, dtype=dtype), torch.randn(rows, dtype=dtype)
        if tokens > 2:
            x[-1, -1], x[-2, :32] = torch.nan, 0
        yield weight, matrix_of(weight, format), x, bias
    for format, tokens in itertools.product(IMPORTED_GRIDS, (1, 7)):
        source, weight = source_rows(format, 19, 768)
        matrix = kernels.Matrix(STORED_FORMATS[format].from_source(source, 768), format, 19, 768)
        yield weight, matrix, torch.randn(tokens, 768), torch.randn(19)


def check_programs(*command):
    cases = [make_case(*settings) for settings in CASES]
    results = io.BytesIO(run(*command, input=b"".join(case.script() for case in cases)))
    for case in cases:
        data = bytearray(results.read(case.x.nbytes))
        case.assert_result(torch.frombuffer(data, dtype=case.x.dtype).view_as(case.x))
    assert not results.read()


def check_driver(*command):
    """Every set of the driver gives the bytes that this machine gives. Returns their names."""
    cases, script = list(make_cases()), bytearray()
    for weight, matrix, x, bias in cases:
        sizes = *weight.shape, len(matrix.data)
        script += struct.pack("6q", NUMBERS[matrix.format], *sizes, DTYPE_NUMBERS[x.dtype], len(x))
        grid, has_quantizer = ALL_GRIDS.get(matrix.format), matrix.format in GRIDS
        codebook = codebooks.native_bytes(grid) if isinstance(grid, CodebookGrid) else b""
        script += struct.pack("q", len(codebook))
        effort = effort_for(matrix.format, False) if has_quantizer else Effort(())
        script += struct.pack("2qd", len(effort.trials), effort.reach, effort.emphasis)
        script += b"".join(struct.pack("2f", *trial) for trial in effort.trials)
        script += codebook + raw(weight if has_quantizer else matrix.data) + raw(x) + raw(bias)
    names = run(*command).decode().split()
    for number, name in enumerate(names):
        results = io.BytesIO(run(*command, str(number), input=script))
        for _, matrix, x, bias in cases:
            packed = matrix.format not in PLAIN
            if packed:
                values = dense(matrix, x.dtype)
                parts = (values, matrix.data, values[-1]) if matrix.format in GRIDS else (values,)
                for expected in map(raw, parts):
                    assert results.read(len(expected)) == expected
            data = bytearray(results.read(len(x) * bias.nbytes))
            y = torch.frombuffer(data, dtype=x.dtype).view(len(x), -1)
            finite = x.isfinite().all(1)
            assert y[~finite].isnan().all()
            if matrix.format == "fp8":  # Its small weights are rounded too.
                assert relative_error(y, x @ dense(matrix).T + bias) < 0.01
            else:
                assert_product(y[finite], matrix, x[finite], bias, rounds=True)
            if packed and "scalar" not in (name, kernels.kernel_name()):
                assert torch.equal(y[finite], matrix.linear(x[finite], bias))
            if packed:
                data = bytearray(results.read(x.numel() * 4))
                back = torch.frombuffer(data, dtype=torch.float32).view_as(x)[finite]
                assert_transposed_product(back, matrix, y[finite])
                if "scalar" not in (name, kernels.kernel_name()):
                    assert torch.equal(back, transposed_product(matrix, y[finite]))
        assert not results.read()
        check_programs(*command, str(number), "programs")
    return names


def test_address_and_undefined_behaviour_sanitizers_find_nothing(tmp_path):
    need("cmake")
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    driver = build_driver(tmp_path, f"-DCMAKE_CXX_FLAGS={flags}")
    assert check_driver(driver) == list(kernels.available_kernels()[1:])


def test_the_thread_sanitizer_finds_no_race_in_a_program(tmp_path):
    need("cmake")
    driver = build_driver(tmp_path, "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread")
    check_programs(driver, str(len(run(driver).split()) - 1), "programs")


def test_arm_kernels_match_under_emulation(tmp_path):
    need("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
    driver = build_driver(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    assert check_driver("qemu-aarch64", "-cpu", "neoverse-n1", driver) == ["scalar", "neon_dot"]
    assert run("qemu-aarch64", "-cpu", "cortex-a53", driver).split() == [b"scalar"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="links for this machine and for Arm")
@pytest.mark.parametrize("name", ["linux", "linux-arm"])
def test_the_kernels_of_a_wheel_match_those_built_here(name, tmp_path):
    compiler, emulator, expected = "g++", (), list(kernels.available_kernels()[1:])
    if name == "linux-arm":
        compiler, expected = "aarch64-linux-gnu-g++", ["scalar", "neon_dot"]
        emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"
    need("make", compiler, *emulator[:1])
    library, driver = extract_library(make_wheel(name, tmp_path), tmp_path), tmp_path / "driver"
    flags = "-std=c++17", "-pthread", f"-I{ROOT / 'csrc'}", f"-Wl,-rpath,{library.parent}"
    run(compiler, *flags, Path(__file__).with_name("driver.cpp"), library, "-o", driver)
    assert check_driver(*emulator, driver) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this machine's ancestors")
def test_older_x86_cpus_meet_no_instruction_that_they_lack(tmp_path):
    need("cmake", "qemu-x86_64")
    driver = build_driver(tmp_path, "-DCMAKE_BUILD_TYPE=Release")
    assert check_driver("qemu-x86_64", "-cpu", "qemu64", driver) == ["scalar"]
    assert check_driver("qemu-x86_64", "-cpu", "Haswell", driver) == ["scalar", "avx2"]


def test_the_wheel_is_complete_and_tied_to_no_python_or_torch(tmp_path):
    need("readelf")
    wheel = build_wheel(tmp_path)
    assert "-py3-none-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        library = archive.extract("torch_tiers/kernels/libtorch_tiers.so", tmp_path)
    allocator = (ROOT / "torch_tiers/memory/allocator").iterdir()
    sources = {f"{f.relative_to(ROOT)}" for f in allocator if f.suffix in (".cpp", ".h")}
    assert sources and sources | {"torch_tiers/py.typed"} <= names
    linked = run("readelf", "--dynamic", "--dyn-syms", "--wide", library).decode()
    assert not [word for word in ("torch", "c10", "Py", "gomp") if word in linked]


def test_without_a_compiler_the_wheel_has_only_the_reference(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path, CXX=str(tmp_path / "missing"))) as archive:
        names = archive.namelist()
    assert "torch_tiers/kernels/reference.py" in names
    assert not [name for name in names if name.endswith(".so")]
