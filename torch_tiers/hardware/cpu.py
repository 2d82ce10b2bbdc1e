"""What the processor is and which instructions it has."""

from __future__ import annotations

import platform
import re
from collections.abc import Set
from pathlib import Path

import torch

from torch_tiers.hardware.sysfiles import LIVE_ROOT, read_text

_HALF_FEATURES = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}
VECTOR_FEATURES = (
    *("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_int8", "amx_bf16", "amx_fp16"),
    *("asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve", "sve2", "sme"),
)
# Where torch's name for a feature is not Linux's.
_LINUX_SPELLING = {
    **{f"avx512_{s}": f"avx512{s}" for s in ("f", "cd", "dq", "bw", "vl", "ifma", "vbmi")},
    **{"fma3": "fma", "sse3": "pni", "bmi": "bmi1", "sha": "sha_ni", "lzcnt": "abm"},
    **{"neon": "asimd", "dot": "asimddp", "fp16_arith": "asimdhp", "fhm": "asimdfhm"},
    **{"rdm": "asimdrdm", "sve_bf16": "svebf16"},
}
# Arm's `cpuinfo` gives numbers in place of a name. These are the cores of cloud servers.
_ARM_PARTS = {
    "0xd0c": "Neoverse N1",
    "0xd40": "Neoverse V1",
    "0xd49": "Neoverse N2",
    "0xd4f": "Neoverse V2",
}

Processors = dict[int, dict[str, str]]
"""The fields that `cpuinfo` gives for each logical CPU."""


def read_processors(root: Path) -> Processors:
    processors: Processors = {}
    fields: dict[str, str] = {}
    for line in read_text(root / "proc/cpuinfo").split("\n"):
        key, _, value = line.partition(":")
        key, value = key.strip(), value.strip()
        if key == "processor" and re.fullmatch(r"[0-9]{1,5}", value):
            fields = processors[int(value)] = {}
        fields[key] = value
    return processors


def identify(root: Path, processors: Processors) -> tuple[str, frozenset[str]]:
    """The CPU's name, and its features as Linux spells them."""
    fields = next(iter(processors.values()), {})
    name = _name(fields)
    features = frozenset((fields.get("flags") or fields.get("Features", "")).split())
    if root == LIVE_ROOT:
        name = name or str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
        features = features or _torch_features()
    return name or "unknown", features


def is_xeon(name: str) -> bool:
    return re.search(r"\bxeon\b", name, re.IGNORECASE) is not None


def half_dtypes(features: Set[str]) -> frozenset[torch.dtype]:
    """The half dtypes that a CPU with `features` multiplies natively."""
    return frozenset(dtype for dtype, needed in _HALF_FEATURES.items() if needed & features)


def fast_half_dtypes() -> frozenset[torch.dtype]:
    """The half dtypes that this CPU multiplies natively. Others are slower than float32."""
    return half_dtypes(_torch_features())


def blas_is_narrow() -> bool:
    """Whether torch's fp32 products leave AVX-512 unused, as MKL's do on AMD's processors."""
    name = str(torch.cpu.get_capabilities().get("cpu_name"))
    return "AMD" in name and "avx512f" in _torch_features() and torch.backends.mkl.is_available()


def _name(fields: dict[str, str]) -> str:
    if name := fields.get("model name") or fields.get("cpu"):
        return " ".join(name.split())
    implementer, part = fields.get("CPU implementer"), fields.get("CPU part")
    if implementer == "0x41" and part in _ARM_PARTS:
        return f"Arm {_ARM_PARTS[part]}"
    return f"Arm (implementer {implementer}, part {part})" if implementer and part else ""


def _torch_features() -> frozenset[str]:
    capabilities = torch.cpu.get_capabilities()
    return frozenset(_LINUX_SPELLING.get(k, k) for k, has in capabilities.items() if has is True)
