import collections
import dataclasses
import types

import pytest
import torch

from torch_tiers.hardware import detect

Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


@pytest.fixture(scope="module")
def to_meta():
    return dataclasses.replace(detect(), device=torch.device("meta")).to_device


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda b: b),
        (lambda x: {"a": [1, ({"b": x},)]}, lambda b: b["a"][1][0]["b"]),
        (lambda x: Pair(x, "cat"), lambda b: b.x),
        (Batch, lambda b: b.x),
        (lambda x: {x}, lambda b: next(iter(b))),
        (lambda x: collections.deque([x], 3), lambda b: b[0]),
        (lambda x: collections.defaultdict(list, a=x), lambda b: b["a"]),
        (lambda x: collections.UserDict(a=x), lambda b: b["a"]),
        (lambda x: types.MappingProxyType({"a": x}), lambda b: b["a"]),
        (lambda x: torch.nn.utils.rnn.pack_sequence([x]), lambda b: b.data),
    ],
)
def test_tensors_move_in_a_copy_of_the_same_type(to_meta, wrap, unwrap):
    batch = wrap(torch.ones(2))
    moved = to_meta(batch)
    assert type(moved) is type(batch)
    assert unwrap(moved).is_meta
    assert not unwrap(batch).is_meta


def test_other_values_pass_through(to_meta):
    values = ["text", b"bytes", None, 3, range(2), Batch, torch.Size([2, 3])]
    assert to_meta(values) == values
