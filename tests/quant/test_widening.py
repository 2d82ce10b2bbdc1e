"""A write to a packed weight is exact, and undoing it packs the weight again."""

import copy
import pickle

import pytest
import torch
from torch import nn
from twins import assert_matches, mlp, to_disk, treated

import torch_tiers as tt


def change(size, seed=0):
    return torch.randn(128, 128, generator=torch.Generator().manual_seed(seed)) * 0.05 * size


def from_file(folder, format="q4"):
    tt.save(tt.quantize(mlp(), format), folder)
    return tt.load(mlp(), folder, ram="64MiB")


PLACES = {
    "file": from_file,
    "memory": lambda _, format: tt.quantize(mlp(), format),
    "scratch": lambda _, format: to_disk(tt.quantize(mlp(), format)),
}
ROWS = 1 + change(2)[:, :1]
UNDOINGS = {
    "in place": (lambda w, by: w.data.add_(by), lambda w, by: w.data.sub_(by)),
    "by assignment": (
        lambda w, by: setattr(w, "data", w.data + by),
        lambda w, by: setattr(w, "data", w.data - by),
    ),
    "scaled, as by DoRA": (
        lambda w, by: w.data.copy_((w.data + by) * ROWS.to(w.dtype)),
        lambda w, by: w.data.copy_(w.data / ROWS.to(w.dtype) - by),
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", UNDOINGS)
@pytest.mark.parametrize(("format", "dtype"), [("q4", torch.float32), ("int8", torch.bfloat16)])
def test_writes_are_exact_and_undone_ones_bring_the_bytes_back(
    tmp_path, place, name, format, dtype
):
    net = PLACES[place](tmp_path, format).to(dtype)
    weight, (do, undo) = net[0].weight, UNDOINGS[name]
    first, errors = weight.dequantize(), tt.report(net).errors
    for size in 0.02, 0.5, 20:
        twin, changes = first.clone(), [change(size, seed).to(dtype) for seed in range(2)]
        for by in changes:
            do(weight, by), do(twin, by)
            assert torch.equal(weight.dequantize(), twin)
        for by in reversed(changes):
            undo(weight, by)
        assert torch.equal(weight.dequantize(), first)
        assert (weight.format, tt.report(net).errors) == (format, errors)


def test_undoing_a_large_write_keeps_a_small_one_before_it(tmp_path):
    weight = from_file(tmp_path)[0].weight
    first, small, large = weight.dequantize(), change(1e-3), change(0.7, seed=1)
    for by in small, large, -large:
        weight.data += by
    torch.testing.assert_close(weight.dequantize() - first, small, rtol=0, atol=3e-8)


def test_an_edit_of_one_row_outlasts_the_undoing_of_a_merge():
    weight = tt.quantize(mlp(), "q4").bfloat16()[0].weight
    first, by = weight.dequantize(), change(0.5).bfloat16()
    weight.data += by
    weight.data[5, 9] += 0.02
    weight.data -= by
    assert float(weight[5, 9] - first[5, 9]) == pytest.approx(0.02, abs=2e-3)


def test_a_rotation_that_is_undone_packs_the_weight_again():
    weight = tt.quantize(mlp(), "q4")[0].weight
    first, turn = weight.dequantize(), torch.linalg.qr(change(1)).Q
    weight.data = torch.mm(turn, weight.data.clone().t()).t()
    torch.testing.assert_close(weight.dequantize(), first @ turn.t(), rtol=0, atol=1e-6)
    weight.data = weight.data @ turn
    assert torch.equal(weight.dequantize(), first) and weight.format == "q4"


class Flipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 96))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("part", [slice(None), slice(17, 19)])
@pytest.mark.parametrize(
    ("make", "shape"), [(Flipped, (3, 64)), (lambda: nn.Conv2d(32, 48, 2), (1, 32, 4, 4))]
)
def test_weights_that_are_packed_in_another_order_widen_under_their_views(make, shape, part):
    (layer, twin), x = treated(make(), "QO"), torch.randn(shape)
    view = layer.weight.detach().transpose(0, 1)
    for module in layer, twin:
        module.weight.data[part] += 0.25
    assert torch.equal(view + 0, twin.weight.transpose(0, 1))
    for module in layer, pickle.loads(pickle.dumps(layer)):
        assert_matches(module(x), twin(x), "O")


def test_a_state_dict_widens_only_with_values_that_were_made_from_the_weights():
    net, tuned = tt.quantize(mlp(), "q4"), mlp()
    first = net[0].weight.dequantize()
    tuned[0].weight.data += change(0.02)
    net.load_state_dict(tuned.state_dict())
    assert torch.equal(net[0].weight.dequantize(), tuned[0].weight)
    assert [layer.weight.format for layer in net[::2]] == ["fp32", "q4", "q4"]
    net.load_state_dict(mlp().state_dict())
    assert torch.equal(net[0].weight.dequantize(), first) and net[0].weight.format == "q4"


def test_a_widened_weight_can_be_packed_again():
    net = tt.quantize(mlp(), "q4")
    net[0].weight.data += change(0.5)
    expected = tt.quantize(net[0].weight.dequantize(), "q4").dequantize()
    assert torch.equal(tt.quantize(net, "q4")[0].weight.dequantize(), expected)


def test_a_copy_that_is_to_be_trained_turns_float():
    net = tt.quantize(nn.Sequential(nn.Linear(64, 64)), "q4")
    twin, packed = copy.deepcopy(net), net[0].weight.dequantize()
    weight = twin[0].weight
    twin.requires_grad_(True)(torch.ones(1, 64)).sum().backward()
    torch.optim.SGD([weight], lr=1e-4).step()
    assert (twin[0].weight is weight, weight.format, net[0].weight.format) == (True, "fp32", "q4")
    torch.testing.assert_close(weight.dequantize(), packed - 1e-4, rtol=0, atol=1e-7)
