"""Files that change, or are too many, while a model runs from them; and spawned children."""

import errno
import os
import shutil

import pytest
import torch
from disk_samples import Child, failing, linux_only, raw
from safetensors.torch import save_file

import torch_tiers as tt
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.storage import DiskFile, Scratch

X = torch.ones(2, 1024)


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).eval()


@pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy2])
@torch.no_grad()
def test_a_file_copied_over_a_streamed_one_is_an_error_until_it_is_put_back(tmp_path, copy):
    for seed, name in (0, "used"), (0, "same"), (1, "other"):
        tt.save(tt.quantize(network(seed), "int8"), tmp_path / name)
    used, same, other = (tmp_path / n / "tiers.safetensors" for n in ("used", "same", "other"))
    net = tt.load(network(2), used.parent, ram="8MiB")
    expected = net(X)
    assert tt.report(net).bytes_read
    copy(other, used)
    with pytest.raises(tt.StorageError, match=r"tiers\.safetensors"):
        net(X)
    copy(same, used)
    assert torch.equal(net(X), expected)
    used.unlink()
    assert torch.equal(net(X), expected)


def test_a_checkpoint_that_is_overwritten_fails_and_one_that_is_deleted_reads_on(tmp_path):
    first, second = (tmp_path / f"{name}.safetensors" for name in "ab")
    save_file({"a": torch.zeros(8)}, first)
    save_file({"b": torch.ones(8)}, second)
    os.utime(first, (0, 0))
    tensors = read_tensors([first, second])
    shutil.copyfile(second, first)
    second.unlink()
    assert tensors["b"].read().tolist() == [1] * 8
    with pytest.raises(tt.StorageError, match=r"a\.safetensors has changed"):
        tensors["a"].read()


def test_a_file_of_rows_may_grow(tmp_path):
    (tmp_path / "rows").write_bytes(b"abc")
    extent = DiskFile(tmp_path / "rows", may_change=True).extent(0, 3)
    with (tmp_path / "rows").open("ab") as file:
        file.write(b"def")
    assert raw(extent.read(0, 3)) == b"abc"


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_more_shards_than_descriptors_are_read(tmp_path, suffix):
    resource = pytest.importorskip("resource", reason="Windows has no ulimit")
    paths = [tmp_path / f"{index}.{suffix}" for index in range(170)]
    save = torch.save if suffix == "bin" else save_file
    for index, path in enumerate(paths):
        save({str(index): torch.full((4,), index)}, path)

    def read(pause):
        limit = 64 + max(map(int, os.listdir("/dev/fd")))  # noqa: PTH208
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        tensors = read_tensors(paths)
        assert [int(tensor.read()[0]) for tensor in tensors.values()] == list(range(170))
        pause()

    Child(read).paused().kill()


@linux_only
def test_without_fallocate_space_is_claimed_by_large_writes(tmp_path, monkeypatch):
    writes, write = [], os.pwrite
    monkeypatch.setattr("torch_tiers._base.system.linux.fallocate", failing(errno.EOPNOTSUPP))
    monkeypatch.delattr(os, "posix_fallocate")  # glibc emulates it, a byte for each block.
    monkeypatch.setattr(os, "pwrite", lambda *a: writes.append(len(a[1])) or write(*a))
    Scratch(tmp_path).allocate(8 << 20)
    assert writes == [1 << 20] * 8


def compute(nets, out):
    with torch.no_grad():
        torch.save([net(X) for net in nets], out)
        nets[0][0].weight.zero_()


@torch.no_grad()
def test_a_spawned_process_computes_the_same_with_a_copy_of_its_own(tmp_path):
    nets = [
        tt.offload(network(0), ram="8MiB"),
        tt.offload(tt.quantize(network(1), "q4"), ram="8MiB"),
        tt.offload(tt.quantize(network(2), "q4"), ram="64MiB"),
    ]
    expected = [net(X) for net in nets]
    spawn = torch.multiprocessing.get_context("spawn")
    child = spawn.Process(target=compute, args=(nets, tmp_path / "out"))
    child.start()
    child.join()
    torch.testing.assert_close(torch.load(tmp_path / "out"), expected)
    assert all(torch.equal(net(X), before) for net, before in zip(nets, expected, strict=True))
