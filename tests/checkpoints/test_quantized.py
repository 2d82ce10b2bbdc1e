"""FP8, MXFP4, GPTQ, AWQ and compressed-tensors, against the values of their makers' own code."""

from types import SimpleNamespace

import pytest
import torch
from quantized_samples import sample
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from torch_tiers.checkpoints import gptq
from torch_tiers.checkpoints.importers import find_importer
from torch_tiers.checkpoints.lazy_tensor import values_for
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.storage import Extent

HOLDERS = {
    **dict.fromkeys(("gptq", "gptq_rows", "ct_int4"), "q4"),
    **dict.fromkeys(("gptq_short_group", "gptqmodel_v1", "gptqmodel_v2", "awq"), "q4_min"),
    **dict.fromkeys(("ct_int4_zeros", "ct_int4_bytes"), "q4_min"),
    "ct_mxfp4": "mxfp4",
    **dict.fromkeys(("fp8_tensor", "ct_fp8_tensor", "ct_fp8_rows", "modelopt_fp8"), "fp8"),
    **dict.fromkeys(("ct_nvfp4", "modelopt_nvfp4"), "nvfp4_scaled"),
}
DECODED = (
    *("gptq_act_order", "gptq_16", "gptq_8_bits", "fp8_blocks", "fp8_exponents"),
    *("ct_fp8_short_blocks", "ct_int8", "ct_int8_packed", "ct_mxfp8", "modelopt_int8"),
)


@pytest.fixture
def opened(tmp_path):
    def open_parts(parts, config):
        save_file(parts, tmp_path / "model.safetensors")
        return find_importer(config).read([tmp_path / "model.safetensors"], config or {})

    return open_parts


def stored(weight):
    return values_for(weight, weight.coding.layout(tuple(weight.shape)), "weight")


@pytest.mark.parametrize("name", [*HOLDERS, *DECODED])
def test_a_layer_has_the_values_that_its_makers_decode(name, opened):
    parts, values, config = sample(name)
    (key, weight), *others = opened(parts, config).items()
    assert (key, others) == ("layer.weight", [])
    # compressed-tensors decodes NVFP4 in bfloat16.
    rtol = 2**-7 if name == "ct_nvfp4" else 1e-6
    torch.testing.assert_close(weight.read(), values, rtol=rtol, atol=0)
    torch.testing.assert_close(weight.rows(11, 27), values[11:27], rtol=rtol, atol=0)
    assert weight.coding.format.name == HOLDERS.get(name, "int8")
    assert (weight.coding.blocks is None) == (name in DECODED)


@pytest.mark.parametrize(("name", "format"), HOLDERS.items())
def test_codes_are_kept(name, format, opened):
    parts, values, config = sample(name)
    packed = stored(opened(parts, config)["layer.weight"])
    assert packed.format == format
    # A block's minimum is rounded to float16.
    limit = values.abs().amax(1, keepdim=True) * 2**-11 * (format == "q4_min")
    if format == "nvfp4_scaled":  # Its two scales are multiplied in another order, or in bfloat16.
        limit = values.abs() * (2**-7 if name == "ct_nvfp4" else 1e-6)
    assert ((packed.dequantize() - values).abs() <= limit).all()


def test_fp8_in_blocks_of_128_is_kept_in_hardly_more_bytes(opened):
    codes, scales = (torch.randn(256, 384) * 99).to(torch.float8_e4m3fn), torch.rand(2, 3)
    codes = codes.float().nan_to_num().to(codes.dtype)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    weight = opened({"a.weight": codes, "a.weight_scale_inv": scales}, config)["a.weight"]
    assert find_importer(config).expect(config, "a", 2).holder == stored(weight).format == "fp8"
    assert weight.coding.layout((256, 384)).nbytes <= 1.04 * codes.nbytes
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert torch.equal(stored(weight).dequantize(), values)


def test_a_nan_in_fp8_is_refused(opened):
    codes = torch.full((32, 128), torch.nan).to(torch.float8_e4m3fn)
    tensors = opened({"a.weight": codes, "a.weight_scale": torch.ones(())}, {"quant_method": "fp8"})
    with pytest.raises(StorageError, match=r"a\.weight has a code or a scale that is NaN"):
        stored(tensors["a.weight"]).dequantize()


@pytest.mark.parametrize("name", [x for x in (*HOLDERS, *DECODED) if "modelopt" not in x])
def test_the_config_alone_tells_the_format(name):
    config = sample(name)[2]
    assert find_importer(config).expect(config, "layer", 2).holder == HOLDERS.get(name)


@pytest.mark.parametrize(
    ("arrange", "format"),
    [
        (lambda a, b: torch.stack([torch.cat([a, b]), torch.cat([b, a])]), "q4"),
        (lambda a, b: torch.stack([a, b], 1).flatten(0, 1)[8:40], "q4"),
        (lambda a, b: a.view(2, 2, 8, 96).transpose(1, 2).reshape(32, 96), "q4"),
        (lambda a, b: torch.cat([a.t(), b.t()], 1), "q4"),
        (lambda a, b: torch.stack([a[:24], b[:24]]).mT, "q4"),
        (lambda a, b: torch.cat([a, b], 1), "int8"),
        (lambda a, b: a[:, 16:80], "int8"),
        (lambda a, b: a.reshape(48, 64), "int8"),
    ],
)
def test_codes_survive_whatever_leaves_rows_whole(arrange, format, opened):
    (first, a, config), (second, b, _) = sample("gptq", "a"), sample("gptq", "b", 2)
    tensors = opened(first | second, config)
    weight = arrange(tensors["a.weight"], tensors["b.weight"])
    assert weight.coding.format.name == format
    values = stored(weight).dequantize() if format == "q4" else stored(weight).read()
    assert torch.equal(values, arrange(a, b))


def test_a_zero_point_of_0_wraps_where_gptqmodel_did_not_write_the_file(opened):
    parts, values, config = sample("gptqmodel_v2")
    nibbles = [(parts["layer.qzeros"] >> shift) - 1 & 15 for shift in range(0, 32, 4)]
    assert any((nibble == 15).any() for nibble in nibbles)
    parts["layer.qzeros"] = sum(nibble << 4 * place for place, nibble in enumerate(nibbles))
    config |= {"checkpoint_format": "gptq", "meta": None}
    assert torch.equal(opened(parts, config)["layer.weight"].read(), values)


def test_compressed_tensors_in_activation_order(opened):
    parts, values, config = sample("ct_int4")
    index = (torch.arange(96, dtype=torch.int32) // 32)[torch.randperm(96)]
    scales = parts["layer.weight_scale"]
    expected = (values / scales.repeat_interleave(32, 1)).round() * scales[:, index]
    weight = opened(parts | {"layer.weight_g_idx": index}, config)["layer.weight"]
    assert torch.equal(weight.read(), expected) and weight.coding.blocks is None


@pytest.mark.parametrize("grid", [(3, 2, 3), (3, 1, 1), (3, 32, 1), (3, 1, 96)])
def test_a_stack_of_experts_in_fp8(grid, opened):
    codes, scales = torch.randn(3, 32, 96).to(torch.float8_e4m3fn), torch.rand(grid)
    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    stack = opened({"up_proj": codes, "up_proj_scale_inv": scales}, config)["up_proj"]
    assert torch.equal(stack.read(), Fp8Dequantize(None)._dequantize_one(codes, scales))


def test_fp4_experts_in_an_fp8_checkpoint_keep_their_codes(opened):
    codes = torch.randint(-128, 128, (32, 48), dtype=torch.int8)
    scales = torch.randint(120, 130, (32, 3), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    weight = opened({"w1.weight": codes, "w1.scale": scales}, {"quant_method": "fp8"})["w1.weight"]
    values = Fp8Dequantize(SimpleNamespace())._dequantize_one(codes, scales, torch.float32)
    assert torch.equal(stored(weight).dequantize(), values)


def test_a_gptq_layer_is_not_read_once_for_each_tile(opened, monkeypatch):
    parts, values, config = sample("gptq")
    parts |= {key: x.repeat(1, 64) for key, x in parts.items() if x.ndim == 2}
    weight, counts, read = opened(parts, config)["layer.weight"], [], Extent.read
    monkeypatch.setattr(Extent, "read", lambda x, a, b: counts.append(b - a) or read(x, a, b))
    tiles = [weight.rows(start, start + 48) for start in range(0, len(weight), 48)]
    assert torch.equal(torch.cat(tiles), values.repeat(64, 1))
    assert sum(counts) <= sum(x.nbytes for x in parts.values())


@pytest.mark.parametrize("name", ["gptq_act_order", "awq"])
def test_rows_come_right_from_narrow_bands_in_any_order(name, opened, monkeypatch):
    monkeypatch.setattr(gptq, "MiB", 144)
    (first, a, config), (second, b, _) = sample(name, "a"), sample(name, "b", 2)
    tensors = opened(first | second, config)
    for start, stop in [(0, 5), (5, 9), (9, 20), (3, 4), (30, 32), (0, 32)]:
        for key, values in [("a.weight", a), ("a.weight", a), ("b.weight", b)]:
            assert torch.equal(tensors[key].rows(start, stop), values[start:stop])


def test_scales_of_activations_and_of_the_cache_are_left_out(opened):
    parts, _, config = sample("ct_fp8_tensor", "attn.k_proj")
    extras = "k_proj.input_scale", "k_proj.input_zero_point", "k_scale", "v_scale", "k_proj.bias"
    tensors = opened(parts | {f"attn.{name}": torch.ones(1) for name in extras}, config)
    assert tensors.keys() == {"attn.k_proj.weight", "attn.k_proj.bias"}


def test_without_scales_fp8_is_a_float_and_a_mask_stays_bytes(opened):
    parts = {
        "a.weight": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "a.bias": torch.ones(4, 4).byte(),
        "query_norm.scale": torch.ones(4),
    }
    tensors = opened(parts, None)
    assert all(torch.equal(tensors[name].float().read(), x.float()) for name, x in parts.items())
    for name in "a.scale_weight", "a.scales", "scaled_fp8":
        with pytest.raises(FormatError, match="missing or unknown scale"):
            opened(parts | {name: torch.ones(1)}, None)


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


ROTATED = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gptq", {"bits": 3}, "GPTQ of 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' layout"),
        ("gptq", {"rotation": "hadamard"}, "with rotation"),
        ("gptq", {"group_size": 0}, "group_size=0"),
        ("awq", {"version": "GEMV"}, "'gemv' layout"),
        ("fp8_blocks", {"weight_block_size": [128]}, "two sizes of a block"),
        ("fp8_blocks", {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ("ct_int4", scheme(num_bits=3), "in 3 bits"),
        ("ct_int4", scheme(num_bits=4) | {"format": "marlin-24"}, "'marlin-24' layout"),
        ("ct_int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        ("ct_int4", {"transform_config": ROTATED}, "transform of activations"),
        ("ct_int4", {"config_groups": [1]}, "should be a JSON object"),
    ],
)
def test_settings_that_are_not_read_are_refused_from_the_config(name, changes, reason):
    with pytest.raises((FormatError, StorageError), match=reason):
        find_importer(sample(name)[2] | changes)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "reason"),
    [
        ("gptq", "scales", None, "lacks layer.scales"),
        ("gptq", "qweight", None, "has layer.(scales|qzeros)"),
        ("gptq", "qzeros", torch.zeros(3, 3, dtype=torch.int32), "about 3 bits"),
        ("gptq", "g_idx", torch.full((96,), 3), "does not fit its 3 groups"),
        ("gptq", "scales", torch.full((3, 32), torch.nan), "NaN"),
        ("gptq_act_order", "g_idx", None, "desc_act needs"),
        ("awq", "qweight", torch.zeros(128, 4, dtype=torch.int32), "does not fit its scales"),
        ("awq", "act.scales", torch.ones(32), "has layer.act.scales"),
        ("fp8_blocks", "weight_scale_inv", None, "missing or unknown scale"),
        ("fp8_blocks", "weight_scale_inv", torch.ones(4, 3), "does not fit its scales"),
        ("fp8_blocks", "weight", torch.ones(32, 96), "has layer.weight_scale_inv"),
        ("ct_int4", "weight_shape", torch.tensor([32, 10**12]), "does not hold"),
        ("ct_int4_zeros", "weight_zero_point", None, "lacks layer.weight_zero_point"),
        ("ct_int8", "weight_scale", None, "lacks layer.weight_scale"),
        ("ct_mxfp4", "weight_scale", torch.full((32, 3), 255, dtype=torch.uint8), "NaN"),
        ("modelopt_int8", "pre_quant_scale", torch.ones(96), "has layer.pre_quant_scale"),
        ("modelopt_int8", "weight_scale", None, "missing or unknown scale"),
        ("modelopt_fp8", "weight_scale", None, "missing or unknown scale"),
        ("modelopt_fp8", "weight_scale", torch.ones(1, 2), "does not fit its scales"),
        ("modelopt_nvfp4", "weight_scale", torch.ones(32, 6), "uint8 with scales of"),
    ],
)
def test_a_layer_with_a_wrong_or_missing_part_is_refused(name, part, tensor, reason, opened):
    parts, _, config = sample(name)
    parts = {key: x for key, x in (parts | {f"layer.{part}": tensor}).items() if x is not None}
    with pytest.raises((FormatError, StorageError), match=reason) as caught:
        stored(opened(parts, config)["layer.weight"]).dequantize()
    assert "\n" not in str(caught.value)
