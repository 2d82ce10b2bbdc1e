"""A format that exists only in this file works everywhere, with no edit to the package."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_tiers as tt
from torch_tiers.quant import codecs

BITS, BLOCK = 3, 64
BLOCK_BYTES = 4 + BLOCK * BITS // 8


class ThreeBits(codecs.Codec):
    """Rows follow one another. A block is a float32 scale, then levels -3 to 3 as three planes."""

    def panel_bytes(self, cols):
        return self.panel_rows * -(-cols // BLOCK) * BLOCK_BYTES

    def encode(self, values, loss):
        rows, cols = values.shape
        x = F.pad(values.float(), (0, -cols % BLOCK, 0, -rows % self.panel_rows)).reshape(-1, BLOCK)
        scales = x.abs().amax(1, keepdim=True).clamp_min(1e-30) / 3
        levels = (x / scales).round()
        loss.add(levels * scales - x, x)
        bits = (levels + 3).to(torch.uint8).view(-1, 1, 8, 8) >> places(BITS)[:, None, None] & 1
        planes = (bits << places(8)).sum(-1, dtype=torch.uint8)
        return torch.cat([scales.view(torch.uint8), planes.flatten(1)], 1).flatten()

    def decode(self, data, out):
        blocks, (rows, cols) = data.view(-1, BLOCK_BYTES), out.shape
        scales = blocks[:, :4].clone(memory_format=torch.contiguous_format).view(torch.float32)
        bits = blocks[:, 4:].view(-1, BITS, 8, 1) >> places(8) & 1
        levels = (bits << places(BITS)[:, None, None]).sum(1).flatten(1) - 3
        out.copy_((levels * scales).view(-1, -(-cols // BLOCK) * BLOCK)[:rows, :cols])


def places(count):
    return torch.arange(count, dtype=torch.uint8)


def rounded(weight):
    """What the format should hold, worked out without any bytes."""
    parts = weight.detach().float().split(BLOCK, -1)
    steps = [part.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 3 for part in parts]
    return torch.cat([(x / step).round() * step for x, step in zip(parts, steps, strict=True)], -1)


def with_rounded_weights(module):
    module = copy.deepcopy(module)
    for weight in module.parameters():
        if weight.ndim == 2:
            weight.data = rounded(weight)
    return module


@pytest.fixture(autouse=True)
def toy():
    torch.manual_seed(0)
    with mock.patch.dict(codecs.FORMATS), mock.patch.dict(codecs.STORED_FORMATS):
        codecs.register(ThreeBits("toy3", bits=BITS, block=BLOCK))
        yield


def network():
    """Its sizes fill neither whole panels nor whole blocks."""
    return nn.Sequential(nn.Embedding(301, 500), nn.Linear(500, 700), nn.ReLU(), nn.Linear(700, 90))


@pytest.mark.parametrize("shape", [(32, 128), (19, 77), (3, 32, 64), (1024,)])
def test_a_tensor_has_the_formats_values_and_size(shape):
    weight = torch.randn(shape)
    packed = tt.quantize(weight, "toy3")
    assert packed.format == "toy3"
    assert torch.equal(packed.dequantize(), rounded(weight))
    assert packed.nbytes == (32 * 2 * 28 if shape == (19, 77) else weight.numel() * 3.5 / 8)


def test_a_module_runs_both_ways_and_the_report_says_how():
    net, ids = network(), torch.randint(301, (5, 4))
    expected = with_rounded_weights(net)
    tt.quantize(net, "toy3")
    for module in net, expected:
        module(ids).square().sum().backward()
    torch.testing.assert_close(net(ids), expected(ids))
    torch.testing.assert_close(net[1].bias.grad, expected[1].bias.grad, rtol=1e-4, atol=1e-4)
    report = tt.report(net)
    assert set(report.formats.values()) == {"toy3"}
    assert report.fallbacks == {"linear, tile by tile": 4}


def test_a_module_is_offloaded_saved_and_loaded(tmp_path):
    net, ids = network(), torch.randint(301, (5, 4))
    expected = with_rounded_weights(net)(ids)
    tt.offload(tt.quantize(net, "toy3"), policy=tt.OffloadToDisk(0), offload_folder=tmp_path)
    torch.testing.assert_close(net(ids), expected)
    assert tt.report(net).disk_bytes > 0 and tt.report(net).bytes_read > 0

    tt.save(net, tmp_path / "saved")
    with torch.device("meta"):
        loaded = network()
    tt.load(loaded, tmp_path / "saved")
    assert loaded[1].weight.format == "toy3"
    assert torch.equal(loaded(ids), net(ids))

    torch.save(net.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    assert state["3.weight"].format == "toy3"
    assert torch.equal(state["3.weight"].dequantize(), net[3].weight.dequantize())


def test_a_language_model_is_planned_loaded_saved_and_run(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    original, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(256, (1, 12))
    original.save_pretrained(tmp_path / "source")
    expected = with_rounded_weights(original)
    options = {"format": "toy3", "context": 32, "dtype": torch.float32, "device": "cpu"}

    plan = tt.plan(tmp_path / "source", **options)
    model = tt.from_pretrained(tmp_path / "source", **options)
    torch.testing.assert_close(model(ids).logits, expected(ids).logits)
    sampling = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(ids, **sampling), expected.generate(ids, **sampling))
    report = tt.report(model)
    matrices = [name for name, weight in original.named_parameters() if weight.ndim == 2]
    assert {plan.formats[n] for n in matrices} == {report.formats[n] for n in matrices} == {"toy3"}
    assert plan.capacity["toy3"] == pytest.approx(plan.capacity["fp32"] * 32 / 3.5)
    assert "linear, tile by tile" in str(report)

    tt.save(model, tmp_path / "packed")
    again = tt.from_pretrained(tmp_path / "packed", context=32, dtype=torch.float32, device="cpu")
    assert torch.equal(again(ids).logits, model(ids).logits)


def test_what_the_format_does_not_offer_is_refused():
    with pytest.raises(
        tt.FormatError, match=r"is for q2_k, .*q4, .*, int8 or auto, not for 'toy3'"
    ):
        tt.quantize(network(), "toy3", calibration=torch.randint(301, (5, 4)))


@pytest.mark.parametrize("name", ["q4", "fp4", "auto", "Toy"])
def test_a_name_that_is_taken_or_could_not_be_asked_for_is_refused(name):
    with pytest.raises(tt.FormatError, match="unused name"):
        codecs.register(ThreeBits(name, bits=BITS, block=BLOCK))
