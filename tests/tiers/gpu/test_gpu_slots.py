"""Streamed chunks land in fixed slots, ahead of their use and never under it."""

import pytest
import torch
from gpu_subjects import assert_close, inputs, offloaded, stack, store_of
from test_gpu_overlap import Disk, layers

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.quant.holds import Hold
from torch_tiers.tiers.runtime import read_queue
from torch_tiers.tiers.runtime.gpu_slots import Loads, Slots


class Stream:
    """All chunks of a module's matrices, as the runner holds them."""

    def __init__(self, net):
        weights = [p._weight for p in net.parameters() if p.ndim == 2]
        self.hold, loads = Hold(), Loads(weights[0].blob.copy_queue)
        chunks = [
            (index, offset, found if isinstance(found, torch.Tensor) else loads.add(found))
            for index, weight in enumerate(weights)
            for offset, found in weight.blob.chunks()
        ]
        self.hold.memory.append((Slots.lent_to(self.hold, loads), chunks))

    def __iter__(self):
        ((slots, chunks),) = self.hold.memory
        for index, offset, found in chunks:
            if isinstance(found, torch.Tensor):
                yield index, offset, found
                continue
            if not found.start:
                slots.turn_to(found.load)
            yield index, offset, slots.memory_of(found)


def checked_pass(stream, twin, most=None):
    """The address of each chunk. Nothing waits for the device before the end."""
    wanted = [p.detach().view(-1).view(torch.uint8) for p in twin.parameters() if p.ndim == 2]
    found = []
    for index, offset, data in stream:
        found.append((data.clone(), wanted[index][offset : offset + len(data)], data.data_ptr()))
        if len(found) == most:
            break
    assert all(copy.cpu().equal(own) for copy, own, _ in found)
    return [address for *_, address in found]


def test_each_pass_finds_its_chunks_at_the_same_addresses(rig):
    net, twin = offloaded(stack())
    report, before = tt.report(net), rig.used_bytes
    stream = Stream(net)
    assert report.ram_bytes and report.disk_bytes
    assert 0 < rig.used_bytes - before <= store_of(net).split.staging_bytes
    addresses = checked_pass(stream, twin)
    assert checked_pass(stream, twin) == addresses
    checked_pass(stream, twin, len(addresses) // 2)  # As after Ctrl-C, or without the head.
    assert checked_pass(stream, twin) == addresses
    streamed_bytes = report.ram_bytes + report.disk_bytes
    assert 3 * streamed_bytes < tt.report(net).bytes_sent < 4.5 * streamed_bytes


def test_the_ring_takes_its_room_back(rig):
    net, twin = offloaded(stack())
    used_bytes, stream = rig.used_bytes, Stream(net)
    checked_pass(stream, twin)
    assert_close(net(inputs(2).to(rig.device)), twin(inputs(2)))
    assert stream.hold.memory is None
    stream = Stream(net)
    assert rig.used_bytes - used_bytes <= store_of(net).split.staging_bytes
    checked_pass(stream, twin)
    tt.empty_cache()
    assert stream.hold.memory is None and rig.used_bytes <= used_bytes


def test_a_write_or_a_move_lets_go_of_the_slots(rig):
    net, twin = offloaded(stack())
    stream = Stream(net)
    checked_pass(stream, twin)
    index = next(i for i, b in enumerate(net) if b.linear.weight._weight.blob.resident is None)
    blob, zeros = net[index].linear.weight._weight.blob, torch.zeros(2048, dtype=torch.uint8)
    blob.write(0, zeros.to(rig.device))
    twin[index].linear.weight.data[0] = 0
    assert stream.hold.memory is None
    checked_pass(stream := Stream(net), twin)
    bystander = Hold()
    store_of(net).settle(0)  # What is in RAM leaves, and nothing that is whole on the GPU.
    assert bystander.memory is None
    checked_pass(Stream(net), twin)


@pytest.mark.parametrize("ram_mib", [48, 256], ids=["with disk", "without"])
def test_a_pass_over_slots_takes_as_long_as_its_slowest_stage(machine, rig, monkeypatch, ram_mib):
    disk = Disk(machine)
    monkeypatch.setattr(read_queue, "ThreadPoolExecutor", lambda *_: disk)
    net = tt.offload(layers(), gpu=64 * MiB, ram=ram_mib * MiB)
    report, stream, x = tt.report(net), Stream(net), torch.ones(1, 128).to(rig.device)

    def run():
        return [x @ data.view(torch.float32).view(128, -1) for *_, data in stream][-1].cpu()

    for compute_s, bus_s, disk_s in [(1, 0.5, 0.5), (0.5, 1, 0.5), (0.5, 0.5, 1), (1, 1, 1)]:
        machine.product_bytes_per_s = report.weight_bytes / compute_s
        machine.bus_bytes_per_s = (report.ram_bytes + report.disk_bytes) / bus_s
        disk.bytes_per_s = report.disk_bytes / disk_s
        run()
        start_s = machine.now
        run()
        ratio = (machine.now - start_s) / max(compute_s, bus_s, disk_s * bool(report.disk_bytes))
        print(f"compute {compute_s}, bus {bus_s}, disk {disk_s}: {ratio:.3f} times the slowest")
        assert 0.95 <= ratio <= 1.15
    assert store_of(net).pool.peak_bytes <= store_of(net).split.staging_bytes
