"""Whole models from quantized checkpoints, against transformers on the values that they hold."""

import json
import shutil

import pytest
import torch
import transformers
from quantized_samples import sample
from safetensors.torch import load_file, save_file
from tiny_models import build_tiny
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import torch_tiers as tt
from torch_tiers.cli import main

SIZES = {"hidden_size": 96, "intermediate_size": 32, "num_attention_heads": 3}
MODELS = {
    "llama": SIZES | {"num_key_value_heads": 1},
    "mixtral": SIZES | {"num_key_value_heads": 1},
    "gpt2": {"n_embd": 96, "n_head": 3, "n_inner": 32},
}
IDS = torch.arange(3, 27)[None]


def rewrite(folder, tensors, config):
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    mark = {"quantization_config": config} if config else {}
    (folder / "config.json").write_text(json.dumps(settings | mark))


def checkpoint(folder, kind, name):
    """Makes each layer of 32 outputs and 96 inputs a sample. Gives the same model in floats."""
    build_tiny(kind, **MODELS[kind])[0].save_pretrained(folder)
    floats, quantized = load_file(folder / "model.safetensors"), {}
    shape = (96, 32) if kind == "gpt2" else (32, 96)
    for index, (key, tensor) in enumerate(floats.items()):
        if tensor.shape == shape:
            parts, values, config = sample(name, key.removesuffix(".weight"), 2.0 ** (index % 3))
            floats[key] = values.t() if kind == "gpt2" else values
        quantized |= parts if tensor.shape == shape else {key: tensor}
    rewrite(folder, floats, None)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    original.load_state_dict(
        {key: x.clone() for key, x in original.state_dict().items()}, assign=True
    )
    (folder / "model.safetensors").unlink()
    rewrite(folder, quantized, config)
    if config is None:
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    return original


def gpt_oss(folder):
    original, _ = build_tiny("gpt_oss", intermediate_size=96)
    original.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, stack in original.named_parameters():
        if stack.ndim == 3:
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(119, 124, shape, dtype=torch.uint8)
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return original


def formats(model):
    return {
        name: x.format for name, x in model.named_parameters() if isinstance(x, tt.QuantizedTensor)
    }


def assert_same(model, original, error):
    ours, theirs = model.state_dict(), original.state_dict()
    for name, tensor in theirs.items():
        assert (ours[name].dequantize() - tensor).norm() <= error * tensor.norm(), name
    with torch.no_grad():
        logits, expected = model(IDS).logits, original(IDS).logits
    # Products round their inputs, which may send a token to another expert.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


@pytest.mark.parametrize(
    ("kind", "name", "format", "error"),
    [
        ("llama", "gptq", "q4", 0),
        ("llama", "gptq_act_order", "int8", 0.007),
        ("llama", "modelopt_fp8", "fp8", 0),
        ("mixtral", "ct_fp8_rows", "fp8", 0),
        ("mixtral", "awq", "q4_min", 0.001),
        ("mixtral", "ct_int4", "q4", 0),
        ("mixtral", "fp8_blocks", "int8", 0.007),
        ("gpt2", "gptq", "q4", 0),
    ],
)
def test_a_model_loads_with_its_checkpoints_values(kind, name, format, error, tmp_path):
    original = checkpoint(tmp_path, kind, name)
    plan, model = tt.plan(tmp_path, format=None), tt.from_pretrained(tmp_path, format=None)
    assert set(formats(model).values()) == {format}
    assert formats(model).items() <= plan.formats.items()
    assert ("decoded and rounded to int8" in plan.chosen) == (format == "int8")
    assert_same(model, original, error)
    assert not tt.report(model).fallbacks


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_gpt_oss_multiplies_by_its_own_codes(experts, tmp_path):
    original = gpt_oss(tmp_path / "source")
    model = tt.from_pretrained(tmp_path / "source", experts_implementation=experts)
    assert list(formats(model).values()) == ["mxfp4"] * 4
    assert_same(model, original, 0)
    assert not tt.report(model).fallbacks
    model.save_pretrained(tmp_path / "saved")
    assert_same(tt.from_pretrained(tmp_path / "saved"), original, 0)


def test_a_transposed_stack_is_sliced_written_and_converted(tmp_path):
    values = gpt_oss(tmp_path).model.layers[0].mlp.experts.down_proj.detach()
    stack = tt.from_pretrained(tmp_path).model.layers[0].mlp.experts.down_proj
    for index in [2, slice(1, 3), (3, slice(5, 9)), (..., 7), torch.tensor([3, 0])]:
        assert torch.equal(stack[index] + 0, values[index])
    wide = tt.from_pretrained(tmp_path, format="int8")
    wide(IDS)
    assert not tt.report(wide).fallbacks
    stack = wide.model.layers[0].mlp.experts.down_proj
    stack.copy_(values.flip(0))
    stack[1].mul_(2)
    expected = values.flip(0) * torch.tensor([1, 2, 1, 1])[:, None, None]
    assert stack.error(expected) < 0.01


def test_scales_count_where_no_config_mentions_them(tmp_path):
    original = checkpoint(tmp_path, "llama", "modelopt_fp8")
    (tmp_path / "hf_quant_config.json").unlink()
    assert_same(tt.from_pretrained(tmp_path, format="fp32"), original, 0)


def test_a_plan_needs_only_the_config(tmp_path):
    gpt_oss(tmp_path)
    expected = tt.plan(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    plan = tt.plan(tmp_path)
    assert (plan.formats, plan.weight_bytes) == (expected.formats, expected.weight_bytes)
    with pytest.raises(tt.BudgetError):
        tt.from_pretrained(tmp_path, ram="1MiB")


def test_a_plan_from_the_config_leaves_out_what_that_lists(tmp_path):
    build_tiny("llama", dtype="float32")[0].config.save_pretrained(tmp_path)
    rewrite(tmp_path, {}, sample("awq")[2] | {"modules_to_not_convert": ["layers.0", "o_proj"]})
    (tmp_path / "model.safetensors").unlink()
    packed = [name for name, format in tt.plan(tmp_path).formats.items() if format == "q4_min"]
    assert len(packed) == 6 and all("layers.1" in name and "o_proj" not in name for name in packed)


def test_convert_keeps_the_codes_or_writes_the_exact_floats(tmp_path):
    source, packed, floats = (str(tmp_path / name) for name in ("source", "packed", "floats"))
    original = checkpoint(tmp_path / "source", "mixtral", "awq")
    assert not main(["convert", source, packed])
    assert not main(["convert", source, floats, "--format", "fp32"])
    shutil.rmtree(source)
    assert_same(tt.from_pretrained(packed), original, 0.001)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(floats), original, 0)
