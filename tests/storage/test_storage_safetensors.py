import os
import re
import sys

import pytest
import safetensors.torch
import torch
from disk_samples import Child, joined, noise, raw, tensor_of, whole

from torch_tiers.errors import StorageError
from torch_tiers.storage import MAX_TENSORS, StoredFile, StoredWriter, read_safetensors


def library_saves(dtype):
    try:
        safetensors.torch.save({"a": torch.zeros(16, dtype=torch.uint8).view(dtype)})
    except (KeyError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError):
        return False
    return True


ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
SHARED = [d for d in sorted(ALL_DTYPES, key=str) if "q" not in str(d) and library_saves(d)]


def line(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", SHARED, ids=str)
def test_every_shared_dtype_passes_to_and_from_the_library(tmp_path, dtype):
    data = bytes([0, 1, 1]) * 16 if dtype == torch.bool else noise(48)
    tensor = tensor_of(data).view(3, 16).view(dtype)
    safetensors.torch.save_file({"w": tensor}, tmp_path / "theirs", metadata={"é": "ü"})
    tensors, metadata = read_safetensors(tmp_path / "theirs")
    entry = tensors["w"]
    assert (entry.dtype, entry.shape, whole(entry.extent)) == (dtype, tensor.shape, data)
    assert metadata == {"é": "ü"}

    with StoredWriter(tmp_path / "ours", {"w": (dtype, tensor.shape)}, 2) as writer:
        writer.write(tensor_of(data))
        writer.commit({})
    loaded = safetensors.torch.load_file(tmp_path / "ours")["w"]
    assert (loaded.dtype, loaded.shape, raw(loaded)) == (dtype, tensor.shape, data)
    assert StoredFile(tmp_path / "ours").tensors["w"].shape == tensor.shape


def test_scalars_empty_tensors_and_odd_names_read_as_the_library_wrote_them(tmp_path):
    saved = {'a"[{\\': torch.tensor(2.5), "模型 ]": torch.zeros(0, 3), "": torch.arange(5)}
    safetensors.torch.save_file(saved, tmp_path / "f")
    tensors, metadata = read_safetensors(str(tmp_path / "f"))
    assert metadata == {}
    assert tensors.keys() == saved.keys()
    for name, entry in tensors.items():
        data = entry.extent.read(0, entry.extent.nbytes)
        assert torch.equal(data.view(entry.dtype).view(entry.shape), saved[name])


def test_a_tensor_at_an_odd_offset_can_be_viewed_as_its_dtype(tmp_path):
    values = torch.arange(9, dtype=torch.float64)
    for odd in range(1, 9):
        header = {"b": line("F64", [9], [odd, odd + 72]), "a": line("U8", [odd], [0, odd])}
        (tmp_path / "f").write_bytes(joined(header, bytes(odd) + raw(values)))
        extent = read_safetensors(tmp_path / "f")[0]["b"].extent
        assert torch.equal(extent.read(8, 72).view(torch.float64), values[1:])


ONE = b'"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}'
FAULTS = {
    "empty": (b"", "cut short"),
    "a pointer from git-lfs": (b"version https://git-lfs", "not a safetensors file"),
    "huge header": ((2**63).to_bytes(8, "little") + b"{}", "limit is 100,000,000"),
    "header past the end": ((10**7).to_bytes(8, "little") + b"{}", "cut short"),
    "a list": (joined(b" []", b""), "not a JSON object"),
    "not UTF-8": (joined(b'{"\xff":1}', b""), "not JSON"),
    "endless digits": (joined(b'{"a":' + b"9" * 10**5 + b"}", b""), "not JSON|no description"),
    "name twice": (joined(b"{" + ONE + b"," + ONE + b"}", b"1234"), "'a' twice"),
    "overlap": (joined({"a": line(), "b": line(offsets=[2, 6])}, bytes(6)), "'b' overlaps"),
    "hole": (joined({"a": line(offsets=[1, 5])}, bytes(5)), "hole"),
    "data missing": (joined({"a": line()}, bytes(3)), "cut short"),
    "data left over": (joined({"a": line()}, bytes(5)), "follow its last"),
    "wrong size": (joined({"a": line("F32")}, bytes(4)), "needs 16 bytes"),
    "negative sizes": (joined({"a": line(shape=[-2, -2])}, bytes(4)), "shape"),
    "true as a size": (joined({"a": line(shape=[True, 4])}, bytes(4)), "shape"),
    "wraps to zero": (joined({"a": line(shape=[2**32, 2**32], offsets=[0, 0])}, b""), "shape"),
    "huge but empty": (joined({"a": line(shape=[0, 2**62, 4], offsets=[0, 0])}, b""), "shape"),
    "unknown dtype": (joined({"a": line("F6_E2M3")}, bytes(4)), "F6_E2M3"),
    "half a byte": (joined({"a": line("F4", [8, 1])}, bytes(4)), "4-bit"),
    "metadata": (joined({"__metadata__": {"a": 1}}, b""), "map of strings"),
}


@pytest.mark.parametrize(("content", "reason"), FAULTS.values(), ids=FAULTS)
def test_an_invalid_file_is_refused_in_one_line_with_its_name_and_fault(tmp_path, content, reason):
    (tmp_path / "model.bin").write_bytes(content)
    name = re.escape(str(tmp_path / "model.bin"))
    with pytest.raises(StorageError, match=rf"^{name} is damaged.*({reason}).*\.$"):
        read_safetensors(tmp_path / "model.bin")


@pytest.mark.parametrize("closed", [True, False])
def test_deep_nesting_cannot_overflow_the_stack_under_any_recursion_limit(tmp_path, closed):
    depth = 10**6
    (tmp_path / "f").write_bytes(
        joined(b'{"a":' + b"[" * depth + closed * depth * b"]" + b"}", b"")
    )

    def read(pause):
        sys.setrecursionlimit(10**8)
        with pytest.raises(StorageError, match="nested"):
            read_safetensors(tmp_path / "f")

    assert Child(read).exit_code() == 0


def test_too_many_tensors_are_refused(tmp_path):
    lines = b",".join(b'"%d":{"a":[],"b":[]}' % i for i in range(MAX_TENSORS + 1))
    (tmp_path / "f").write_bytes(joined(b"{" + lines + b"}", b""))
    with pytest.raises(StorageError, match="limit of 1,000,000 tensors"):
        read_safetensors(tmp_path / "f")


def test_offsets_beyond_four_gibibytes_are_read(tmp_path):
    far = 5 * 2**30
    header = {"a": line(shape=[far], offsets=[0, far]), "b": line(offsets=[far, far + 4])}
    with (tmp_path / "sparse").open("wb") as file:
        file.write(joined(header, b""))
        file.seek(far, os.SEEK_CUR)
        file.write(b"tail")
    assert whole(read_safetensors(tmp_path / "sparse")[0]["b"].extent) == b"tail"
