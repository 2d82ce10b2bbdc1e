"""Quantized checkpoints as they are published, and what is refused before a download."""

import json

import pytest
import torch
import transformers
from mock_hub import serving
from quantized_samples import sample
from safetensors.torch import load_file, save_file
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.checkpoints.importers import find_importer
from torch_tiers.errors import FormatError, TiersError

FP8 = {"quant_method": "fp8"}
SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 32, "pad_token_id": 0}
GEMMA4 = SIZES | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
GEMMA4 |= {
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["full_attention"],
}
SIGHT = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "patch_size": 2}
QWEN = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA3N = SIZES | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 64}
# In each, one of the two stacks is square, so that a wrong turn would load.
MIXTURES = {
    "gemma4_text": GEMMA4 | {"moe_intermediate_size": 64},
    "llama4_text": SIZES | {"num_local_experts": 3},
    "qwen3_vl_moe": {"text_config": QWEN, "vision_config": SIGHT | {"out_hidden_size": 64}},
}


def built(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = "AutoModelForImageTextToText" if "text_config" in settings else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(generator=torch.Generator().manual_seed(parameter.numel()))
    return model


def as_fp8(name, matrix):
    codes = (matrix / 2).to(torch.float8_e4m3fn).contiguous()
    scales = {f"{name}.weight_scale": torch.tensor(2.0), f"{name}.input_scale": torch.tensor(3.0)}
    return {f"{name}.weight": codes, **scales}


def publish(folder, model, tensors, quantization):
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("model_type", MIXTURES)
def test_experts_that_were_quantized_one_by_one_load(model_type, tmp_path):
    model = built(model_type, MIXTURES[model_type])
    tensors, stacks = model.state_dict(), {}
    for name in [name for name in tensors if ".experts." in name]:
        stacks[name], (module, _, leaf) = tensors.pop(name), name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for index, expert in enumerate(stacks[name]):
            matrices = (expert.T if model_type == "llama4_text" else expert).chunk(len(parts))
            for part, matrix in zip(parts, matrices, strict=True):
                tensors |= as_fp8(f"{module}.{index}.{part}", matrix)
    publish(tmp_path, model, tensors, FP8)
    loaded = tt.from_pretrained(tmp_path, format="fp32", optimize=False).state_dict()
    assert len(stacks) == 2
    for name, stack in stacks.items():
        assert torch.equal(loaded[name], (stack / 2).to(torch.float8_e4m3fn).float() * 2)
    del tensors[f"{module}.1.up_proj.weight"], tensors[f"{module}.1.up_proj.weight_scale"]
    publish(tmp_path, model, tensors, FP8)
    with pytest.raises(TiersError, match=r"lacks .*1\.up_proj"):
        tt.from_pretrained(tmp_path)


def test_a_parameter_that_is_named_like_an_activations_scale_loads(tmp_path):
    model, layer = built("gemma3n_text", GEMMA3N), "model.layers.0"
    tensors = model.state_dict()
    tensors |= as_fp8(f"{layer}.mlp.up_proj", tensors[f"{layer}.mlp.up_proj.weight"])
    publish(tmp_path, model, tensors, FP8)
    loaded = tt.from_pretrained(tmp_path, format="fp32", optimize=False).state_dict()
    name = f"{layer}.altup.correct_output_scale"
    assert torch.equal(loaded[name], tensors[name])


@pytest.mark.parametrize(
    ("name", "packing"),
    [("gptq", "auto_gptq"), ("gptqmodel_v2", "gptqmodel"), ("awq", "auto_awq")],
)
def test_auto_round_is_read_as_the_kind_that_it_packs(name, packing, tmp_path):
    parts, values, own = sample(name)
    parts.pop("layer.g_idx", None)
    save_file(parts, tmp_path / "model.safetensors")
    config = {"quant_method": "auto-round", "packing_format": f"auto_round:{packing}", "bits": 4}
    config |= {"group_size": 1024, "extra_config": {"layer": {"group_size": own["group_size"]}}}
    weight = find_importer(config).read([tmp_path / "model.safetensors"], config)["layer.weight"]
    torch.testing.assert_close(weight.read(), values, rtol=1e-6, atol=0)
    assert weight.coding.blocks is not None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "auto-round", "extra_config": {"a": {"bits": 2}}}, "2 bits"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "mlx"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 3}}}, "3 bits"),
    ],
)
def test_a_config_tells_of_single_layers_that_cannot_be_read(config, words):
    with pytest.raises(FormatError, match=words):
        find_importer(config)


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    """A hub with a Mixtral in two shards, whose names transformers changes while it loads."""
    build_tiny("mixtral")[0].save_pretrained(folder := tmp_path / "served")
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()

    def publish_shards(tensors, indexed=None):
        places = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
        for shard in set(places.values()):
            save_file({x: tensors[x] for x in tensors if places[x] == shard}, folder / shard)
        index = {"weight_map": {name: places[name] for name in indexed or places}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    with serving(folder, tmp_path / "cache", monkeypatch) as server:
        server.tensors, server.publish = tensors, publish_shards
        server.downloaded = lambda: list((tmp_path / "cache").rglob("*.safetensors"))
        yield server


@pytest.mark.parametrize("fault", ["self_attn.k_proj.weight", "pre_quant_scale", "1.safetensors"])
def test_what_an_index_tells_is_refused_before_any_shard_downloads(sharded, fault):
    tensors = {name: x for name, x in sharded.tensors.items() if not name.endswith(fault)}
    smoothing = {"model.layers.0.self_attn.q_proj.pre_quant_scale": torch.ones(1)}
    sharded.publish(tensors | (smoothing if fault == "pre_quant_scale" else {}))
    (sharded.folder / fault).unlink(missing_ok=True)
    with pytest.raises(TiersError, match=fault):
        tt.from_pretrained("us/model")
    assert not sharded.downloaded()


def test_a_stale_index_refuses_nothing(sharded):
    sharded.publish(sharded.tensors, [name for name in sharded.tensors if "norm" not in name])
    assert tt.plan("us/model").fits and not sharded.downloaded()
    model = tt.from_pretrained("us/model", format=None)
    assert torch.equal(model.model.norm.weight, sharded.tensors["model.norm.weight"])
