"""Stored weights in the hands of libraries that know nothing of them."""

import gc
from pathlib import Path

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D
from twins import TREATMENTS, assert_matches, mlp, relative_error, to_disk, treated

import torch_tiers as tt

each_treatment = pytest.mark.parametrize("treatment", TREATMENTS)
X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(1))

USES = {
    "linear": lambda w, x: F.linear(x, w),
    "one token": lambda w, x: F.linear(x[0, 0], w),
    "some rows": lambda w, x: F.linear(x, w[3:40]),
    "transposed": lambda w, x: F.linear(x, w.t()),
    "matmul": lambda w, x: x @ w,
    "on the left": lambda w, x: w @ x[0].t(),
    "bmm": lambda w, x: torch.bmm(x, w.expand(2, -1, -1)),
    "embedding": lambda w, x: F.embedding(torch.tensor([[1, 7]]), w),
    "index": lambda w, x: w[torch.tensor([1, 7])],
}


@each_treatment
@pytest.mark.parametrize("made_under", [torch.enable_grad, torch.no_grad])
def test_every_result_can_be_changed_in_place(treatment, made_under):
    def gradient(layer, use):
        x = X.clone().requires_grad_()
        with made_under():
            result = use(layer.weight, x)
        result += x.mean()
        return torch.autograd.grad(result.relu_().square().sum(), x)[0]

    layer, twin = treated(nn.Linear(64, 64), treatment)
    for use in USES.values():
        assert_matches(gradient(layer, use), gradient(twin, use), treatment, products=4)
    assert torch.equal(layer.weight.dequantize(), twin.weight)


def tied_net():
    table, head = nn.Embedding(96, 64), nn.Linear(64, 96)
    head.weight = table.weight
    return nn.Sequential(table, Conv1D(128, 64), nn.Linear(128, 64), head)


@each_treatment
def test_safetensors_saves_a_model_with_ties_and_transposed_weights(treatment, tmp_path):
    net, twin = treated(tied_net(), treatment)
    safetensors.torch.save_model(net, tmp_path / "net")
    safetensors.torch.load_model(opened := tied_net(), tmp_path / "net")
    torch.testing.assert_close(opened.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("outputs", [48, 40])
def test_safetensors_saves_experts_whose_inputs_come_first(outputs, tmp_path):
    experts = nn.Module()
    experts.is_transposed = True  # As those of gpt-oss.
    experts.stack = nn.Parameter(original := torch.randn(3, 64, outputs))
    state = tt.quantize(experts, "int8").state_dict()
    for values in original, torch.randn_like(original):
        experts.stack.data.copy_(values)
        safetensors.torch.save_file(state, tmp_path / "experts")
        saved = safetensors.torch.load_file(tmp_path / "experts")["stack"]
        assert relative_error(saved, values) < 0.01


@each_treatment
def test_accelerate_saves_a_model_and_a_state(treatment, tmp_path):
    (net, twin), accelerator = treated(mlp(), treatment), accelerate.Accelerator(cpu=True)
    accelerator.save_model(net, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, twin.state_dict(), rtol=0, atol=0)
    accelerator.prepare(net)
    accelerator.save_state(tmp_path / "state")
    nn.init.zeros_(net[0].weight)
    accelerator.load_state(tmp_path / "state")
    assert relative_error(net[0].weight.dequantize(), twin[0].weight) < 0.005


@pytest.mark.parametrize("treatment", ["Q", "O"])
def test_a_diffusers_model_saves_and_tells_its_size(treatment, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    net = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks)
    net, twin = treated(net, treatment)
    net.save_pretrained(tmp_path)
    opened = diffusers.UNet2DModel.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), twin.state_dict(), rtol=0, atol=0)
    share = net.get_memory_footprint() / twin.get_memory_footprint()
    assert share == 1 if treatment == "O" else share < 0.25
    assert tt.materialize(net).get_memory_footprint() == twin.get_memory_footprint()


def test_a_state_dict_that_is_saved_again_has_the_new_values(tmp_path):
    net = to_disk(mlp())
    state, optimizer = net.state_dict(), tt.AdamW(net.parameters())
    safetensors.torch.save_file(state, tmp_path / "before")
    net(torch.randn(3, 128)).sum().backward()
    optimizer.step()
    safetensors.torch.save_file(state, tmp_path / "after")
    before, after = (safetensors.torch.load_file(tmp_path / name) for name in ("before", "after"))
    assert torch.equal(after["0.weight"], net[0].weight.dequantize())
    assert not torch.equal(after["0.weight"], before["0.weight"])


def test_the_copies_are_on_disk_and_go_with_the_state_dict(tmp_path):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path / "offload"))

    net = to_disk(mlp(), offload_folder=tmp_path / "offload")
    assert net[0].weight.data_ptr() == 0 and not tt.report(net).fallbacks
    state = net.state_dict()
    safetensors.torch.save_file(state, tmp_path / "net")
    assert mappings() == 3 and tt.report(net).fallbacks == {"read by address": 3}
    del state
    gc.collect()
    assert mappings() == 0 and not list((tmp_path / "offload").iterdir())


@each_treatment
@pytest.mark.parametrize("offload", ["cpu_offload", "disk_offload"])
def test_a_second_offload_is_refused_and_the_model_still_runs(treatment, offload, tmp_path):
    net, twin = treated(mlp(width=64), treatment)
    folder = [tmp_path] * (offload == "disk_offload")
    with pytest.raises(tt.TiersError, match=r"another library cannot offload.*materialize"):
        getattr(accelerate, offload)(net, *folder, execution_device="cpu")
    assert_matches(net(X), twin(X), treatment, products=3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@each_treatment
def test_onnx_export_names_the_way_out(treatment, tmp_path):
    net, _ = treated(mlp(width=64), treatment)
    with pytest.raises(tt.TiersError, match=r"ONNX cannot hold.*materialize"):
        torch.onnx.export(net, (X,), tmp_path / "net.onnx", dynamo=False)
