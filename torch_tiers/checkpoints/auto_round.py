"""AutoRound's checkpoints, which are GPTQ's or AWQ's under another config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_tiers.checkpoints import gptq
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import unread
from torch_tiers.checkpoints.scaled import Expected
from torch_tiers.errors import StorageError

_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_TRUE_ZERO_POINTS = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq"}
_PACKINGS = {
    "auto_round:auto_gptq": _GPTQ,
    "auto_round:gptq": _GPTQ,
    "auto_round:gptqmodel": _TRUE_ZERO_POINTS,
    "auto_round": _TRUE_ZERO_POINTS,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}
_FLOAT_BITS = 16, 32


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return (quantization or {}).get("quant_method") in ("auto-round", "intel/auto-round")


def check(quantization: Mapping[str, Any]) -> None:
    for name in ("rotation_config", "hadamard_config", "transform_config"):
        if quantization.get(name):
            raise unread(f"The checkpoint is AutoRound with {name} set")
    for own in ({}, *_layers(quantization).values()):
        if (settings := {**quantization, **own}).get("bits") in _FLOAT_BITS:
            continue
        if not str(kind := settings.get("data_type", "int")).startswith("int"):
            raise unread(f"The checkpoint is AutoRound of the type {kind!r}")
        gptq.check(_translated(settings))


def expect(quantization: Mapping[str, Any], module: str, ndim: int) -> Expected | None:
    settings = {**quantization, **_layers(quantization).get(module, {})}
    blocks = quantization.get("block_name_to_quantize") or [""]
    starts = blocks.split(",") if isinstance(blocks, str) else blocks
    # Checkpoints name their modules as the version of transformers that made them did.
    is_inside = any(str(start).rpartition(".")[2] in module for start in starts)
    if settings.get("bits") in _FLOAT_BITS or not is_inside:
        return None
    return gptq.expect(_translated(settings), module, ndim)


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    is_mixed = any("group_size" in own for own in _layers(quantization).values())
    return gptq.read(files, _translated(quantization), groups_may_differ=is_mixed)


def _layers(quantization: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    """The settings that single layers have for themselves."""
    found = quantization.get("extra_config") or {}
    if not isinstance(found, dict) or not all(isinstance(own, dict) for own in found.values()):
        raise StorageError("In quantization_config, extra_config is not settings by layer.")
    return found


def _translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Early versions name the packing as their `backend`, with a kernel after it."""
    backend = ":".join(str(settings.get("backend", "")).split(":")[:2])
    usual = backend if backend.startswith("auto_round") else "auto_round:gptq"
    if (packing := str(settings.get("packing_format") or usual)) not in _PACKINGS:
        raise unread(f"The checkpoint is AutoRound in the {packing!r} layout")
    kept = {name: settings[name] for name in ("bits", "group_size", "sym") if name in settings}
    return kept | _PACKINGS[packing]
