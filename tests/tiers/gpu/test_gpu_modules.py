"""Any module across GPU, RAM and disk."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_subjects import (
    BUDGET,
    NF4,
    WIDTH,
    assert_close,
    inputs,
    offloaded,
    stack,
    store_of,
    tier_bytes,
)
from torch import nn

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersWarning
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_base import Device
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime import store as stores

FORMATS = ["int8", "q4", "q4_min", "bf16", NF4]
POLICIES = [tt.Smart(), tt.OffloadToRam(0.2), tt.OffloadToDisk(0.4), tt.Hybrid(0.25)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_runs_as(net, twin, device, tolerance=1e-4):
    for tokens in (1, 40, 1, 1):
        assert_close(net(inputs(tokens).to(device)), twin(inputs(tokens)), tolerance)


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_each_policy_gives_the_plain_result_as_planned_and_within_budget(rig, policy):
    plan = tt.plan(stack(), policy=policy, **BUDGET)
    net, twin = offloaded(stack(), policy=policy)
    assert tier_bytes(tt.report(net)) == tier_bytes(plan) and all(tier_bytes(plan))
    assert 0 <= rig.used_bytes - plan.gpu_bytes - 20 * WIDTH * 4 < 4096
    assert {tensor.device for tensor in (*net.parameters(), *net.buffers())} == {rig.device}
    assert_runs_as(net, twin, rig.device)
    assert tier_bytes(tt.report(net)) == tier_bytes(plan)
    assert rig.peak_bytes <= BUDGET["gpu"]
    assert rig.machine is None or rig.machine.peak_pinned_bytes <= BUDGET["ram"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("policy", [tt.OffloadToRam(0.03), tt.Hybrid(0.5)], ids=str)
def test_weights_cross_the_bus_packed(rig, format, policy):
    net, twin = offloaded(stack(12), format, ram=MiB + MiB // 2, policy=policy)
    assert_close(net(inputs(40).to(rig.device)), twin(inputs(40)))
    report = tt.report(net)
    away_bytes = report.ram_bytes + report.disk_bytes
    assert 0 < away_bytes <= report.bytes_sent <= away_bytes + store_of(net).split.staging_bytes
    assert_runs_as(net, twin, rig.device, 0.01)


def test_plain_copies_give_the_same_result(rig, monkeypatch):
    monkeypatch.setattr(stores, "open_device", Device)
    assert_runs_as(*offloaded(stack()), rig.device)


def test_a_gpu_that_is_there_is_used_unless_it_is_refused(rig):
    net = tt.offload(stack(2))
    assert tier_bytes(tt.report(net))[1:] == (0, 0) and net[0].norm.weight.device == rig.device
    for options in ({"gpu": 0}, {"device": "cpu"}, {"max_memory": {"cpu": "1GiB"}}):
        assert tt.report(tt.offload(stack(2), **options)).gpu_bytes == 0
    with pytest.raises(tt.BudgetError, match="asks for a GPU that torch does not find"):
        tt.offload(stack(2), device=f"{rig.device.type}:99")
    with pytest.raises(tt.BudgetError, match=r'gpu="9000GiB" is more than the .* has'):
        tt.offload(stack(2), gpu="9000GiB")


def test_a_budget_left_out_is_what_other_tensors_leave_free(machine, rig):
    machine.capacity_bytes = machine.used_bytes + 40 * MiB
    other = torch.empty(24 * MiB, dtype=torch.uint8, device=rig.device)
    net, twin = offloaded(stack(), gpu=None)
    assert tt.report(net).gpu_budget_bytes <= 40 * MiB - other.nbytes
    assert_runs_as(net, twin, rig.device)


def test_max_memory_is_a_budget(rig):
    sizes = {str(rig.device): BUDGET["gpu"], "cpu": BUDGET["ram"]}
    report = tt.report(tt.offload(stack(), max_memory=sizes))
    assert tier_bytes(report) == tier_bytes(tt.plan(stack(), **BUDGET))


def test_keeping_all_on_the_gpu_sends_nothing_or_is_refused(rig):
    net, twin = offloaded(stack(8), policy=tt.KeepOnGpu())
    assert_runs_as(net, twin, rig.device)
    assert tier_bytes(report := tt.report(net))[1:] == (0, 0) and report.bytes_sent == 0
    with pytest.raises(tt.BudgetError, match="needs at least 21 MiB"):
        offloaded(stack(), policy=tt.KeepOnGpu())


def test_a_fraction_counts_the_tensor_that_would_pass_it(rig):
    net, _ = offloaded(stack(), gpu=20 * MiB, ram=40 * MiB, policy=tt.OffloadToRam(0.249))
    assert [block.linear.weight._weight.blob.tiers[0] for block in net[3:5]] == [Tier.GPU, Tier.RAM]
    net, _ = offloaded(stack(), gpu=3 * MiB, ram=20 * MiB, policy=tt.OffloadToDisk(0.25))
    assert tt.report(net).ram_bytes == 5 * MiB


def test_hybrid_sends_no_weights_for_a_few_tokens_and_streams_them_for_many(rig):
    net, twin = offloaded(stack(8), ram=32 * MiB, policy=tt.Hybrid(0.25))
    assert {b.linear.weight._weight.blob.tier_bytes(Tier.GPU) for b in net} == {MiB // 4}
    assert_close(net(inputs(2).to(rig.device)), twin(inputs(2)))
    assert tt.report(net).bytes_sent == 0
    assert_close(net(inputs(40).to(rig.device)), twin(inputs(40)))
    assert tt.report(net).bytes_sent >= 6 * MiB


def test_it_stays_on_its_device_and_says_why(rig):
    net, twin = offloaded(nn.Sequential(nn.Linear(WIDTH, WIDTH), stack()))
    before = tier_bytes(tt.report(net))
    assert tier_bytes(tt.report(net.to(rig.device).to(rig.device.type))) == before
    with pytest.raises(tt.TiersError, match=r"computes on .* cannot move to cpu\. Call material"):
        net.cpu()
    assert_runs_as(net, twin, rig.device)


def test_materializing_brings_it_to_ram_without_filling_the_gpu(rig):
    net, twin = offloaded(stack(), "int8", gpu=8 * MiB)
    tt.materialize(net)
    gc.collect()
    assert rig.peak_bytes < 16 * MiB and rig.used_bytes == 0
    assert torch.equal(net(inputs(3)), twin(inputs(3)))


def test_a_module_that_is_on_the_gpu_already_makes_room(rig):
    net = tt.offload(stack().to(rig.device), **BUDGET)
    assert rig.used_bytes < BUDGET["gpu"] and rig.peak_bytes < 22 * MiB
    assert_runs_as(net, stack(), rig.device)


def test_offloading_again_saving_and_loading(rig, tmp_path):
    net, twin = offloaded(stack(), example=inputs(40))
    assert_runs_as(tt.offload(net, gpu=8 * MiB, ram=8 * MiB), twin, rig.device)
    tt.save(net, tmp_path / "saved")
    with torch.device("meta"):
        empty = stack()
    loaded = tt.load(empty, tmp_path / "saved", example=inputs(40), **BUDGET)
    assert all(tier_bytes(tt.report(loaded)))
    assert_runs_as(loaded, twin, rig.device)
    assert_runs_as(tt.offload(net, gpu=0, ram="1GiB"), twin, "cpu")


def test_a_write_reaches_later_passes_on_every_tier_and_spares_a_copy(rig):
    net, twin = offloaded(stack())
    clone, original = copy.deepcopy(net), copy.deepcopy(twin)
    for _ in range(2):
        net(inputs(40).to(rig.device))
        for module in (net, twin):
            for block in module:
                block.linear.weight.mul_(0.5)
    assert_runs_as(net, twin, rig.device)
    assert_runs_as(clone, original, rig.device)


def test_a_write_from_ram_does_not_reach_a_pass_that_is_still_queued(rig):
    net, twin = offloaded(stack(4), policy=tt.OffloadToRam(0), ram=32 * MiB)
    result = net(inputs(40).to(rig.device))
    for block in reversed(net):
        block.linear.weight._weight.blob.write(0, torch.zeros(MiB, dtype=torch.uint8))
    assert_close(result, twin(inputs(40)))
    for block in twin:
        block.linear.weight.zero_()
    assert_runs_as(net, twin, rig.device)


def test_a_table_sends_only_the_rows_that_are_looked_up(rig):
    torch.manual_seed(0)
    table, twin = offloaded(nn.Embedding(40_000, 512), "int8", gpu=72 * MiB, ram=8 * MiB)
    ids = torch.randint(0, 40_000, (3, 50))
    assert torch.equal(table(ids.to(rig.device)).cpu(), twin(ids))
    assert all(tier_bytes(report := tt.report(table))[1:])
    assert report.bytes_sent == 0 and report.bytes_read < 2 * MiB


def test_weights_give_way_to_a_large_batch_and_come_back(rig):
    net, twin = offloaded(stack(), gpu=24 * MiB, ram=32 * MiB)
    planned = tier_bytes(tt.report(net))
    x = inputs(1536).to(rig.device)
    rig.start_bytes += x.nbytes
    assert_close(net(x), twin(inputs(1536)))
    assert tt.report(net).gpu_bytes < planned[0] and tt.report(net).disk_bytes == 0
    assert rig.peak_bytes <= 24 * MiB
    assert_runs_as(net, twin, rig.device)
    assert tier_bytes(tt.report(net)) == planned


def test_work_that_cannot_fit_warns_once_of_the_excess(rig):
    net, _ = offloaded(stack(4))
    with pytest.warns(TiersWarning, match=r"gpu=.* is passed by .* Raise gpu") as caught:
        net(inputs(4096).to(rig.device))
    assert len(caught) == 1


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(32, 256, WIDTH))

    def forward(self, x, chosen):
        return sum(nn.functional.linear(x, self.stack[index]) for index in chosen)


def test_smart_brings_the_experts_in_use_to_the_gpu(rig):
    net, twin = offloaded(Experts(), gpu=6 * MiB)
    handle, x = net.stack._weight.blob, inputs(1)
    step = len(handle.tiers) // 32
    chosen = [handle.tiers[::step].index(tier) for tier in (Tier.RAM, Tier.DISK)]
    for _ in range(40):
        assert_close(net(x.to(rig.device), chosen), twin(x, chosen))
    assert [handle.tiers[index * step] for index in chosen] == [Tier.GPU] * 2
    assert_close(net(x.to(rig.device), range(32)), twin(x, range(32)))
    assert rig.peak_bytes <= 6 * MiB


def test_experts_that_change_places_reuse_their_pinned_ram(machine, rig):
    net, _ = offloaded(Experts(), gpu=6 * MiB, ram=32 * MiB)
    handle, x = net.stack._weight.blob, inputs(9).to(rig.device)
    step = len(handle.tiers) // 32
    chosen = [index for index in range(32) if handle.tiers[index * step] is Tier.RAM][:2]
    calls = machine.pin_calls
    for _ in range(20):
        net(x, chosen)
    assert [handle.tiers[index * step] for index in chosen] == [Tier.GPU] * 2
    assert machine.pin_calls - calls <= 2 * len(chosen) * step


def test_wrong_guesses_stay_within_the_staging(rig):
    net, twin = offloaded(stack(), policy=tt.OffloadToRam(0), ram=64 * MiB)
    resident_bytes, x = rig.used_bytes, inputs(9).to(rig.device)
    order = [7 * step % 20 for step in range(20)]
    results = [net[index](x) for index in order]
    slack_bytes = 30 * x.nbytes
    assert rig.peak_bytes <= resident_bytes + store_of(net).split.staging_bytes + slack_bytes
    for index, result in zip(order, results, strict=True):
        assert_close(result, twin[index](inputs(9)))


def test_ram_is_given_back_at_once_although_copies_from_it_are_queued(machine, rig):
    net, twin = offloaded(stack(4), policy=tt.OffloadToRam(0), ram=32 * MiB)
    result = net(inputs(40).to(rig.device))
    pinned_bytes = machine.pinned_bytes
    store_of(net).settle(0)
    assert machine.pinned_bytes == pinned_bytes - 4 * MiB
    assert_close(result, twin(inputs(40)))


def test_hybrid_gives_back_what_it_sent_ahead_when_it_goes_on_to_decode(rig):
    net, _ = offloaded(stack(8), ram=32 * MiB, policy=tt.Hybrid(0.25))
    resident_bytes = rig.used_bytes
    net(inputs(40).to(rig.device))
    assert rig.used_bytes > resident_bytes
    net(inputs(1).to(rig.device))
    assert rig.used_bytes == resident_bytes


def test_threads_on_streams_of_their_own_share_a_model(rig):
    nets = []
    barrier = threading.Barrier(3, lambda: nets.extend(offloaded(stack(), gpu=20 * MiB)))

    def work(tokens):
        with torch.no_grad(), rig.backend.stream(rig.backend.Stream(rig.device)):
            open_device(rig.device).take_workspace()  # It may be larger than the whole budget.
            barrier.wait()
            return [nets[0](inputs(tokens).to(rig.device)).cpu() for _ in range(2)][-1]

    with ThreadPoolExecutor(3) as threads:
        for tokens, result in zip((1, 2, 12), threads.map(work, (1, 2, 12)), strict=True):
            assert_close(result, nets[1](inputs(tokens)))


def test_a_failed_copy_raises_and_the_next_pass_is_right(machine, rig):
    net, twin = offloaded(stack())
    net(inputs(1).to(rig.device))
    machine.copy_error = "CUDA error: the bus fell over"
    with pytest.raises(RuntimeError, match="the bus fell over"):
        net(inputs(1).to(rig.device))
    machine.copy_error = None
    assert_runs_as(net, twin, rig.device)


def test_deleting_it_gives_back_the_gpu_and_the_pinned_ram(rig):
    pinned_bytes = rig.machine and rig.machine.pinned_bytes
    net, _ = offloaded(stack())
    net(inputs(40).to(rig.device))
    del net
    gc.collect()
    assert rig.used_bytes == 0
    for thread in threading.enumerate():
        if thread.name.startswith("torch_tiers-prefetch"):
            thread.join(5)
    assert pinned_bytes == (rig.machine and rig.machine.pinned_bytes)
