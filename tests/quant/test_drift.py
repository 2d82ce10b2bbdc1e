"""Writes to packed weights that are made from their old values, as merges are."""

import contextlib
import copy
import re
import warnings

import pytest
import torch
from torch import nn
from twins import mlp, relative_error, to_disk

import torch_tiers as tt


def weights(net):
    return [layer.weight for layer in net[::2]]


def change(size, seed=0):
    return torch.randn(128, 128, generator=torch.Generator().manual_seed(seed)) * 0.05 * size


def from_file(folder, format="q4"):
    tt.save(tt.quantize(mlp(), format), folder)
    return tt.load(mlp(), folder, ram="64MiB")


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


@pytest.mark.filterwarnings("ignore:.*of a write to")
@pytest.mark.parametrize("name", UNDOINGS)
@pytest.mark.parametrize(("format", "dtype"), [("q4", torch.float32), ("int8", torch.bfloat16)])
@pytest.mark.parametrize("size", [0.02, 0.5, 20])
def test_undone_writes_bring_the_first_values_back(tmp_path, name, format, dtype, size):
    net = from_file(tmp_path, format).to(dtype)
    weight, (do, undo) = net[0].weight, UNDOINGS[name]
    first, errors = weight.dequantize(), tt.report(net).errors
    changes = [change(size, seed).to(dtype) for seed in range(2)]
    for _ in range(3):
        for by in changes:
            do(weight, by)
        assert size < 0.1 or relative_error(weight.dequantize(), first) > size
        for by in reversed(changes):
            undo(weight, by)
        assert torch.equal(weight.dequantize(), first) and tt.report(net).errors == errors


@pytest.mark.filterwarnings("ignore:.*of a write to")
def test_undoing_a_large_write_is_not_taken_for_undoing_a_small_one_before_it(tmp_path):
    weight = from_file(tmp_path)[0].weight
    first, small, large = weight.dequantize(), change(0.08), change(0.7, seed=1)
    for by in small, large, -large, -small:
        weight.data += by
    assert torch.equal(weight.dequantize(), first)


@pytest.mark.parametrize("has_file", [True, False])
def test_a_rotation_that_is_undone_leaves_no_drift_or_a_warning(tmp_path, has_file):
    weight = (from_file(tmp_path) if has_file else tt.quantize(mlp(), "q4"))[0].weight
    first, turn = weight.dequantize(), torch.linalg.qr(change(1)).Q
    weight.data = turn @ weight.dequantize()
    with contextlib.nullcontext() if has_file else pytest.warns(tt.TiersWarning, match="drift"):
        weight.data = turn.t() @ weight.dequantize()
    assert torch.equal(weight.dequantize(), first) == has_file


@pytest.mark.filterwarnings("ignore:.*of a write to")
def test_an_edit_after_a_write_that_was_lost_is_not_taken_for_an_undo(tmp_path):
    weight = from_file(tmp_path)[0].weight
    weight.data += change(0.02)
    weight.data += torch.zeros(128, 128).index_put_(
        (torch.tensor(5), torch.tensor(9)), torch.tensor(0.13)
    )
    assert abs(weight[5, 9] - mlp()[0].weight[5, 9] - 0.13) < 0.02


@pytest.mark.filterwarnings("ignore:.*of a write to")
def test_other_values_that_round_as_well_as_the_first_are_not_taken_for_them(tmp_path):
    weight, doubled = from_file(tmp_path)[0].weight, 2 * mlp()[0].weight.detach()
    weight.data.copy_(doubled)
    weight.data += change(0.5)
    weight.data -= change(0.5)
    assert relative_error(weight.dequantize(), doubled) < 0.2


@pytest.mark.filterwarnings("ignore:.*of a write to")
def test_no_swap_of_columns_is_taken_for_an_undo(tmp_path):
    for other in range(40, 46):
        weight = from_file(tmp_path / str(other))[0].weight
        expected = weight.dequantize()
        for pair in [0, other], [1, other + 50]:
            expected[:, pair] = expected[:, pair[::-1]]
            weight.data[:, pair] = weight.dequantize()[:, pair[::-1]]
        assert relative_error(weight.dequantize()[:, :2], expected[:, :2]) < 0.2


@pytest.mark.parametrize("place", [lambda net: net, to_disk])
def test_without_a_file_one_warning_a_round_gives_the_true_drift(place):
    net = place(tt.quantize(mlp(), "q4"))
    first = net[0].weight.dequantize()
    for seed in range(4):
        for sign in 1, -1:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for weight in weights(net):
                    weight.data += sign * change(0.5, seed)
            (warning,) = caught
        told = float(re.search(r"0\.weight.*drift by ([\d.]+)%", str(warning.message))[1]) / 100
        assert told == pytest.approx(relative_error(net[0].weight.dequantize(), first), rel=0.2)
    assert tt.report(net).errors["0.weight"] == pytest.approx(
        net[0].weight.error(mlp()[0].weight), rel=0.2
    )


def test_each_model_gives_its_own_warning():
    net = tt.quantize(mlp(), "q4")
    for index, each in enumerate([copy.deepcopy(net), net, tt.quantize(mlp(), "q4")]):
        with pytest.warns(tt.TiersWarning, match="drift"):
            weights(each)[index].data += change(0.5)


def test_a_copy_that_is_to_be_trained_turns_float():
    net = tt.quantize(nn.Sequential(nn.Linear(64, 64)), "q4")
    twin, packed = copy.deepcopy(net), net[0].weight.dequantize()
    weight = twin[0].weight
    twin.requires_grad_(True)(torch.ones(1, 64)).sum().backward()
    torch.optim.SGD([weight], lr=1e-4).step()
    assert (twin[0].weight is weight, weight.format, net[0].weight.format) == (True, "fp32", "q4")
    torch.testing.assert_close(weight.dequantize(), packed - 1e-4, rtol=0, atol=1e-7)
