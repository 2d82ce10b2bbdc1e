"""Both readers give a right result or a StorageError, whatever the file holds."""

import copy
import json
import math
import mmap
import random
import tracemalloc
from collections import Counter

import pytest
import safetensors
import safetensors.torch
import torch
from disk_samples import joined, noise, raw, sealed, split, tensor_of

from torch_tiers.errors import StorageError
from torch_tiers.storage import StoredFile, StoredWriter, read_safetensors

TENSORS = {
    "bytes": tensor_of(noise(5)),
    "empty": torch.zeros(0, 3),
    "matrix": tensor_of(noise(6000, 1)).view(torch.float16).view(30, 100),
    "scalar": torch.tensor(7),
}
METADATA = {"source": "fuzz", "layers": [{"name": 'a"[', "bits": 4.5}]}
NUMBERS = [0, 1, 2, 3, 64, -1, 4096, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64, 10**30]
VALUES = [
    *NUMBERS,
    *map(str, NUMBERS),
    *[None, True, 1.0, math.nan, math.inf, "", "²", "\ud800", "a\nb", "x" * 5000, "0" * 8],
    *["U8", "I16", "F16", "F32", "I64", "F4", "BOOL", "{}", "[]", "[" * 5000, '{"a":1,"a":2}'],
    *[[], {}, [[]], [0, 0], [0, 2**62], [2**32, 2**32], [1] * 100, [2**40, 0], {"dtype": "U8"}],
]
TOKENS = [b'"', b"\\", b"[", b"]", b"{", b"}", b",", b"-", b"\0", b"\xff", b"e9", b"9" * 30, b" "]


def mutate_bytes(content, rng):
    content = bytearray(content)
    text_end = content.rindex(b"]}}") + 8
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(rng.choice([8, text_end, text_end, len(content) + 1]))
        match rng.randrange(6):
            case 0 | 1:
                content[at : at + 1] = bytes(
                    b ^ 1 << rng.randrange(8) for b in content[at : at + 1]
                )
            case 2:
                token = rng.choice(TOKENS)
                content[at : at + rng.choice([0, len(token)])] = token
            case 3:
                del content[at : at + rng.choice([1, 50, len(content)])]
            case 4:
                content[:8] = (rng.choice([*NUMBERS, 10**8 - 1]) % 2**64).to_bytes(8, "little")
            case 5:
                content += rng.randbytes(rng.choice([1, 4096]))
    return bytes(content)


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from slots(node[key])


def mutate_header(header, rng):
    header = copy.deepcopy(header)
    for _ in range(rng.choice([1, 1, 2, 3])):
        node, key = rng.choice(list(slots(header)))
        other, other_key = rng.choice(list(slots(header)))
        match rng.randrange(6):
            case 0:
                del node[key]
            case 1:
                node[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(node, dict):
                node[rng.choice(["new", "__padding__.9", "a\nb", key + "x"])] = node.pop(key)
            case 2 | 3 if type(node[key]) is int:
                node[key] += rng.choice([-64, -1, 1, 64])
            case 3 if isinstance(node[key], list):
                node[key].reverse()
            case _:
                node[key] = copy.deepcopy(rng.choice(VALUES))
    return header


def read_all(entries):
    tensors = {
        name: entry.extent.read(0, entry.extent.nbytes).view(entry.dtype).view(entry.shape)
        for name, entry in entries.items()
    }
    return {name: raw(tensor) for name, tensor in tensors.items()}


def read_stored(path):
    stored = StoredFile(path)
    data = read_all(stored.tensors)
    stored.verify()
    return data, stored.metadata


def attempt(read, path):
    try:
        return read(path)
    except StorageError as error:
        message = str(error)
    assert str(path) in message
    assert message.isprintable()
    assert len(message) < 500 + len(str(path))
    return None


def by_the_library(content):
    # The library cannot spell some JSON that Python can, in fields that describe no tensor.
    header, data = split(content)
    fields = ("dtype", "shape", "data_offsets")
    names = [name for name in header if name != "__metadata__"]
    plain = {name: {field: header[name][field] for field in fields} for name in names}
    tensors = safetensors.deserialize(joined(plain, data))
    return {name: bytes(tensor["data"]) for name, tensor in tensors}


def fuzz(folder, monkeypatch, seed, rounds):
    path = folder / "fuzzed"
    with StoredWriter(path, {k: (v.dtype, v.shape) for k, v in TENSORS.items()}, 100) as writer:
        for tensor in TENSORS.values():
            writer.write(tensor_of(raw(tensor)))
        writer.commit(METADATA)
    ours, theirs = path.read_bytes(), safetensors.torch.save(TENSORS, {"format": "pt"})

    real_mmap = mmap.mmap

    def bounded_mmap(descriptor, nbytes, **options):
        assert nbytes <= 2**20
        return real_mmap(descriptor, nbytes, **options)

    monkeypatch.setattr(mmap, "mmap", bounded_mmap)
    outcomes = Counter()
    for index in range(rounds):
        rng = random.Random(f"{seed} {index}")
        original = rng.choice([ours, theirs])
        structural = rng.random() < 0.6
        if structural:
            header, data = split(original)
            content = (sealed if original is ours else joined)(mutate_header(header, rng), data)
        else:
            content = mutate_bytes(original, rng)
        path.write_bytes(content)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        plain = attempt(lambda path: read_all(read_safetensors(path)[0]), path)
        stored = attempt(read_stored, path)
        assert tracemalloc.get_traced_memory()[1] - before < 4 * 2**20, index
        if plain is not None:
            assert plain == by_the_library(content), index
        if stored is not None:
            assert structural or content == ours, index
            shown = {k: v for k, v in plain.items() if not k.startswith("__padding__.")}
            text = split(content)[0]["__metadata__"]["torch_tiers.metadata"]
            assert stored == (shown, json.loads(text)), index
        outcomes[plain is not None, stored is not None] += 1
    # Mutations that nothing survives, or that everything does, would test little.
    assert len(outcomes) == 3
    assert min(outcomes.values()) > rounds / 200


@pytest.fixture(autouse=True)
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


def test_mutated_files_read_right_or_are_refused(tmp_path, monkeypatch):
    fuzz(tmp_path, monkeypatch, seed=0, rounds=2000)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_many_more_mutated_files_read_right_or_are_refused(tmp_path, monkeypatch, seed):
    fuzz(tmp_path, monkeypatch, seed, rounds=20_000)
