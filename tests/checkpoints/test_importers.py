"""Checkpoint files, and the lazy tensors that come out of them."""

import collections
import json
import pickle
import random
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from torch_tiers.checkpoints import expressions
from torch_tiers.checkpoints.importers import find_importer
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.storage import Extent

FORMS = ["safetensors", "zip", "legacy"]


def write(folder, tensors, form="safetensors"):
    if form == "safetensors":
        path = folder / "model.safetensors"
        save_file({name: t.contiguous().clone() for name, t in tensors.items()}, path)
    else:
        path = folder / "pytorch_model.bin"
        torch.save(tensors, path, _use_new_zipfile_serialization=form == "zip")
    return path


def open_checkpoint(files):
    return find_importer(None).read(files, {})


def stored(folder, form="safetensors", **tensors):
    return open_checkpoint([write(folder, tensors, form)])


def assert_same(lazy, expected):
    assert isinstance(lazy, LazyTensor)
    values = lazy.read()
    assert type(values) is torch.Tensor and values.is_contiguous()
    torch.testing.assert_close(values, expected.detach(), rtol=0, atol=0)


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a file."""
    seen, read = [], Extent.read

    def counted(self, start, stop):
        seen.append(stop - start)
        return read(self, start, stop)

    monkeypatch.setattr(Extent, "read", counted)
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_tensor_comes_back_as_saved(tmp_path, form):
    base = torch.randn(6, 10)
    tensors = {
        "odd_bytes": torch.tensor([True, False, True]),
        "fp32": base,
        "tied": base,
        "transposed": base.t(),
        "window": base[1::2, 3:7],
        "expanded": torch.arange(5).expand(3, 5),
        "fp16": base.half(),
        "bf16": base.bfloat16(),
        "scalar": torch.tensor(257),
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(2, 3, 4)),
    }
    tensors["parameter"].note = "attributes are pickled too"
    found = stored(tmp_path, form, **tensors)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same(found[name], tensor)
    assert found["scalar"].rows(0, 1).tolist() == [257]


def test_a_safetensors_file_with_an_unaligned_header_is_read(tmp_path):
    values = torch.randn(5, 3)
    header = json.dumps({"w": {"dtype": "F32", "shape": [5, 3], "data_offsets": [0, 60]}}).encode()
    header += b" " * ((1 - len(header)) % 4)
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + values.numpy().tobytes())
    assert_same(open_checkpoint([path])["w"], values)


def random_step(rng, tensor):
    dim, other = (rng.randrange(tensor.ndim) for _ in range(2))
    size = tensor.shape[dim]
    start, step, index = rng.randrange(size), rng.randint(1, 3), rng.randrange(-size, size)
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    factor = rng.choice([n for n in range(1, tensor.numel() + 1) if tensor.numel() % n == 0])
    steps = [
        lambda t: t.transpose(dim, other).contiguous(),
        lambda t: t.permute(order),
        lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
        lambda t: torch.atleast_1d(t.select(dim, index)),
        lambda t: t.reshape(factor, -1),
        lambda t: t.reshape([t.shape[d] for d in order]),
        lambda t: t.flatten(min(dim, other), max(dim, other)),
        lambda t: t.chunk(2, dim)[-1],
        lambda t: t.split([start, size - start], dim)[1],
        lambda t: torch.cat([t, t.narrow(dim, 0, start), t], dim),
        lambda t: torch.stack(t.unbind(dim)[::-1], other),
        lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], 2, *t.shape[dim:]),
        lambda t: t.double(),
    ]
    return rng.choice(steps)


@pytest.mark.parametrize("piece_bytes", [64, 2**21])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_chain_of_views_stays_lazy_and_matches_torch(tmp_path, monkeypatch, piece_bytes, mode):
    monkeypatch.setattr(expressions, "PIECE_BYTES", piece_bytes)
    base = torch.randn(6, 4, 5).permute(2, 0, 1)
    leaves = [
        stored(tmp_path, "zip", w=base)["w"],
        LazyTensor.from_rows(base.shape, base.dtype, lambda start, stop: base[start:stop]),
    ]
    for seed in range(100):
        rng = random.Random(seed)
        lazy, plain = leaves[seed % 2], base
        with mode():
            for _ in range(5):
                step = random_step(rng, plain)
                lazy, plain = step(lazy), step(plain)
            assert_same(lazy, plain)
            start, stop = sorted(rng.randint(0, len(plain)) for _ in range(2))
            assert torch.equal(lazy.rows(start, stop), plain[start:stop])


def test_rows_of_one_merged_expert_read_only_those_rows(tmp_path, reads):
    parts = {f"{kind}{e}": torch.randn(32, 16) for kind in "gu" for e in range(4)}
    lazy = stored(tmp_path, **parts)

    def merge(tensors):
        return torch.cat([torch.stack([tensors[f"{k}{e}"] for e in range(4)]) for k in "gu"], 1)

    stack = torch.nn.Parameter(merge(lazy).to(torch.bfloat16))
    assert reads == []
    assert torch.equal(stack[2].rows(30, 35), merge(parts)[2, 30:35].bfloat16())
    assert sum(reads) == 5 * 16 * 4


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_a_large_tensor_take_a_few_mib_beyond_the_result(tmp_path, form):
    path = write(tmp_path, {"w": torch.ones(4096, 4096)}, form)
    script = """
import sys, torch
from torch_tiers.checkpoints.importers import find_importer
import torch.distributed.tensor  # torch imports this for the first op on any tensor subclass.
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
open("/proc/self/clear_refs", "w").write("5")
before = peak()
w = find_importer(None).read([sys.argv[1]], {})["w"]
assert w.t().half().rows(8, 72).sum(dtype=torch.float32) == 64 * 4096
assert w.view(2, 2048, 4096).transpose(0, 1).reshape(4096, 4096).rows(3, 67).sum() == 64 * 4096
assert torch.equal(w, w.view(2, -1).transpose(0, 1).transpose(0, 1).reshape(4096, 4096)[:])
assert torch.equal(w[:2048], w[2048:])
print(peak() - before)
"""
    added_kib = int(subprocess.check_output([sys.executable, "-c", script, path]))
    assert added_kib < 16 * 1024


def test_a_cast_back_to_the_stored_dtype_gives_the_stored_values(tmp_path):
    values = torch.randn(4, 4)
    lazy = stored(tmp_path, w=values)["w"].bfloat16().t()
    assert (lazy.dtype, lazy.stored_dtype) == (torch.bfloat16, torch.float32)
    assert_same(lazy, values.t().bfloat16())
    assert_same(lazy.to(lazy.stored_dtype), values.t())


def test_a_payload_survives_casts_and_parameters_but_not_rearranging():
    payload = object()
    leaf = LazyTensor.from_rows((4, 4), torch.float32, lambda a, b: torch.ones(b - a, 4), payload)
    assert torch.nn.Parameter(leaf[...].to("cpu", torch.float16)).payload is payload
    assert leaf.t().payload is None and leaf[:2].payload is None


def test_other_ops_give_plain_tensors_and_writes_raise(tmp_path):
    values = torch.randn(4, 4)
    lazy = stored(tmp_path, w=values)["w"]
    assert torch.equal(lazy @ lazy + 1, values @ values + 1)
    assert not torch.equal(lazy, lazy.t())
    with pytest.raises(TiersError, match="cannot write"):
        lazy[0].zero_()
    lazy.data = torch.ones(2)
    assert_same(lazy, torch.ones(2))


class Opens:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("form", FORMS[1:])
def test_pickled_code_is_refused_and_not_run(tmp_path, form):
    with pytest.raises(StorageError, match=r"pytorch_model\.bin.*io\.open"):
        stored(tmp_path, form, w=torch.ones(2), extra=Opens(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_short_is_named(tmp_path, form):
    path = write(tmp_path, {"w": torch.ones(64, 64)}, form)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StorageError, match=path.name):
        open_checkpoint([path])


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_damaged_pickle_is_read_or_refused_in_one_line(tmp_path, form):
    state = collections.OrderedDict(a=torch.ones(3, 4), b=torch.arange(5))
    path = write(tmp_path, state, form)
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            for tensor in open_checkpoint([path]).values():
                tensor.read()
        except StorageError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 100


def test_a_pickle_cannot_size_an_allocation(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    for opcode, length in [(pickle.LONG_BINPUT, b"\xff" * 4), (pickle.BINBYTES8, b"\1" * 8)]:
        path.write_bytes(b"\x80\x04}" + opcode + length + pickle.STOP)
        with pytest.raises(StorageError, match="its index"):
            open_checkpoint([path])


def test_a_recompressed_archive_and_an_lfs_pointer_say_what_they_are(tmp_path):
    path = write(tmp_path, {"w": torch.ones(64)}, "zip")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with pytest.raises(StorageError, match="compressed"):
        open_checkpoint([path])
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(StorageError, match="git lfs pull"):
        open_checkpoint([path])
