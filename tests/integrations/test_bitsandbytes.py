import copy

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import build_tiny
from torch import nn
from twins import mlp, relative_error, run_python, to_disk

import torch_tiers as tt


def theirs(layer):
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def quantized_layer(inputs=128, outputs=70, **options):
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(inputs, outputs, compute_dtype=torch.float32, **options)
    return layer.to("cpu")


@pytest.mark.parametrize("shape", [(64, 256), (70, 100), (9000, 128)])
def test_nf4_has_the_values_of_bitsandbytes(shape):
    weight = torch.randn(shape)
    packed = tt.quantize(weight, "nf4")
    codes, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    torch.testing.assert_close(packed.dequantize(), bnb.functional.dequantize_4bit(codes, state))
    assert shape[0] % 16 or packed.nbytes == weight.numel() * 4.5 / 8
    x, ids = torch.randn(3, shape[1]), torch.tensor([shape[0] - 1, 2, 2])
    assert relative_error(F.linear(x, packed), F.linear(x, packed.dequantize())) < 1e-5
    assert torch.equal(F.embedding(ids, packed), packed.dequantize()[ids])


def test_nf4_takes_any_width_and_refuses_nan():
    weight = torch.randn(17, 33)
    assert tt.quantize(weight, "nf4").error(weight) < 0.11
    with pytest.raises(tt.FormatError, match="NaN"):
        tt.quantize(weight / 0, "nf4")


def test_nf4_streams_with_the_same_bits_and_saves(tmp_path):
    net, x = tt.quantize(mlp(width=1024), "nf4"), torch.randn(4, 1024)
    resident = net(x)
    assert torch.equal(to_disk(net, ram="4MiB")(x), resident)
    tt.save(net, tmp_path)
    assert torch.equal(tt.load(mlp(width=1024, seed=1), tmp_path)(x), resident)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("inputs", [128, 100])
def test_a_live_linear4bit_streams_and_trains_with_the_same_values(quant_type, double, inputs):
    layer = quantized_layer(inputs, quant_type=quant_type, compress_statistics=double)
    weight, bias = theirs(layer), layer.bias.detach().clone()
    x, other = torch.randn(5, inputs).repeat(2, 1, 1).requires_grad_().unbind()
    net = to_disk(nn.Sequential(layer))
    assert tt.report(net).disk_bytes and isinstance(net[0], bnb.nn.Linear4bit)
    torch.testing.assert_close(layer.weight.dequantize(), weight)
    ours, expected = copy.deepcopy(net)(x), F.linear(other, weight, bias)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), at) for y, at in ((ours, x), (expected, other)))
    )


def test_a_layer_that_has_run_on_the_cpu_kernel_is_taken_over():
    layer = quantized_layer(outputs=64, quant_type="nf4").eval()
    weight = theirs(layer)
    with torch.no_grad():
        layer(torch.randn(1, 128))
    # That kernel keeps its scales in bfloat16.
    assert relative_error(to_disk(layer).weight.dequantize(), weight) < 0.01


def test_a_failed_offload_gives_the_layer_its_own_weight_back():
    layer = quantized_layer(quant_type="nf4")
    weight = layer.weight
    with pytest.raises(tt.BudgetError):
        tt.offload(layer, ram="1,5GB")
    assert layer.weight is weight and type(layer) is bnb.nn.Linear4bit


def test_importing_the_package_starts_nothing_and_imports_no_optional_library():
    code = """
        import threading, torch_tiers
        optional = {"bitsandbytes", "transformers", "peft", "accelerate", "rich", "torch._dynamo"}
        print(optional & set(sys.modules), threading.active_count())
    """
    assert run_python(code).split() == ["set()", "1"]


@pytest.mark.parametrize("double", [False, True])
def test_its_checkpoints_and_live_models_stream_and_take_adapters(double, tmp_path):
    build_tiny("llama")[0].save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    live = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config
    )
    live.save_pretrained(tmp_path / "nf4")
    ids = torch.arange(3, 15)[None]
    expected = live.train()(ids).logits.detach()
    loaded = tt.from_pretrained(tmp_path / "nf4", context=32, policy=tt.OffloadToDisk(0))
    for model in (loaded, to_disk(live)):
        assert "nf4" in tt.report(model).formats.values()
        assert relative_error(model(ids).logits, expected) < 1e-5
        model.save_pretrained(tmp_path / "ours")
        assert relative_error(tt.from_pretrained(tmp_path / "ours")(ids).logits, expected) < 1e-5
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        tuned(ids, labels=ids).loss.backward()
        assert all(p.grad.any() for name, p in tuned.named_parameters() if "lora_B" in name)
