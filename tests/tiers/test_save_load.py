import errno
import json
import os
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn
from twins import TREATMENTS, mlp, to_disk, treated

import torch_tiers as tt

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(1))


def hollow(make=mlp):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize("treatment", TREATMENTS)
@pytest.mark.parametrize("target", [hollow, lambda: mlp(seed=9), lambda: tt.quantize(mlp(seed=9))])
def test_a_saved_module_loads_as_it_was(treatment, target, tmp_path):
    net, _ = treated(mlp(), treatment)
    loaded = tt.load(target(), tt.save(net, tmp_path / "a é") and tmp_path / "a é")
    assert torch.equal(loaded(X), net(X))
    ours, theirs = tt.report(loaded), tt.report(net)
    assert (ours.formats, ours.errors, ours.format) == (
        theirs.formats,
        theirs.errors,
        theirs.format,
    )


def test_loading_streams_from_the_saved_file_and_writes_nothing(tmp_path, own_cache):
    net = tt.save(tt.quantize(mlp(width=1536), "int8"), tmp_path)
    x = torch.randn(2, 1536)
    loaded = tt.load(hollow(lambda: mlp(width=1536)), tmp_path, ram="4MiB", disk=0, example=x)
    assert torch.equal(loaded(x), net(x))
    report = tt.report(loaded)
    assert report.bytes_read >= report.disk_bytes > 0 == report.bytes_written
    assert not list(own_cache.iterdir())


def test_saving_into_the_folder_that_is_streamed_from(tmp_path):
    net = tt.save(tt.quantize(mlp(), "q4"), tmp_path)
    loaded = tt.load(hollow(), tmp_path, policy=tt.OffloadToDisk(0))
    stored = (tmp_path / "tiers.safetensors").read_bytes()
    with torch.no_grad():
        for module in (net, loaded):
            module[2].weight[:16].zero_()
    assert (tmp_path / "tiers.safetensors").read_bytes() == stored
    tt.save(loaded, tmp_path)
    assert torch.equal(loaded(X), net(X))
    assert torch.equal(tt.load(hollow(), tmp_path)(X), net(X))
    assert [path.name for path in tmp_path.iterdir()] == ["tiers.safetensors"]


def test_the_file_is_safetensors(tmp_path):
    net = tt.save(tt.quantize(mlp(), "q4"), tmp_path)
    with safetensors.safe_open(tmp_path / "tiers.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("0.bias"), net[0].bias)
        assert file.metadata()["torch_tiers.version"] == "1"
        assert json.loads(file.metadata()["torch_tiers.metadata"])["format"] == "q4"


def test_ties_come_back_even_where_meta_has_undone_them(tmp_path):
    net = nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 96))
    net[1].weight = net[0].weight
    tt.save(tt.quantize(net), tmp_path)
    loaded = tt.load(
        hollow(lambda: nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 96))), tmp_path
    )
    assert loaded[0].weight is loaded[1].weight
    assert torch.equal(loaded(torch.arange(4)), net(torch.arange(4)))


def test_a_conjugate_view_is_no_tie(tmp_path):
    def holding(first, second):
        module = nn.Module()
        module.first, module.second = nn.Buffer(first), nn.Buffer(second)
        return module

    values = torch.tensor([1 + 2j, 3j])
    tt.save(holding(values, values.conj()), tmp_path)
    loaded = tt.load(holding(torch.zeros_like(values), torch.zeros_like(values)), tmp_path)
    assert (loaded.first.tolist(), loaded.second.tolist()) == ([1 + 2j, 3j], [1 - 2j, -3j])


def test_extra_state_is_stored(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    layer = Counting(64, 64)
    layer.calls = 7
    tt.save(layer, tmp_path)
    assert tt.load(Counting(64, 64), tmp_path).calls == 7


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: mlp(layers=4), r"lacks 6\.weight"),
        (lambda: mlp(layers=2), r"has 4\.weight"),
        (lambda: mlp(width=64), r"0\.weight is \(128, 128\), not \(64, 64\)"),
    ],
)
def test_another_module_is_refused_and_left_alone(other, reason, tmp_path):
    tt.save(tt.quantize(mlp()), tmp_path)
    net = other()
    with pytest.raises(tt.StorageError, match=reason):
        tt.load(net, tmp_path)
    torch.testing.assert_close(net.state_dict(), other().state_dict())


@pytest.mark.parametrize("damage", ["cut", "flip", "gone"])
def test_a_damaged_file_is_named(damage, tmp_path):
    tt.save(tt.quantize(mlp(width=1024), "int8"), tmp_path)
    path = tmp_path / "tiers.safetensors"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data[:-9] if damage == "cut" else data)
    if damage == "gone":
        path.unlink()
    with pytest.raises(tt.StorageError, match=r"tiers\.safetensors"):
        net = tt.load(hollow(lambda: mlp(width=1024)), tmp_path, policy=tt.OffloadToDisk(0))
        net(torch.randn(1, 1024))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_one_whole(failure, tmp_path, monkeypatch):
    first = tt.save(tt.quantize(mlp()), tmp_path)
    second = to_disk(mlp(seed=1))

    def fail(*arguments):
        raise failure

    with monkeypatch.context() as patch, pytest.raises((tt.StorageError, KeyboardInterrupt)):
        patch.setattr(os, "fsync", fail)
        tt.save(second, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["tiers.safetensors"]
    assert torch.equal(tt.load(hollow(), tmp_path)(X), first(X))
    tt.save(second, tmp_path)
    assert torch.equal(tt.load(hollow(), tmp_path)(X), second(X))


def test_a_module_on_meta_cannot_be_saved_quantized_or_offloaded(tmp_path):
    for call in (tt.quantize, tt.offload, lambda net: tt.save(net, tmp_path / "new")):
        with pytest.raises(tt.FormatError, match=r"0\.weight"):
            call(hollow())
    assert not Path(tmp_path / "new").exists()
