"""Writes tests/samples/quantized.safetensors, with the packers of each format's makers.

Each sample is one layer as its makers store it, with the values that their own code decodes it to.
Put these on the path, without their dependencies: auto-gptq 0.7.1, autoawq 0.2.9, gptqmodel 7.7.0,
compressed-tensors 0.21.0 with loguru, and nvidia-modelopt 0.49.0 with omegaconf, pulp and scipy.
"""

import ast
import contextlib
import importlib.util
import json
import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.integrations import finegrained_fp8


def definitions(package, file, *names, **known):
    """Classes or functions of a file whose package does not import without a GPU's libraries."""
    folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
    nodes = reversed([*ast.walk(ast.parse((folder / file).read_text()))])
    found = {node.name: node for node in nodes if getattr(node, "name", None) in names}
    future = ast.parse("from __future__ import annotations").body
    scope = {"torch": torch, "t": torch, "nn": nn, "np": np, "math": math, **known}
    scope["transformers"] = transformers
    exec(compile(ast.Module([*future, *found.values()], []), file, "exec"), scope)
    return [scope[name] for name in names]


def layer_of(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def rounded(weight, bits, size, sym, shuffle=False):
    """Scales, zero points and groups from AutoGPTQ's quantizer, and the weight on their grid."""
    kind, snap = definitions("auto_gptq", "quantization/quantizer.py", "Quantizer", "quantize")
    quantizer, cols = kind(), weight.shape[1]
    quantizer.configure(bits, perchannel=True, sym=sym)
    groups = torch.arange(cols, dtype=torch.int32) // (cols if size < 0 else size)
    groups = groups[torch.randperm(cols)] if shuffle else groups
    scales, zeros = [], []
    for group in groups.unique():
        quantizer.find_params(weight[:, groups == group], weight=True)
        scales.append(quantizer.scale.half().float())
        zeros.append(quantizer.zero)
    scales, zeros = torch.cat(scales, 1), torch.cat(zeros, 1)
    return snap(weight, scales[:, groups], zeros[:, groups], quantizer.maxq), scales, zeros, groups


def gptq_config(bits, size, sym, shuffle, **more):
    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": shuffle}
    return {"quant_method": "gptq", **settings, **more}


def auto_gptq(weight, size, bits=4, sym=True, shuffle=False):
    file = "nn_modules/qlinear/qlinear_cuda.py"
    absent = dict.fromkeys(("autogptq_cuda_64", "autogptq_cuda_256", "_autogptq_cuda_available"))
    (kind,) = definitions("auto_gptq", file, "QuantLinear", **absent)
    weight, *grid = rounded(weight, bits, size, sym, shuffle)
    layer = kind(bits, size, *weight.shape[::-1], False, weight_dtype=torch.float32)
    layer.pack(layer_of(weight), *grid)
    parts = layer.state_dict() | {"scales": layer.scales.half()}
    return parts, layer(torch.eye(weight.shape[1])).t(), gptq_config(bits, size, sym, shuffle)


def gptq_model(weight, size, format, sym=False):
    known = {
        "THREADPOOLCTL": SimpleNamespace(threadpool_limits=contextlib.nullcontext),
        "_ConvNd": nn.Conv1d,
        "_torch_right_shift": torch.bitwise_right_shift,
    }
    names = "pack_original", "dequantize_weight", "_dequantize_from_codes"
    names += ("_init_wf_unsqueeze_buffers",)
    methods = definitions("gptqmodel", "nn_modules/qlinear/__init__.py", *names, **known)
    layer = type("Layer", (nn.Module,), dict(zip(names, methods, strict=True)))()
    vars(layer).update(bits=4, maxq=15, pack_factor=8, pack_dtype_bits=32, planar=False)
    vars(layer).update(pack_np_dtype=np.int32, pack_np_math_dtype=np.uint32, pack_dtype=torch.int32)
    vars(layer).update(dequant_dtype=torch.int8, in_features=weight.shape[1])
    vars(layer).update(enable_wf_unsqueeze=True, _wf_device=lambda: "cpu", qzero_format=dict)
    weight, *grid = rounded(weight, 4, size, sym)
    layer.pack_original(layer_of(weight), *grid)
    values = layer.float().dequantize_weight().t()
    if format == "gptq":
        known = {"BaseQuantLinear": nn.Module, "log": mock.Mock()}
        name = "convert_gptq_v2_to_v1_format_module"
        definitions("gptqmodel", "utils/model.py", name, **known)[0](layer, layer)
    meta = {"quantizer": ["gptqmodel:7.7.0"]}
    config = gptq_config(4, size, sym, False, checkpoint_format=format, meta=meta)
    return layer.half().state_dict(), values, config


def auto_awq(weight, size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    weight, scales, zeros, _ = rounded(weight, 4, size, sym=False)
    grid = {"scales": scales.t().contiguous(), "zeros": zeros.t().contiguous()}
    layer = WQLinear_GEMM.from_linear(layer_of(weight), 4, size, **grid)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).t()
    settings = {"bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    return layer.state_dict(), values, {"quant_method": "awq", **settings}


def fine_fp8(weight, block, scale_fmt="float"):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    holder = SimpleNamespace(quantization_config=config)
    parts = finegrained_fp8.Fp8Quantize(holder).convert({"x.weight": weight})
    values = finegrained_fp8.Fp8Dequantize(holder)._dequantize_one(*parts.values(), torch.float32)
    parts = {name.removeprefix("x."): part for name, part in parts.items()}
    return parts, values, json.loads(config.to_json_string(use_diff=False))


def compressed(weight, preset, layout, **changes):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    (rows, cols), state = weight.shape, {"weight": weight}
    tall, wide = args.block_structure or (1, args.group_size or cols)
    tall = rows if args.strategy == "tensor" else tall
    blocks = nn.functional.pad(weight, (0, -cols % wide, 0, -rows % tall))
    blocks = blocks.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ends, args, state.get("weight_global_scale"))
    scale = scale.bfloat16().float()
    shape = (1,) if args.strategy == "tensor" else scale.shape
    state |= {"weight_scale": scale.view(shape), "weight_zero_point": zero.view(shape)}
    packer = BaseCompressor.get_value_from_registry(layout)
    parts = packer.compress(state, scheme)
    groups = {"config_groups": {"group_0": scheme}, "format": layout, "ignore": ["lm_head"]}
    config = ct.QuantizationConfig(**groups, quantization_status="compressed")
    return parts, packer.decompress(parts, scheme)["weight"], config.model_dump(mode="json")


def model_opt(weight, kind):
    """Older exports name their kind only in hf_quant_config.json, so there is no config."""
    from modelopt.torch.export import quant_utils
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    if kind == "nvfp4":
        packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
        values = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
        parts = {"weight": packed._quantized_data, "weight_scale_2": overall}
    else:
        scale = weight.abs().max() / 448 if kind == "fp8" else weight.abs().amax(1) / 127
        parts = {"weight": quant_utils.to_quantized_weight(weight, scale, kind)}
        values = quant_utils.from_quantized_weight(parts["weight"], scale, kind, torch.float32)
    return parts | {"weight_scale": scale, "input_scale": torch.tensor(0.25)}, values, None


PACKED, FLOAT = "pack-quantized", "float-quantized"
MAKERS = {
    "gptq": partial(auto_gptq, size=32),
    "gptq_rows": partial(auto_gptq, size=-1, shuffle=True),
    "gptq_short_group": partial(auto_gptq, size=64, sym=False),
    "gptq_act_order": partial(auto_gptq, size=32, sym=False, shuffle=True),
    "gptq_16": partial(auto_gptq, size=16),
    "gptq_8_bits": partial(auto_gptq, size=32, bits=8),
    "gptqmodel_v1": partial(gptq_model, size=32, format="gptq"),
    "gptqmodel_v2": partial(gptq_model, size=32, format="gptq_v2"),
    "awq": partial(auto_awq, size=32),
    "fp8_blocks": partial(fine_fp8, block=(16, 32)),
    "fp8_exponents": partial(fine_fp8, block=(16, 32), scale_fmt="ue8m0"),
    "fp8_tensor": partial(fine_fp8, block=None),
    "ct_fp8_tensor": partial(compressed, preset="FP8", layout=FLOAT),
    "ct_fp8_rows": partial(compressed, preset="FP8_DYNAMIC", layout=FLOAT),
    "ct_fp8_short_blocks": partial(
        compressed, preset="FP8_BLOCK", layout=FLOAT, block_structure=[24, 64]
    ),
    "ct_int8": partial(compressed, preset="W8A8", layout="int-quantized"),
    "ct_int8_packed": partial(
        compressed, preset="W8A16", layout=PACKED, strategy="channel", group_size=None
    ),
    "ct_int4": partial(compressed, preset="W4A16", layout=PACKED, group_size=32),
    "ct_int4_zeros": partial(compressed, preset="W4A16_ASYM", layout=PACKED, group_size=32),
    "ct_int4_bytes": partial(
        compressed, preset="W4A16_ASYM", layout="int-quantized", group_size=32
    ),
    "ct_mxfp4": partial(compressed, preset="MXFP4A16", layout="mxfp4-pack-quantized"),
    "ct_mxfp8": partial(compressed, preset="MXFP8A16", layout="mxfp8-quantized"),
    "ct_nvfp4": partial(compressed, preset="NVFP4A16", layout="nvfp4-pack-quantized"),
    "modelopt_fp8": partial(model_opt, kind="fp8"),
    "modelopt_int8": partial(model_opt, kind="int8_wo"),
    "modelopt_nvfp4": partial(model_opt, kind="nvfp4"),
}


def main():
    torch.manual_seed(0)
    tensors, configs = {}, {}
    for name, make in MAKERS.items():
        weight = torch.randn(32, 96) * torch.rand(32, 1) / 8
        if name.startswith(("gptqmodel", "awq")):
            weight[3, :32].abs_()  # Its zero point is 0, which GPTQ's first layout stores as -1.
        parts, values, config = make(weight)
        assert (values - weight).norm() < 0.2 * weight.norm(), name
        tensors |= {f"{name}/{key}": x.contiguous() for key, x in {**parts, "": values}.items()}
        configs[name] = json.dumps(config)
    save_file(tensors, Path(__file__).parents[1] / "samples/quantized.safetensors", configs)


if __name__ == "__main__":
    with torch.no_grad():
        main()
