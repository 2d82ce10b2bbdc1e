import errno
import json
import os
import re
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors
import torch
from kills import left_by_kills
from torch import nn
from torch.nn.utils import prune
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
    # Under Wine the old file has a name for as long as it is open.
    names = [path.name for path in tmp_path.iterdir() if path.suffix != ".replaced"]
    assert names == ["tiers.safetensors"]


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


def test_a_killed_save_loads_as_the_old_module_or_the_new(tmp_path):
    nets, folder = [tt.quantize(mlp(seed=seed)) for seed in (1, 2)], tmp_path / "packed"
    tt.save(nets[0], folder)
    states = left_by_kills(lambda: tt.save(nets[1], folder), folder)
    outputs = [tt.load(hollow(), left)(X) for left in states]
    found = {tuple(torch.equal(output, net(X)) for net in nets) for output in outputs}
    assert found == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("0.extra", lambda net: torch.ones(3)),
        ("0.extra[1]['cos'][0]", lambda net: [None, {"cos": (torch.ones(3),)}]),
        ("0.extra.scale", lambda net: SimpleNamespace(scale=torch.ones(3))),
        ("0.extra[0].weight", lambda net: [nn.Linear(2, 2)]),
        ("0.extra[0]", lambda net: [net[2].weight]),
    ],
)
def test_a_tensor_on_meta_that_no_file_holds_is_named_and_nothing_changes(name, make, tmp_path):
    tt.save(mlp(), tmp_path)
    with torch.device("meta"):
        net = mlp()
        net[0].extra = make(net)
    with pytest.raises(tt.FormatError, match=f"^{re.escape(name)} of this Sequential"):
        tt.load(net, tmp_path)
    assert all(type(p) is nn.Parameter and p.is_meta for p in net.parameters())


def test_a_buffer_on_meta_that_is_not_persistent_is_loaded_or_named(tmp_path):
    def with_table():
        net = mlp()
        net[0].register_buffer("table", torch.ones(3) * 2, persistent=False)
        return net

    tt.save(with_table(), tmp_path)
    assert tt.load(hollow(with_table), tmp_path)[0].table.tolist() == [2, 2, 2]
    tt.save(mlp(), tmp_path)
    with pytest.raises(tt.StorageError, match=r"lacks 0\.table"):
        tt.load(hollow(with_table), tmp_path)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(128, 32),
        lambda: nn.utils.weight_norm(nn.Linear(128, 32)),
        lambda: nn.utils.spectral_norm(nn.Linear(128, 32)),
        lambda: prune.identity(nn.Linear(128, 32), "weight"),
    ],
)
def test_attributes_that_torch_derives_from_parameters_may_be_on_meta(make, tmp_path):
    net = tt.save(make().eval(), tmp_path)
    torch.testing.assert_close(tt.load(hollow(make).eval(), tmp_path)(X), net(X))


def test_a_widened_weight_is_placed_at_the_next_pass_and_saved_as_mixed(tmp_path):
    net = tt.offload(tt.quantize(mlp(width=1024, layers=24), "int8"), ram="80MiB")
    with torch.no_grad():
        for layer in net[::2]:
            layer.weight.add_(1e-3)
        net(torch.ones(1024))
        assert net[0].weight._weight.blob.store.split.is_streamed
        net(torch.ones(1024))  # The first still kept the room that the writes had needed.
    report = tt.report(net)
    assert report.weight_bytes > 80 << 20 > report.ram_bytes > 32 << 20
    tt.save(net, tmp_path)
    assert tt.report(tt.load(hollow(lambda: mlp(1024, 24)), tmp_path)).format == "mixed"


def test_a_load_takes_no_memory_for_each_object_that_the_program_has(tmp_path):
    tt.save(tt.quantize(mlp(), "int8"), tmp_path)
    net, objects = mlp(seed=9), [[] for _ in range(500_000)]
    tracemalloc.start()
    try:
        tt.load(net, tmp_path, ram="8MiB")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * len(objects)  # A list of them all.
