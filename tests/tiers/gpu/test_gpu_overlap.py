"""In simulated time, a pass takes little longer than its slowest stage."""

import pytest
import torch
from gpu_subjects import store_of
from torch import nn

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.tiers.runtime import read_queue

PASSES = 2


class Disk:
    """Stands in for the threads that read. It serves one read after another at a fixed rate."""

    def __init__(self, machine):
        self.machine, self.bytes_per_s, self.free_at, self.busy_s = machine, 1e9, 0.0, 0.0

    def submit(self, run):
        data = run()
        self.busy_s += data.nbytes / self.bytes_per_s
        self.free_at = max(self.free_at, self.machine.now) + data.nbytes / self.bytes_per_s
        return Reading(self.machine, data, self.free_at)


class Reading:
    def __init__(self, machine, data, ends_at):
        self.machine, self.data, self.ends_at = machine, data, ends_at

    def done(self):
        return self.ends_at <= self.machine.now

    def result(self):
        self.machine.advance(self.ends_at)
        return self.data

    def add_done_callback(self, callback):
        callback(self)

    def exception(self):
        return None

    def cancel(self):
        return False


def layers():
    """Sizes in the proportions of a decoder's, which are not all alike."""
    sizes = [(512, 512), (512, 128), (128, 512), (512, 1408), (1408, 512)] * 20
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)).requires_grad_(False)


@pytest.mark.parametrize("ram_mib", [48, 256], ids=["with disk", "without"])
def test_a_pass_takes_little_longer_than_its_slowest_stage(machine, rig, monkeypatch, ram_mib):
    disk = Disk(machine)
    monkeypatch.setattr(read_queue, "ThreadPoolExecutor", lambda *_: disk)
    net = tt.offload(layers(), gpu=64 * MiB, ram=ram_mib * MiB)
    report, x = tt.report(net), torch.ones(1, 512).to(rig.device)
    assert bool(report.disk_bytes) == (ram_mib == 48) and report.gpu_bytes and report.ram_bytes
    # Each stage is the slowest in turn, and then all are equal, which is hardest to overlap.
    for compute_s, bus_s, disk_s in [(1, 0.5, 0.5), (0.5, 1, 0.5), (0.5, 0.5, 1), (1, 1, 1)]:
        machine.product_bytes_per_s = report.weight_bytes / compute_s
        machine.bus_bytes_per_s = (report.ram_bytes + report.disk_bytes) / bus_s
        disk.bytes_per_s = report.disk_bytes / disk_s
        slowest_s = max(compute_s, bus_s, disk_s * bool(report.disk_bytes))
        net(x).cpu()
        start_s, read_bytes, busy_s = machine.now, tt.report(net).bytes_read, disk.busy_s
        for _ in range(PASSES):
            net(x).cpu()
        ratio = (machine.now - start_s) / PASSES / slowest_s
        print(f"compute {compute_s}, bus {bus_s}, disk {disk_s}: {ratio:.3f} times the slowest")
        assert 0.95 <= ratio <= 1.15
        # Every read went through the simulated disk.
        read_bytes = tt.report(net).bytes_read - read_bytes
        assert read_bytes == pytest.approx((disk.busy_s - busy_s) * disk.bytes_per_s)
    store = store_of(net)
    assert store.pool.peak_bytes <= store.split.staging_bytes
