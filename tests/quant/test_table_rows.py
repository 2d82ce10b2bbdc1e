"""Bags, sparse gradients and indexed writes: torch's results, from the named rows alone."""

import copy

import pytest
import torch
from torch import nn

import torch_tiers as tt

ROWS, WIDTH = 40_000, 32
IDS = torch.tensor([3, 39_999, 3, 4, 20_000, 7, 7, 5])
OFFSETS = torch.tensor([0, 3, 3, 6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(plain):
    """The module, and a copy of it whose table of 5 MiB is on disk."""
    ours = tt.offload(copy.deepcopy(plain), ram="1MiB")
    assert tt.report(ours).disk_bytes > 4 * 2**20
    return plain, ours


def traffic(module):
    report = tt.report(module)
    return report.bytes_read + report.bytes_written


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "padding_idx": 7},
        {"mode": "mean", "padding_idx": -1},
        {"mode": "mean", "padding_idx": 11, "include_last_offset": True},
        {"mode": "max"},
        {"mode": "sum", "max_norm": 2.0},
        {"mode": "sum", "sparse": True, "padding_idx": 3},
    ],
)
def test_a_bag_and_its_gradient_are_torchs(options):
    plain, ours = pair(nn.EmbeddingBag(ROWS, WIDTH, **options))
    offsets = torch.tensor([0, 3, 3, 8]) if options.get("include_last_offset") else OFFSETS
    before, found = traffic(ours), []
    for bag in plain, ours:
        scales = torch.linspace(1, 2, len(IDS), requires_grad=True)
        out = bag(IDS, offsets, scales if options["mode"] == "sum" else None)
        out.square().sum().backward()
        assert bag.weight.grad.is_sparse == bag.sparse
        found.append((out, scales.grad, bag.weight.grad.to_dense()))
    assert traffic(ours) - before < 64 * 1024
    torch.testing.assert_close(*found)
    assert torch.equal(ours.weight.dequantize(), plain.weight)


def test_a_packed_bag_is_not_unpacked():
    bag = tt.quantize(nn.EmbeddingBag(4096, WIDTH), "int8")
    ids = torch.randint(4096, (5, 3), dtype=torch.int32)
    out = bag(ids)
    assert not tt.report(bag).fallbacks
    torch.testing.assert_close(out, bag.weight.dequantize()[ids].mean(1))
    with pytest.raises(IndexError, match="4096 rows"):
        bag(torch.tensor([[4096]]))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore::torch_tiers.errors.TiersWarning")  # The state is the caller's.
def test_a_sparse_step_moves_only_the_rows_that_it_names(kind):
    plain, ours = pair(nn.Embedding(ROWS, WIDTH, sparse=True))
    before = traffic(ours)
    for table in plain, ours:
        optimizer = kind(table.parameters(), lr=0.1)
        for ids in IDS, IDS.flip(0)[:5]:
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
    assert traffic(ours) - before < 64 * 1024
    torch.testing.assert_close(ours.weight.dequantize(), plain.weight)


WRITES = {
    "add": lambda table, values: table.index_add_(0, IDS, values, alpha=2),
    "copy": lambda table, values: table.index_copy_(0, IDS[1:6], values[:5]),
    "fill": lambda table, values: table.index_fill_(0, IDS, 9.0),
    "put": lambda table, values: table.__setitem__(IDS[1:6], values[:5]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@torch.no_grad()
def test_an_indexed_write_touches_only_its_rows(write):
    (plain, ours), values = pair(nn.Embedding(ROWS, WIDTH)), torch.randn(len(IDS), WIDTH)
    before, version = traffic(ours), ours.weight._version
    write(plain.weight, values), write(ours.weight, values)
    assert traffic(ours) - before < 64 * 1024 and ours.weight._version > version
    assert torch.equal(ours.weight.dequantize(), plain.weight)


@torch.no_grad()
def test_a_packed_table_widens_only_if_a_row_changes():
    table = tt.quantize(nn.Embedding(64, WIDTH, max_norm=100.0), "int8")
    expected = table.weight.dequantize()
    table(torch.tensor([1, 2]))
    assert table.weight.format == "int8"
    table.weight[torch.tensor([2, -1])] = expected[[2, -1]] = torch.full((WIDTH,), 0.123)
    assert torch.equal(table.weight.dequantize(), expected)
