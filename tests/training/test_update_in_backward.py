"""`training_step(update_in_backward=True)`."""

import errno
import os

import pytest
import torch
from torch import nn
from tuning_subjects import TOKENS, loss_of, streamed, train, trainable

import torch_tiers as tt


def stepper(net, function, optimizer=None, **options):
    optimizer = optimizer or tt.AdamW(net.parameters())
    options = {"update_in_backward": True, "autocast": False, "pool": False} | options
    return tt.training_step(net, optimizer, **options)(function)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))


def changed(net):
    pairs = zip(trainable(net), trainable(layers()), strict=True)
    return [not torch.equal(*pair) for pair in pairs]


X = torch.linspace(-1, 1, 256).view(4, 64)


@pytest.mark.parametrize(
    ("format", "state_format", "strategy"),
    [("fp32", None, None), ("bf16", "int8", tt.RecomputeAll())],
)
def test_a_tied_model_gets_the_bits_of_an_ordinary_step(tiny_lm, format, state_format, strategy):
    dtype = {"fp32": "float32", "bf16": "bfloat16"}[format]
    model, twin = (streamed(tiny_lm, format, dtype=dtype) for _ in range(2))
    ours, theirs = (tt.AdamW(m.parameters(), state_format=state_format) for m in (model, twin))
    step = stepper(model, lambda ids: loss_of(model, ids), ours, checkpoint=strategy)
    for ids in TOKENS[:2, None]:
        step(ids)
    expected = train(twin, theirs, TOKENS[:2, None])
    torch.testing.assert_close(trainable(model), expected, rtol=0, atol=0)
    assert ours.grad_norm == pytest.approx(theirs.grad_norm)


def test_it_follows_groups_and_a_schedule_as_torchs_adamw_does(offload):
    nets = offload(layers()), layers()
    for net, kind in zip(nets, (tt.AdamW, torch.optim.AdamW), strict=True):
        groups = [{"params": net[:2].parameters(), "lr": 0.01}, {"params": net[3:].parameters()}]
        optimizer = kind(groups, eps=1e-4)
        options = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}
        options["update_in_backward"] = kind is tt.AdamW
        step = stepper(net, lambda net=net: net(X).square().mean(), optimizer, **options)
        for _ in range(3):
            step()
    torch.testing.assert_close(*map(trainable, nets))


def test_no_gradient_is_written(on_disk):
    net = on_disk(nn.Linear(512, 512, bias=False))
    optimizer = tt.AdamW(net.parameters(), state_format="int8")
    step = stepper(net, lambda: net(torch.ones(512)).sum(), optimizer)
    step()
    before = tt.report(net).bytes_written
    step()
    assert (tt.report(net).bytes_written - before) / 512**2 == 4 + 2 * (1 + 2 / 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 2}, "accumulate=2"),
        ({"max_grad_norm": 1.0}, "cannot clip"),
        ({"autocast": torch.float16}, "float16 overflows"),
        ({"optimizer": tt.AdamW(layers().parameters(), max_grad_norm=1.0)}, "cannot clip"),
        ({"optimizer": torch.optim.AdamW(layers().parameters())}, "needs tt.AdamW, not torch"),
    ],
)
def test_what_needs_all_gradients_at_once_is_refused(options, message):
    with pytest.raises(tt.TiersError, match=message):
        stepper(layers(), None, **options)


def test_clipping_that_is_set_later_is_refused_before_anything_changes(on_disk):
    net = on_disk(layers())
    step = stepper(net, lambda: net(X).sum(), optimizer := tt.AdamW(net.parameters()))
    optimizer.max_grad_norm = 1.0
    with pytest.raises(tt.TiersError, match="cannot clip"):
        step()
    assert not any(changed(net))


def test_several_ranks_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(tt.TiersError, match="before the ranks have averaged"):
        stepper(layers(), None)


def test_a_loss_that_is_not_finite_changes_nothing(on_disk):
    net = on_disk(layers())
    stepper(net, lambda: net(X).sum() + torch.inf, optimizer := tt.AdamW(net.parameters()))()
    assert optimizer.step_was_skipped and not any(changed(net))


def with_hook_midway(net, hook):
    (middle := net[:3](X)).register_hook(hook)
    return net[3:](middle).sum()


LATER_MATRICES = [False, False] * 3 + [True, False] * 3


def test_a_gradient_that_is_not_finite_ends_the_updates_with_a_warning(on_disk):
    net = on_disk(layers())
    step = stepper(net, lambda: with_hook_midway(net, lambda gradient: gradient / 0))
    with pytest.warns(tt.TiersWarning, match="had updated 3 weights"):
        step()
    assert changed(net) == LATER_MATRICES


def test_an_error_in_backward_leaves_each_weight_updated_whole_or_not_at_all(on_disk):
    net, twin = on_disk(layers()), on_disk(layers())
    optimizer = tt.AdamW(net.parameters())
    with pytest.raises(ZeroDivisionError):
        stepper(net, lambda: with_hook_midway(net, lambda _: 1 / 0), optimizer)()
    stepper(twin, lambda: twin(X).sum(), update_in_backward=False)()
    assert changed(net) == LATER_MATRICES
    assert torch.equal(net[3].weight, twin[3].weight)
    assert [int(s["step"]) for s in optimizer.state_dict()["state"].values()] == [1, 1, 1]


def test_a_write_that_fails_raises(on_disk, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    net = on_disk(layers())
    (step := stepper(net, lambda: net(X).sum()))()
    for name in ("pwrite", "pwritev"):
        monkeypatch.setattr(os, name, refuse)
    with pytest.raises(tt.StorageError, match=r"full|space"):
        step()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_weight_that_is_read_again_after_its_update_is_refused(on_disk, is_reentrant):
    net = on_disk(layers())

    def block(x):
        weight = net[1].weight
        return nn.functional.linear(x, weight if is_reentrant else weight.detach()).square()

    def loss():
        x = torch.utils.checkpoint.checkpoint(block, net[0](X), use_reentrant=is_reentrant)
        return net[1](x).sum()

    with pytest.raises(tt.TiersError, match=r"1\.weight is read again after its update"):
        stepper(net, loss)()
    assert net(X).isfinite().all()
