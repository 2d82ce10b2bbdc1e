"""Every kind of transformers model, built tiny, through every way in and out."""

import copy

import pytest
import torch
from tiny_models import ARCHITECTURES, build_tiny
from twins import relative_error, to_disk, values

import torch_tiers as tt

ON_DISK = {"ram": "1GiB", "policy": tt.OffloadToDisk(0), "context": 32, "progress": False}


def main_output(model, inputs):
    with torch.no_grad():
        torch.manual_seed(0)
        return next(v for v in model(**inputs).values() if torch.is_tensor(v) and v.ndim > 1)


def dequantized_twin(model, plain):
    twin = copy.deepcopy(plain)
    twin.load_state_dict({name: values(tensor) for name, tensor in model.state_dict().items()})
    return twin


QUICK = "llama", "gpt2", "gpt_oss", "deepseek_v3", "jamba", "bert", "t5", "swin", "whisper", "llava"


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]
)
def test_architecture(name, tmp_path):
    plain, inputs = build_tiny(name)
    plain.save_pretrained(tmp_path / "float")
    expected = main_output(plain, inputs)

    offloaded = tt.from_pretrained(tmp_path / "float", format=None, **ON_DISK)
    assert type(offloaded) is type(plain)
    assert relative_error(main_output(offloaded, inputs), expected) < 1e-4

    packed = tt.from_pretrained(tmp_path / "float", format="int8", **ON_DISK)
    assert "int8" in tt.report(packed).formats.values()
    actual = main_output(packed, inputs)
    exact = main_output(dequantized_twin(packed, plain), inputs)
    if any("router" in name for name, _ in plain.named_parameters()):
        # A near tie sends a token to another expert, however small the rounding that breaks it.
        assert ((actual - exact).norm(dim=-1) / exact.norm(dim=-1)).quantile(0.9) < 0.04
    else:
        assert relative_error(actual, exact) < 0.04

    live = tt.optimize(to_disk(tt.quantize(copy.deepcopy(plain), "int8")))
    assert tt.report(live).formats.items() >= tt.report(packed).formats.items()
    assert relative_error(main_output(live, inputs), actual) < 0.01

    packed.save_pretrained(tmp_path / "packed")
    assert torch.equal(
        main_output(tt.from_pretrained(tmp_path / "packed", context=32), inputs), actual
    )

    offloaded.save_pretrained(tmp_path / "again")
    again = type(plain).from_pretrained(tmp_path / "again")
    assert relative_error(main_output(again, inputs), expected) < 1e-5

    config = tt.TiersConfig("int8", ram="1GiB", policy=tt.OffloadToDisk(0), context=32)
    theirs = type(plain).from_pretrained(tmp_path / "float", quantization_config=config)
    assert relative_error(main_output(theirs, inputs), actual) < 0.01


def test_a_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    sample, text = torch.randn(1, 4, 8, 8), torch.randn(1, 5, 32)
    check_foreign(unet.eval(), lambda net: net(sample, 3, text).sample)


def check_foreign(net, call):
    plain = copy.deepcopy(net)
    with torch.no_grad():
        assert relative_error(call(to_disk(net)), call(plain)) < 1e-4
        tt.quantize(net, "int8")
        assert relative_error(call(net), call(dequantized_twin(net, plain))) < 0.04
    assert tt.report(net).weight_bytes < 0.5 * tt.report(plain).weight_bytes
