"""`AdamW` and the disk: saving, resuming, and running out of space."""

import errno
import io
import os
import sys

import pytest
import torch
from adamw_subjects import (
    Tied,
    assert_near,
    assert_same,
    batch,
    ours,
    plain,
    reference,
    train,
    values,
)
from kills import left_by_kills
from torch import nn

import torch_tiers as tt


@pytest.mark.parametrize("state_format", [None, "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_has_the_weights_of_one_that_was_not_stopped(
    offload, tmp_path, dtype, state_format
):
    net, steady = offload(plain(dtype)), offload(plain(dtype))
    optimizer = ours(net, state_format=state_format)
    train(net, optimizer, [0, 1])
    tt.save(net, tmp_path / "saved")
    optimizer.save(tmp_path / "saved")
    net = offload(tt.load(Tied(), tmp_path / "saved", offload_folder=tmp_path))
    optimizer = tt.AdamW(net.parameters(), lr=1.0)
    optimizer.load(tmp_path / "saved")
    expected = train(steady, ours(steady, state_format=state_format), range(4))
    assert_same(train(net, optimizer, [2, 3]), expected)


def test_an_optimizer_from_another_step_than_the_weights_is_refused(on_disk, tmp_path):
    net = on_disk(plain())
    optimizer = ours(net)
    train(net, optimizer, [0])
    optimizer.save(tmp_path / "saved")
    train(net, optimizer, [1])
    with pytest.raises(tt.StorageError, match="saved with other weights"):
        optimizer.load(tmp_path / "saved")
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


def test_a_checkpoint_that_is_killed_over_another_resumes_as_one_of_them_or_not(on_disk, tmp_path):
    # Only a late row of the table ever changes.
    net, folder, tables = on_disk(nn.Embedding(64, 64)), tmp_path / "checkpoint", {}
    optimizer = tt.AdamW(net.parameters(), weight_decay=0)

    def step_and_save():
        net(torch.tensor([40])).sum().backward()
        optimizer.step()
        tables[len(tables) + 1] = net.weight.dequantize()
        tt.save(net, folder)
        optimizer.save(folder)

    def resumed_step(left):
        again = tt.load(nn.Embedding(64, 64), left)
        resumed = tt.AdamW(again.parameters())
        try:
            resumed.load(left)
        except tt.StorageError:
            return "refused"
        step = int(resumed.state[again.weight]["step"])
        assert torch.equal(again.weight, tables[step])
        return step

    step_and_save()
    assert set(map(resumed_step, left_by_kills(step_and_save, folder))) == {1, "refused", 2}


@pytest.mark.parametrize("from_torch", [False, True])
def test_state_passes_through_torch_save_to_and_from_torchs_adamw(on_disk, from_torch):
    a, b, steady = on_disk(plain()), plain(), plain()
    runs = [(a, ours(a)), (b, reference(b))]
    (old, saver), (new, loader) = runs[::-1] if from_torch else runs
    train(old, saver, [0])
    torch.save([old.state_dict(), saver.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    new.load_state_dict(weights)
    loader.load_state_dict(state)
    assert_near(train(new, loader, [1, 2]), train(steady, reference(steady)))


def test_state_that_does_not_fit_is_refused_and_changes_nothing(on_disk, tmp_path):
    net, other = on_disk(plain()), nn.Linear(3, 3)
    optimizer, small = ours(net), ours(other)
    train(net, optimizer, [0])
    optimizer.save(tmp_path / "saved")
    with pytest.raises(tt.TiersError, match=r"groups of \[17\] parameters, and this one of \[2\]"):
        small.load(tmp_path / "saved")
    backwards = tt.AdamW([*net.parameters()][::-1], lr=0.5)
    with pytest.raises(tt.TiersError, match="in the same order"):
        backwards.load(tmp_path / "saved")
    assert not backwards.state
    assert backwards.param_groups[0]["lr"] == 0.5
    with pytest.raises(tt.StorageError, match=r"optimizer\.safetensors"):
        small.load(tmp_path)


def fill_disk(patch, after):
    """From the `after`th claim of space on, there is none."""
    from torch_tiers._base.system import linux

    claims, claim = iter(range(after)), linux.fallocate

    def refuse(*args):
        if next(claims, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        claim(*args)

    patch.setattr(linux, "fallocate", refuse)


needs_fallocate = pytest.mark.skipif(sys.platform != "linux", reason="no fallocate")


@needs_fallocate
@pytest.mark.parametrize(("after", "state_format"), [(0, None), (7, None), (7, "int8")])
def test_a_full_disk_stops_a_step_before_it_changes_anything(
    on_disk, monkeypatch, after, state_format
):
    net, steady = on_disk(plain()), on_disk(plain())
    optimizer = ours(net, state_format=state_format)
    net(batch(0)).backward()
    with monkeypatch.context() as patch:
        fill_disk(patch, after)
        with pytest.raises(tt.StorageError, match=r"full|space"):
            optimizer.step()
    assert_same(values(net), values(steady))
    assert not optimizer.state_dict()["state"]
    optimizer.zero_grad()
    assert_same(train(net, optimizer), train(steady, ours(steady, state_format=state_format)))


@needs_fallocate
def test_a_full_disk_in_backward_raises(on_disk, monkeypatch):
    net = on_disk(plain())
    optimizer = ours(net)
    fill_disk(monkeypatch, 2)
    with pytest.raises(tt.StorageError, match=r"full|space"):
        train(net, optimizer)


def test_failing_writes_leave_the_last_checkpoint_whole(on_disk, tmp_path, monkeypatch):
    net, steady, folder = on_disk(plain()), on_disk(plain()), tmp_path / "saved"
    optimizer = ours(net)
    train(net, optimizer, [0])
    tt.save(net, folder)
    optimizer.save(folder)
    net(batch(5)).backward()

    def refuse(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        for name in ("pwrite", "pwritev"):
            patch.setattr(os, name, refuse)
        for attempt in (optimizer.step, lambda: optimizer.save(folder)):
            with pytest.raises(tt.StorageError, match=r"full|space"):
                attempt()
    net = on_disk(tt.load(Tied(), folder, offload_folder=tmp_path))
    optimizer = ours(net)
    optimizer.load(folder)
    assert_same(train(net, optimizer, [1, 2]), train(steady, ours(steady)))


def test_the_cap_on_the_disk_counts_the_moments(on_disk):
    net = on_disk(plain(), disk="3MiB")
    with pytest.raises(tt.BudgetError, match="Raise disk"):
        train(net, ours(net))
    assert_same(values(net), values(plain()))
