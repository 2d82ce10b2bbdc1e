"""The contract of every `Device`, and of the link that holds memory for its copies."""

import gc
import inspect
import os

import pytest
import torch

from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersWarning
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_base import Device
from torch_tiers.memory.device_cuda import CudaDevice
from torch_tiers.memory.device_link import Arrival, DeviceLink, PinnedPool, pinned


@pytest.fixture(params=[CudaDevice, Device])
def device(request, rig):
    return request.param(rig.device)


def pattern(device, seed=0, nbytes=MiB + 3):
    generator = torch.Generator().manual_seed(seed)
    return pinned(device, nbytes).copy_(torch.randint(0, 255, (nbytes,), generator=generator))


def sent(link, source, **options):
    arrival = Arrival(link, len(source))
    arrival.start(source, **options)
    return arrival


def test_bytes_arrive_for_the_computation(device):
    source, link = pattern(device), DeviceLink(device)
    result = sent(link, source).result()
    assert result.device == device.device and torch.equal((result + 0).cpu(), source)


def test_a_view_of_what_arrived_shares_its_memory(device):
    result = sent(link := DeviceLink(device), pattern(device, nbytes=4096)).result()
    link.drain()
    result[1024:2048].view(torch.float32).fill_(0)
    assert not result[1024:2048].cpu().any() and result[:1024].cpu().any()


def test_a_source_may_be_dropped_as_soon_as_its_copy_is_queued(device):
    link = DeviceLink(device)
    arrivals = [sent(link, pattern(device, seed)) for seed in range(4)]
    for seed, arrival in enumerate(arrivals):
        assert torch.equal(arrival.result().cpu(), pattern(device, seed))


def test_a_staging_buffer_is_not_reused_under_its_copy(device):
    link, pool, results = DeviceLink(device), PinnedPool(device, 8 * MiB), []
    for value in range(8):
        arrival = sent(link, pool.empty(MiB, torch.uint8).fill_(value), counted=True)
        link.limit(2)
        results.append(arrival.result())
    assert [result.cpu().unique().tolist() for result in results] == [[v] for v in range(8)]
    assert pool.peak_bytes <= 3 * MiB


def test_a_copy_that_nobody_takes_harms_nothing_and_leaves_nothing(device, rig):
    link = DeviceLink(device)
    sent(link, pattern(device))
    zeros = torch.zeros(MiB + 3, dtype=torch.uint8, device=device.device)
    del link
    gc.collect()
    assert not zeros.cpu().any()
    del zeros
    assert rig.used_bytes == 0


def test_what_was_computed_goes_down_and_comes_back(device):
    link, target = DeviceLink(device), pinned(device, MiB)
    link.send_down(target, torch.full((MiB,), 3, dtype=torch.uint8, device=device.device) * 2)
    assert sent(link, target).result().cpu().unique().tolist() == [6]
    link.send_down(target, torch.full((MiB,), 7, dtype=torch.uint8, device=device.device))
    link.drain()
    assert target.unique().tolist() == [7]


def test_the_target_of_a_copy_to_ram_may_be_dropped(device, rig):
    link, ones = DeviceLink(device), torch.ones(MiB, dtype=torch.uint8, device=device.device)
    link.send_down(pinned(device, MiB), ones)
    zeros = pinned(device, MiB)
    link.drain()
    assert not zeros.any()


def test_another_stream_may_take_what_this_one_has_sent_for(rig):
    device = CudaDevice(rig.device)
    source, link = pattern(device), DeviceLink(device)
    arrival = sent(link, source)
    with rig.backend.stream(rig.backend.Stream(rig.device)):
        result = arrival.result() + 0
        del arrival
        assert torch.equal(result.cpu(), source)


def test_a_failed_copy_raises(device):
    with pytest.raises(RuntimeError):
        Arrival(DeviceLink(device), 16).start(pattern(device, nbytes=32))


def test_memory_is_counted_and_exhausting_it_raises(device):
    used_bytes = device.used_bytes()
    data = device.allocate(4 * MiB)
    assert device.used_bytes() - used_bytes == data.nbytes == 4 * MiB
    assert device.peak_bytes() >= device.used_bytes()
    with pytest.raises(torch.OutOfMemoryError):
        device.allocate(4 * device.free_bytes())


def test_buffers_made_under_inference_mode_can_be_written_outside_it(device):
    with torch.inference_mode():
        buffers = device.allocate(8), pinned(device, 8)
    assert [buffer.fill_(1).sum().item() for buffer in buffers] == [8, 8]


def test_exactly_the_bytes_asked_for_are_pinned_until_the_last_view_dies(machine, rig):
    before = machine.pinned_bytes
    view = pinned(open_device(rig.device), 2**20 + 1)[5:9]
    assert machine.pinned_bytes - before == 2**20 + 1
    del view
    assert machine.pinned_bytes == before


def test_copies_from_pinned_memory_do_not_block(machine, rig):
    link = DeviceLink(open_device(rig.device))
    sent(link, pattern(link.device)).result()
    assert machine.now == 0 and len(machine.copies) == 1


def test_ram_that_cannot_be_pinned_warns_once_and_still_arrives(machine, rig):
    machine.pin_limit_bytes, link = 0, DeviceLink(open_device(rig.device))
    with pytest.warns(TiersWarning, match=r"refuses to pin .*out of memory") as caught:
        sources = [pattern(link.device, seed) for seed in range(2)]
    assert len(caught) == 1
    assert all(torch.equal((sent(link, each).result() + 0).cpu(), each) for each in sources)


def test_a_forked_child_gets_no_copy_of_pinned_ram_and_leaves_the_driver_alone(machine, rig):
    buffer = pinned(open_device(rig.device), 4096).fill_(1)
    before = machine.pinned_bytes
    if (pid := os.fork()) == 0:
        first = int(buffer[0])
        del buffer
        os._exit(first or machine.pinned_bytes != before)
    assert os.waitpid(pid, 0)[1] == 0 and buffer[0] == 1


def test_the_simulation_sees_a_missing_wait_and_a_mixed_op(machine, rig):
    device = open_device(rig.device)
    source, target = pattern(device), device.allocate(MiB + 3)
    done = device.copy(target, source, device.record())
    assert (target + 0)[:8].cpu().tolist() == [255] * 8
    assert "an op did not wait for the copy of its operand" in machine.faults
    done.synchronize()
    machine.faults.clear()
    with pytest.raises(RuntimeError, match="same device"):
        target + source


def test_the_simulation_offers_only_what_torch_cuda_has(machine, rig):
    from simulated_gpu import CUDA_FUNCTIONS, Event, Stream

    for ours, theirs in ((Stream, torch.cuda.Stream), (Event, torch.cuda.Event)):
        names = {name for name in vars(ours) if not name.startswith("_")} - {"book"}
        assert names <= set(dir(theirs))
    for name, function in CUDA_FUNCTIONS.items():
        theirs = list(inspect.signature(getattr(torch.cuda, name)).parameters)
        ours = list(inspect.signature(function).parameters)
        assert ours == theirs[: len(ours)], name
    assert isinstance(open_device(rig.device), CudaDevice)
