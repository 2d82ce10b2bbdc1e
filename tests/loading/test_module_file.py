"""`tt.load` of anyone's checkpoint, against `load_state_dict` of the same."""

import argparse
import collections
import datetime
import json
import pickle

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from twins import run_python

import torch_tiers as tt

STREAMED = {"ram": "64MiB", "policy": tt.OffloadToDisk(0)}
IDS = torch.arange(12).view(4, 3)


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.table, self.norm = nn.Embedding(96, width), nn.BatchNorm1d(width)
        self.inner, self.head = nn.Linear(width, width), nn.Linear(width, 96, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.norm(self.inner(self.table(ids).mean(1))))


@pytest.fixture
def plain():
    torch.manual_seed(0)
    net = Net()
    net(IDS)  # It moves the norm's buffers.
    return net.eval()


def hollow(*sizes):
    with torch.device("meta"):
        return Net(*sizes).eval()


def in_shards(net, folder):
    state = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def of_a_trainer(net, path):
    state = {f"module._orig_mod.{name}": tensor for name, tensor in net.state_dict().items()}
    optimizer = torch.optim.SGD(net.parameters()).state_dict()
    torch.save({"epoch": 3, "loss": torch.ones(()), "optimizer": optimizer, "model": state}, path)


def of_long_ago(net, path):
    state = {name: x for name, x in net.state_dict().items() if "num_batches" not in name}
    torch.save(state, path, _use_new_zipfile_serialization=False)


FILES = {
    "a.safetensors": lambda net, path: save_model(net, path),
    "a.pt": lambda net, path: torch.save(net.state_dict(), path),
    "a.ckpt": of_a_trainer,
    "a.pth": of_long_ago,
    "model.safetensors.index.json": lambda net, path: in_shards(net, path.parent),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_or_its_folder_gives_the_plain_modules_output(plain, name, tmp_path):
    FILES[name](plain, tmp_path / name)
    for path in tmp_path / name, tmp_path:
        net = tt.load(hollow(), path, example=IDS, **STREAMED)
        torch.testing.assert_close(net(IDS), plain(IDS))
        assert net.head.weight is net.table.weight and tt.report(net).disk_bytes
        assert all(each.requires_grad for each in net.parameters())


@pytest.mark.parametrize("saver", [FILES["a.pt"], tt.save])
def test_a_format_gives_what_quantize_does_and_is_converted_once(plain, saver, tmp_path):
    saver(plain, path := tmp_path / "weights")
    expected = tt.quantize(plain, "q4", skip="table")(IDS)
    for is_first in True, False:
        net = tt.load(hollow(), path, format="q4", skip="table", **STREAMED)
        torch.testing.assert_close(net(IDS), expected)
        report = tt.report(net)
        assert (report.format, report.notes["cache"]["written"]) == ("q4", is_first)
    saver(other := Net().eval(), path)
    net = tt.load(hollow(), path, format="q4", skip="table")
    torch.testing.assert_close(net(IDS), tt.quantize(other, "q4", skip="table")(IDS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_the_module_keeps_its_dtype_and_its_optimizer(plain, dtype, tmp_path):
    torch.save(state := plain.bfloat16().state_dict(), tmp_path / "a.pt")
    net, expected = Net().to(dtype), Net().to(dtype)
    (held,) = torch.optim.SGD([net.inner.weight]).param_groups[0]["params"]
    expected.load_state_dict(state)
    assert tt.load(net, tmp_path / "a.pt", **STREAMED).inner.weight is held
    torch.testing.assert_close(
        tt.materialize(net).state_dict(), expected.state_dict(), atol=0, rtol=0
    )


def test_the_file_may_be_overwritten_with_the_modules_own_weights(plain, tmp_path):
    torch.save(plain.state_dict(), path := tmp_path / "a.pt")
    net = tt.load(hollow(), path, **STREAMED)
    torch.save(net.state_dict(), path)
    for each in net, tt.load(hollow(), path):
        torch.testing.assert_close(each(IDS), plain(IDS))


def test_a_gguf_file_keeps_its_blocks(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(torch.randn(32, 128).numpy(), kind)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "any")
    writer.add_tensor("weight", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    layer = tt.load(nn.Linear(128, 32, bias=False, device="meta"), tmp_path / "a.gguf")
    assert layer.weight.nbytes == blocks.nbytes
    assert torch.equal(layer.weight.dequantize(), torch.from_numpy(gguf.dequantize(blocks, kind)))


def test_one_error_lists_all_that_does_not_fit_and_nothing_changes(plain, tmp_path):
    state = plain.state_dict() | {"extra.weight": torch.ones(2), "head.weight": torch.ones(96, 64)}
    state |= {"inner.weight": torch.ones(64, 3), "norm.running_var": torch.ones(1)}
    del state["inner.bias"], state["norm.running_mean"]
    torch.save(state, tmp_path / "a.pt")
    net = Net()
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with pytest.raises(tt.StorageError) as raised:
        tt.load(net, tmp_path / "a.pt")
    for told in (
        "lacks inner.bias, norm.running_mean",
        "has extra.weight",
        "table.weight and head.weight are not tied",
        "inner.weight is (64, 3), not (64, 64)",
        "norm.running_var is (1,), not (64,)",
    ):
        assert told in str(raised.value)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_what_is_unclear_is_refused(plain, tmp_path):
    torch.save({"model": plain.state_dict(), "ema": Net().state_dict()}, tmp_path / "a.pt")
    with pytest.raises(tt.StorageError, match="each of 'model', 'ema'"):
        tt.load(hollow(), tmp_path / "a.pt")
    torch.save(plain.state_dict(), tmp_path / "b.pt")
    with pytest.raises(tt.StorageError, match=r"2 checkpoints, such as a\.pt, b\.pt"):
        tt.load(hollow(), tmp_path)
    with pytest.raises(tt.StorageError, match=r"There is no .*c\.pt"):
        tt.load(hollow(), tmp_path / "c.pt")
    net = hollow()
    net.register_buffer("angles", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(tt.StorageError, match=r"lacks angles.*init_empty_weights"):
        tt.load(net, tmp_path / "b.pt")


def test_a_module_with_a_loader_of_its_own_is_pointed_to_from_pretrained(tmp_path):
    class Published(Net):
        from_pretrained = classmethod(lambda cls, name: cls())

    torch.save({"norm.gamma": torch.ones(64)}, tmp_path / "a.pt")
    with pytest.raises(tt.StorageError, match=r"use tt\.from_pretrained"):
        tt.load(Published(), tmp_path / "a.pt")


def test_a_pickles_code_never_runs(tmp_path):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Touching()}, tmp_path / "a.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL)
    with pytest.raises(tt.StorageError, match=r"never run.*save its state dict"):
        tt.load(hollow(), tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_trainers_objects_beside_the_weights_are_passed_over_and_never_run(
    plain, protocol, tmp_path
):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    beside = {
        "args": argparse.Namespace(folder=tmp_path, began=datetime.date(2020, 1, 1), tags={1}),
        "accuracy": np.float64(0.5),
        "random": {"numpy": np.random.RandomState(0).get_state()},
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "hook": Touching(),
        "loss": torch.ones(()),
    }
    torch.save(beside | {"model": plain.state_dict()}, tmp_path / "a.pt", pickle_protocol=protocol)
    assert torch.equal(tt.load(hollow(), tmp_path / "a.pt")(IDS), plain(IDS))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["module", "namespace", "among the weights"])
def test_an_object_that_may_be_the_model_is_not_passed_over_for_another(plain, kind, tmp_path):
    model = {
        "module": Net(),
        "namespace": argparse.Namespace(state=[Net().state_dict()]),
        "among the weights": Net().state_dict() | {"inner.bias": np.zeros(64)},
    }
    torch.save({"model": model[kind], "ema": plain.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(tt.StorageError, match="never run"):
        tt.load(hollow(), tmp_path / "a.pt")


_PEAKS = """
    import json, warnings, torch, forked_peaks
    import torch_tiers as tt
    from torch import nn

    warnings.simplefilter("error", tt.TiersWarning)
    # A budget leaves out the code that torch imports for the first op on a tensor subclass.
    tt.offload(nn.Linear(64, 64), ram="1GiB")(torch.ones(64))

    def work(path, format):
        with torch.device("meta"):
            net = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(int(sys.argv[2]))))
        tt.load(net, f"{sys.argv[1]}/{path}", format=format, ram="256MiB")
        with torch.no_grad():
            return {"out": net(torch.ones(8192)).tolist()}

    ways = ("a.safetensors", None), ("a.pt", None), ("a.pt", "int8")
    print(json.dumps([forked_peaks.in_child(work, *way) for way in ways]))
"""


_SMALL_PEAK = """
    import json, torch, forked_peaks
    import torch_tiers as tt
    from torch import nn

    tt.offload(nn.Linear(64, 64), ram="1GiB")(torch.ones(64))
    with torch.device("meta"):
        layers = nn.Embedding(30000, 384), nn.Linear(384, 1536), nn.Linear(1536, 384)

    def work():
        tt.load(nn.Sequential(*layers), sys.argv[1], format="int8", ram="24MiB")

    print(json.dumps(forked_peaks.in_child(work)))
"""


@pytest.mark.slow
def test_a_conversion_holds_a_budget_of_a_few_tiles(tmp_path):
    net = nn.Sequential(nn.Embedding(30000, 384), nn.Linear(384, 1536), nn.Linear(1536, 384))
    save_file(net.state_dict(), tmp_path / "a.safetensors")
    result = json.loads(run_python(_SMALL_PEAK, tmp_path / "a.safetensors"))
    assert "error" not in result
    assert result["peak"] <= 24 * 2**20


@pytest.mark.slow
def test_a_module_of_4_gib_loads_and_runs_in_256_mib(tmp_path):
    net = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(16))).requires_grad_(False)
    save_file(net.state_dict(), tmp_path / "a.safetensors")
    torch.save(net.state_dict(), tmp_path / "a.pt")
    expected = net(torch.ones(8192))
    results = json.loads(run_python(_PEAKS, tmp_path, "16", timeout=900))
    print([result.get("error") or result["peak"] >> 20 for result in results])
    for result, tolerance in zip(results, (1e-5, 1e-5, 0.01), strict=True):
        assert result["peak"] <= 256 * 2**20
        assert (torch.tensor(result["out"]) - expected).norm() < tolerance * expected.norm()
