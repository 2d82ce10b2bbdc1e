"""cuBLAS keeps memory for each thread and stream that multiplies, and the budget holds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_subjects import assert_close, inputs, offloaded, stack

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.memory.device import open_device

GPU_BYTES = 96 * MiB


@pytest.fixture(autouse=True)
def as_on_hopper(rig):
    if rig.machine is not None:
        rig.machine.workspace_bytes, rig.machine.workspaces = 32 * MiB, {}
    open_device.cache_clear()
    open_device(rig.device)
    rig.watch()


def filling_the_gpu():
    net, twin = offloaded(stack(28, 1024).requires_grad_(False), gpu=GPU_BYTES, ram=128 * MiB)
    assert tt.report(net).gpu_bytes > GPU_BYTES - 32 * MiB
    return net, twin


def test_backward_takes_no_workspace_from_a_budget_smaller_than_one(rig):
    net, _ = offloaded(stack(4).requires_grad_(False), gpu=24 * MiB, ram=24 * MiB)
    net(inputs(8).to(rig.device).requires_grad_()).sum().backward()
    assert rig.peak_bytes <= 24 * MiB


def test_a_thread_for_each_request_costs_no_weights(rig):
    net, _ = filling_the_gpu()
    x, placed_bytes = inputs(8, 1024).to(rig.device), tt.report(net).gpu_bytes
    for _ in range(3):
        with ThreadPoolExecutor(1) as worker:
            worker.submit(net, x).result()
        assert tt.report(net).gpu_bytes == placed_bytes
    assert rig.peak_bytes <= GPU_BYTES


def test_weights_give_way_before_a_second_worker_takes_its_workspace(rig):
    net, twin = filling_the_gpu()
    x = inputs(8, 1024).to(rig.device)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for worker in (first, second, first):
            assert_close(worker.submit(net, x).result(), twin(inputs(8, 1024)))
    assert rig.peak_bytes <= GPU_BYTES


def test_weights_give_way_before_another_stream_takes_its_workspace(rig):
    net, twin = filling_the_gpu()
    with rig.backend.stream(rig.backend.Stream(rig.device)):
        assert_close(net(inputs(8, 1024).to(rig.device)), twin(inputs(8, 1024)))
        rig.backend.synchronize(rig.device)
    assert rig.peak_bytes <= GPU_BYTES
