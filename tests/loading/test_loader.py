"""The loader's steps, over a source that belongs to no library."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from twins import mlp

import torch_tiers as tt
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.loading import loader
from torch_tiers.loading.footprint.measure import measure_example
from torch_tiers.loading.format_choice import in_formats
from torch_tiers.loading.load_plan import LoadPlan, loading_needs
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.source import LoadSource

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(1))


@dataclasses.dataclass(frozen=True)
class StateFile(LoadSource):
    path: object
    name = "a state dict"

    def build(self):
        net = mlp(seed=9)
        tensors = {name: nn.Parameter(x) for name, x in read_tensors([self.path]).items()}
        net.load_state_dict(tensors, assign=True)
        return net

    def choose_formats(self, model):
        return in_formats(model, self.options.format, (), torch.float32)

    def measure(self, model, choice):
        use = measure_example(mlp().to("meta"), self.options.example)
        return LoadPlan.of(choice, loading_needs(model, choice), use, self.budget)


@pytest.fixture
def opener(tmp_path):
    save_file(mlp().state_dict(), path := tmp_path / "state.safetensors")
    return functools.partial(StateFile, path=path)


@torch.no_grad()
def test_a_new_source_is_converted_once_and_placed_as_planned(opener):
    options = LoadOptions.of(format="int8", ram="256MiB", policy=tt.OffloadToDisk(0), example=X)
    plan = loader.preview(opener(options, options.limits.resolve()))
    first, second = (loader.load(opener, options) for _ in range(2))
    assert torch.equal(second(X), tt.quantize(mlp(), "int8")(X))
    assert [tt.report(net).notes["cache"]["written"] for net in (first, second)] == [True, False]
    assert tt.report(second).disk_bytes == plan.disk_bytes > 0


def test_a_new_source_is_refused_a_small_budget_before_it_is_converted(opener, own_cache):
    with pytest.raises(tt.BudgetError, match="at the size of its example"):
        loader.load(opener, LoadOptions.of(format="int8", ram="1MiB", example=X))
    assert not list(own_cache.rglob("*.safetensors"))
