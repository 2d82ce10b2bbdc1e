"""Gradients, moments and activations across GPU, RAM and disk."""

import pytest
import torch
from gpu_subjects import assert_close, inputs, offloaded, stack, store_of

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.tiers.plan.placement import Tier


def train(net, optimizer, device, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            net(inputs(16 + step).to(device)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("policy", [tt.Smart(), tt.Hybrid(0.5)], ids=str)
def test_adamw_keeps_its_state_on_every_tier_and_steps_as_torchs(rig, policy):
    net, twin = offloaded(stack(6), gpu=14 * MiB, ram=9 * MiB, policy=policy)
    optimizer = tt.AdamW(net.parameters(), eps=1e-5)
    train(net, optimizer, rig.device)
    assert rig.peak_bytes <= 14 * MiB
    assert all(store_of(net).ledger[tier] for tier in Tier)
    train(twin, torch.optim.AdamW(twin.parameters(), eps=1e-5), "cpu")
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("in_backward", [False, True])
def test_int8_moments_step_as_they_do_on_the_cpu(rig, in_backward):
    net, twin = offloaded(stack(3), gpu=14 * MiB, ram=9 * MiB)
    for module in (net, twin):
        optimizer = tt.AdamW(module.parameters(), eps=1e-5, state_format="int8")
        make = tt.training_step(module, optimizer, autocast=False, update_in_backward=in_backward)
        step = make(lambda x, module=module: module(x).square().mean())
        for tokens in (16, 17):
            step(inputs(tokens))
    assert rig.peak_bytes <= 14 * MiB
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs)


def test_adamw_resumes_from_a_file(rig, tmp_path):
    net, twin = offloaded(stack(4), gpu=8 * MiB)
    first, second = (tt.AdamW(net.parameters(), eps=1e-5) for _ in range(2))
    train(net, first, rig.device, 1)
    first.save(tmp_path)
    second.load(tmp_path)
    train(net, second, rig.device, 1)
    optimizer = torch.optim.AdamW(twin.parameters(), eps=1e-5)
    train(twin, optimizer, "cpu", 1)
    train(twin, optimizer, "cpu", 1)
    assert_close(net[3].linear.weight, twin[3].linear.weight)


def gradients(net, device):
    net.zero_grad()
    net(inputs(1024, 128).to(device)).square().mean().backward()
    return torch.cat([parameter.grad.cpu().flatten() for parameter in net.parameters()])


@pytest.mark.parametrize("strategy", [tt.NoCheckpoint(), tt.RecomputeAll()], ids=str)
def test_offloaded_activations_leave_the_gpu_and_give_the_same_gradients(rig, strategy):
    peaks, layers = [], 24 if isinstance(strategy, tt.NoCheckpoint) else 48
    expected = gradients(stack(layers, 128), "cpu")
    for offload in (False, True):
        net = stack(layers, 128).to(rig.device)
        tt.checkpoint(net, strategy, offload_activations=offload)
        rig.watch()
        assert_close(gradients(net, rig.device), expected)
        peaks.append(rig.peak_bytes)
    assert peaks[1] < 0.6 * peaks[0]


def test_activations_cross_beside_the_computation_in_buffers_that_are_reused(machine, rig):
    net = tt.checkpoint(stack(8, 128).to(rig.device), tt.NoCheckpoint(), offload_activations=True)
    x, pinned = inputs(256, 128).to(rig.device), []
    for _ in range(3):
        blocking_copies = machine.blocking_copies
        net(x).sum().backward()
        assert machine.blocking_copies == blocking_copies and machine.queued_copies >= 2 * 8
        rig.backend.synchronize()
        pinned.append(machine.pinned_bytes)
    assert pinned[1] == pinned[2] <= 2 * pinned[0]


def test_an_edit_after_the_forward_pass_does_not_reach_an_activation_on_its_way(rig):
    net, x = stack(1, 128).to(rig.device), inputs(256, 128).to(rig.device)
    tt.checkpoint(net, tt.RecomputeAll(), offload_activations=True)
    loss = net(x).square().mean()
    x.zero_()
    loss.backward()
    (twin := stack(1, 128))(inputs(256, 128)).square().mean().backward()
    assert_close(net[0].linear.weight.grad, twin[0].linear.weight.grad)


def test_a_training_step_accumulates_on_the_gpu(rig):
    net, twin = offloaded(stack(4), gpu=8 * MiB)
    for module, device in ((net, rig.device), (twin, "cpu")):
        optimizer = tt.AdamW(module.parameters(), eps=1e-5, max_grad_norm=0.1)

        @tt.training_step(module, optimizer, accumulate=2, autocast=False, pool=False)
        def step(x, module=module):
            return module(x).square().mean()

        for tokens in (12, 13):
            step(inputs(tokens).to(device))
    assert_close(net[0].linear.weight, twin[0].linear.weight)
    assert not torch.equal(twin[0].linear.weight, stack(4)[0].linear.weight)
