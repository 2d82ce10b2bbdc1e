"""The GGUF container, against files that the `gguf` package writes and reads."""

import random
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.checkpoints.gguf.writer import writing
from torch_tiers.errors import FormatError, StorageError, TiersError
from torch_tiers.storage import DiskFile

KEYS = {
    "n": 7,
    "x": 1e-5,
    "on": True,
    "name": "caf\u00e9",
    "words": ["a", "", "b c"],
    "ids": [1, -2],
}
VALUES = np.random.default_rng(0).standard_normal((3, 4, 64), dtype=np.float32)
TYPES = {"half": Type.F16, "brain": Type.BF16, "four": Type.Q4_0, "full": Type.F32}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "toy", **options)
    for key, value in KEYS.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, type in TYPES.items():
        writer.add_tensor(name, gguf.quantize(VALUES, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob("*.gguf"))


def opened(path):
    def find(name):
        return DiskFile(path.with_name(name)) if path.with_name(name).exists() else None

    return GgufCheckpoint.open(DiskFile(path), find)


def refusal(path, kind=StorageError):
    with pytest.raises(kind) as raised:
        opened(path)
    assert "\n" not in str(raised.value) and path.parent.name in str(raised.value)
    return str(raised.value)


def patched(path, after, skip, code, value):
    """Overwrites the number that is `skip` bytes past the bytes `after`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("options", [{}, {"alignment": 256}, {"split_max_tensors": 3}])
def test_keys_and_values_are_those_that_were_written(tmp_path, options):
    checkpoint = opened(write(tmp_path / "a.gguf", **options))
    metadata = checkpoint.metadata
    assert {key: metadata.get(key) for key in KEYS} | {"x": metadata.number("x")} == KEYS
    for name, type in TYPES.items():
        expected = torch.from_numpy(gguf.dequantize(gguf.quantize(VALUES, type), type))
        assert torch.equal(checkpoint.tensor(name).read().float(), expected)
        assert torch.equal(checkpoint.tensor(name)[1, 1:3].read().float(), expected[1, 1:3])


def test_a_list_of_strings_may_span_many_windows(tmp_path):
    words = [str(n) * (n % 40) for n in range(20_000)] + ["x" * 600_000, "last"]
    with writing(tmp_path / "a.gguf", {"words": words, "after": 5}, {}):
        pass
    metadata = opened(tmp_path / "a.gguf").metadata
    assert list(metadata.texts("words")) == words and metadata.count("after") == 5


def test_the_gguf_package_reads_what_is_written_in_any_order(tmp_path):
    blocks = torch.from_numpy(gguf.quantize(VALUES, Type.Q8_0)).flatten()
    tensors = {"odd": ((3,), Type.F32), "stack": (VALUES.shape, Type.Q8_0)}
    with writing(tmp_path / "a.gguf", KEYS, tensors) as put:
        put("stack", 68, blocks[68:])
        put("odd", 0, torch.arange(3.0).view(torch.uint8))
        put("stack", 0, blocks[:68])
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    found = {key: reader.fields[key].contents() for key in KEYS}
    assert found == KEYS | {"x": np.float32(KEYS["x"])}
    odd, stack = (tensor.data for tensor in reader.tensors)
    assert odd.tolist() == [0, 1, 2] and np.array_equal(stack, blocks.view(3, 4, -1))


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), writing(path, KEYS, {"x": ((3,), Type.F32)}):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    data = (path := write(tmp_path / "a.gguf")).read_bytes()
    for size in (*range(4, 480, 7), len(data) - 1):
        path.write_bytes(data[:size])
        assert "is cut short" in refusal(path)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "kind", "words"),
    [
        (b"GG", 0, "H", 0, StorageError, "does not start as a GGUF file"),
        (b"GGUF", 0, "I", 1, FormatError, "of version 1"),
        (b"GGUF", 0, "I", 3 << 24, FormatError, "big-endian"),
        (b"GGUF", 4, "Q", 2**60, StorageError, "tensors, and the limit is 65,536"),
        (b"GGUF", 12, "Q", 2**60, StorageError, "keys, and the limit is 16,384"),
        (b"GGUF", 20, "Q", 2**60, StorageError, "bytes for a name"),
        (b"words", 8, "Q", 2**60, StorageError, "items in 'words'"),
        (b"words", 16, "Q", 2**60, StorageError, "its header passes the limit"),
        (b"words", 4, "I", 9, StorageError, "unknown type 9"),
        (b"four", 0, "I", 2**30, StorageError, "dimensions for 'four'"),
        (b"four", 4, "Q", 48, StorageError, "cannot have the shape (3, 4, 48) in Q4_0"),
        (b"four", 12, "Q", 0, StorageError, "cannot have the shape"),
        (b"four", 12, "Q", 2**30, StorageError, "is cut short"),
        (b"four", 28, "I", 999, FormatError, "ggml type 999"),
        (b"full", 28, "I", Type.I16, FormatError, "I16, which the gguf package cannot decode"),
        (b"four", 32, "Q", 32, StorageError, "'half' overlaps 'four'"),
        (b"four", -4, "4s", b"half", StorageError, "'half' twice"),
    ],
)
def test_damage_is_named_in_one_line(tmp_path, after, skip, code, value, kind, words):
    assert words in refusal(patched(write(tmp_path / "a.gguf"), after, skip, code, value), kind)


def test_the_parts_of_a_split_file_must_all_be_its_own(tmp_path):
    first = write(tmp_path / "a.gguf", split_max_tensors=1)
    _, second, third, _ = sorted(tmp_path.iterdir())
    assert f"Name the first, {first.name}" in refusal(second)
    second.replace(third)
    assert f"{second.name} is missing" in refusal(first)
    second.write_bytes(first.read_bytes())
    assert "is not part 2" in refusal(first)
    assert "found by their names" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("rounds", [400, pytest.param(30_000, marks=pytest.mark.slow)])
def test_random_damage_gives_values_or_our_own_error(tmp_path, rounds):
    data, chance = (path := write(tmp_path / "a.gguf")).read_bytes(), random.Random(0)
    refused = 0
    for _ in range(rounds):
        changed = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            changed[chance.randrange(480)] = chance.choice([0, 1, 8, 9, 255, chance.randrange(256)])
        path.write_bytes(changed)
        try:
            checkpoint = opened(path)
            assert all(checkpoint.metadata.get(key) is not None for key in checkpoint.metadata)
            with np.errstate(all="ignore"):
                for name, stored in checkpoint.tensors.items():
                    assert checkpoint.tensor(name).read().shape == stored.shape
        except TiersError:
            refused += 1
    assert rounds / 4 < refused < rounds
