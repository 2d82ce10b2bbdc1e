import copy
import errno
import os
import threading

import pytest
import torch
from torch import nn
from training_subjects import LiveBytes, assert_identical, count_calls, gradients, stack

from torch_tiers import hardware
from torch_tiers._base.notes import read_notes
from torch_tiers._base.units import MiB
from torch_tiers.errors import StorageError
from torch_tiers.hardware.memory import Memory
from torch_tiers.storage import Extent
from torch_tiers.training import (
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    checkpoint,
    estimate_checkpointing,
)


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)


def measure(model, x):
    """The bytes alive after forward, the peak of the whole step, and the gradients."""
    model.zero_grad()
    torch.manual_seed(0)
    with LiveBytes() as live:
        loss = model(x.clone()).sum()
        kept_bytes = live.now
        loss.backward()
    return kept_bytes, live.peak, [weight.grad for weight in model.parameters()]


def test_24_blocks_save_what_is_promised_and_estimated():
    model, x = encoder(), torch.randn(2, 48, 32)
    whole_bytes, _, expected = measure(model, x)
    promised = {NoCheckpoint(): 0, EveryN(2): 0.40, EveryN(4): 0.65, RecomputeAll(): 0.80}
    promised |= {LargeLayersOnly("64KiB"): 0.80, Adaptive(f"{whole_bytes // 2}B"): 0.50}
    estimates = estimate_checkpointing(model, x, promised)
    for strategy, share in promised.items():
        kept_bytes, _, found = measure(checkpoint(model, strategy), x)
        assert 1 - kept_bytes / whole_bytes >= share
        assert estimates[strategy].kept_bytes == pytest.approx(kept_bytes, rel=0.02)
        assert estimates[strategy].saving == pytest.approx(1 - kept_bytes / whole_bytes, abs=0.01)
        recomputed = read_notes(model).get("checkpoint", {}).get("recomputed", 0)
        assert estimates[strategy].recomputed == recomputed
        assert_identical(found, expected)


def test_an_estimate_takes_no_more_memory_than_recomputing_everything():
    model, x = stack(24), torch.randn(512, 16)
    with LiveBytes() as live:
        estimates = estimate_checkpointing(model, x)
    peak_bytes = measure(checkpoint(model, RecomputeAll()), x)[1]
    assert live.peak <= peak_bytes
    assert 0.7 * peak_bytes <= estimates[RecomputeAll()].peak_bytes <= peak_bytes


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_an_estimate_leaves_no_side_effects(wrap):
    blocks = [nn.Sequential(nn.Dropout(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4))]
    model, x = nn.Sequential(*blocks, nn.BatchNorm1d(4)).eval(), torch.ones(8, 4)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        assert estimate_checkpointing(model, wrap(x))[NoCheckpoint()].kept_bytes > 0
    assert_identical(model.state_dict(), state)
    assert_identical((torch.get_rng_state(), x), (random, torch.ones(8, 4)))
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(module.training for module in model.modules())
    assert type(model) is nn.Sequential


def test_a_failing_example_leaves_the_earlier_strategy():
    model, x = checkpoint(stack(), EveryN(2), example=torch.ones(8, 16)), torch.ones(8, 16)
    note = read_notes(model)["checkpoint"]
    assert note["estimated_bytes EveryN(n=2)"] < note["estimated_bytes NoCheckpoint()"]
    with pytest.raises(RuntimeError):
        checkpoint(model, RecomputeAll(), example=torch.ones(8, 3))
    calls = count_calls([block.up for block in model])
    model(x).sum().backward()
    assert calls == [2, 1, 2, 1, 2, 1]


def test_adaptive_holds_its_budget_from_the_first_step_and_as_the_length_jumps():
    budget_bytes = 4 * MiB
    model, counts = checkpoint(stack(24), Adaptive(budget_bytes)), []
    for rows in (512, 32, 1024, 32):
        kept_bytes, peak_bytes, _ = measure(model, torch.randn(rows, 16))
        counts.append(read_notes(model)["checkpoint"]["recomputed"])
        assert peak_bytes <= budget_bytes
        # A block saves ten times its input. One is held in reserve, and one more would not fit.
        assert not counts[-1] or kept_bytes > budget_bytes - 2 * 10 * rows * 16 * 4
    assert 0 == counts[1] == counts[3] < counts[0] < counts[2] < 24


def test_adaptive_without_a_budget_follows_free_memory(monkeypatch):
    model, x = checkpoint(stack(24), Adaptive()), torch.randn(512, 16)
    counts = []
    for free_bytes in (1024 * MiB, 2 * MiB, 1024 * MiB):
        memory = Memory(2048 * MiB, free_bytes, "a test")
        monkeypatch.setattr(hardware, "read_memory", lambda memory=memory: memory)
        model(x).sum().backward()
        counts.append(read_notes(model)["checkpoint"]["recomputed"])
    assert counts[0] == counts[2] == 0
    assert counts[1] > 12


def test_weights_their_views_and_subclasses_are_not_activations(tmp_path):
    class Marked(torch.Tensor):
        pass

    class Heavy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(256, 256))
            self.register_buffer("table", torch.randn(256, 256))
            self.marked = torch.randn(256, 256).as_subclass(Marked)

        def forward(self, x):
            return x @ self.weight.T @ self.weight.detach() @ self.table.T @ self.marked

    model, x = nn.Sequential(Heavy()), torch.randn(1, 256, requires_grad=True)
    assert estimate_checkpointing(model, x)[NoCheckpoint()].kept_bytes == x.nbytes
    checkpoint(model, NoCheckpoint(), offload_activations=True, offload_folder=tmp_path)
    model(x).sum().backward()
    assert read_notes(model)["checkpoint"]["bytes_offloaded"] == 0


@pytest.mark.parametrize("strategy", [NoCheckpoint(), EveryN(2), RecomputeAll()], ids=repr)
def test_offloading_frees_what_is_saved_and_changes_no_gradient(strategy, tmp_path):
    model, x = stack(8, dropout=0.1).append(nn.GELU()), torch.randn(1031, 16)
    kept_bytes, _, expected = measure(checkpoint(model, strategy), x)
    checkpoint(model, strategy, offload_activations=True, offload_folder=tmp_path)
    left_bytes, _, found = measure(model, x)
    assert left_bytes < 0.05 * kept_bytes
    assert_identical(found, expected)
    assert read_notes(model)["checkpoint"]["bytes_offloaded"] > 0.95 * kept_bytes
    assert not list(tmp_path.iterdir())


def test_offloading_a_cell_that_fills_one_storage_by_parts_changes_no_gradient(tmp_path):
    def loss_of(model):
        return model(torch.ones(256, 32))[0].square().sum()

    model = nn.LSTMCell(32, 32)
    expected = gradients(model, loss_of)
    checkpoint(model, NoCheckpoint(), offload_activations=True, offload_folder=tmp_path)
    assert_identical(gradients(model, loss_of), expected)
    assert read_notes(model)["checkpoint"]["bytes_offloaded"] > 0


def test_offloaded_activations_are_read_once_ahead_of_backward_and_not_all_at_once(
    tmp_path, monkeypatch
):
    def read(self, *args):
        with arrived:
            reads.append(threading.current_thread())
            arrived.notify()
        return original(self, *args)

    def on_last_block(_):
        with arrived:
            assert arrived.wait_for(lambda: len(reads) >= 2, timeout=30)
            early.append(len(reads))

    reads, early, arrived, original = [], [], threading.Condition(), Extent.read
    monkeypatch.setattr(Extent, "read", read)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(8))
    model = nn.Sequential(*blocks)
    checkpoint(model, RecomputeAll(), offload_activations=True, offload_folder=tmp_path)
    model[-1][0].weight.register_hook(on_last_block)
    model(torch.randn(5 * MiB // 32, 8)).sum().backward()
    assert early == [2]
    assert len(reads) == 8
    assert threading.current_thread() not in reads


def test_a_full_disk_raises_a_storage_error_and_the_next_step_is_right(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, x = stack(), torch.randn(1024, 16)
    expected = measure(model, x)[2]
    checkpoint(model, EveryN(2), offload_activations=True, offload_folder=tmp_path)
    with monkeypatch.context() as patch:
        for name in ("pwrite", "pwritev"):
            patch.setattr(os, name, full)
        with pytest.raises(StorageError):
            model(x)
    assert_identical(measure(model, x)[2], expected)
