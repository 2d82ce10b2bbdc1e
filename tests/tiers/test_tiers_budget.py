"""The budget holds while weights move. Measured scenarios have a process of their own."""

import sys

import pytest
import torch
import torch.nn.functional as F
from scenarios import scenario
from torch import nn

import torch_tiers as tt

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="resets the peak through /proc")


@on_linux
def test_a_large_weight_gives_way_in_part_without_a_second_copy_of_it():
    peak, resident, same = scenario("""
net, x = mlp(width=4096, layers=2), torch.randn(640, 4096)
expected = net(x[:1])
tt.offload(net, ram="160MiB", example=x[:1])
hardware.restart_peak()
net(x)
found = [added(), tt.report(net).ram_bytes / 2**20]
print(json.dumps([*found, torch.allclose(net(x[:1]), expected, atol=1e-5)]))
""")
    assert peak <= 160 + 10 and resident < 128 and same  # The input is the caller's.


@on_linux
@pytest.mark.slow
def test_the_weights_that_a_load_replaces_hide_no_later_growth(tmp_path):
    peak = scenario(f"""
net, x = mlp(width=1024, layers=24), torch.randn(4096, 1024)
tt.save(net, {str(tmp_path)!r})
tt.load(net, {str(tmp_path)!r}, ram="112MiB", example=x[:1])
hardware.restart_peak()
kept = torch.ones(1 << 17)  # So that memory has not shrunk since the load.
net(x)
print(added())
""")
    assert peak <= 112 + 16  # The input is the caller's.


@on_linux
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
@pytest.mark.slow
def test_a_large_buffer_is_loaded_without_a_second_copy_of_it(dtype, tmp_path):
    net = nn.Module()
    net.table = nn.Buffer(torch.arange(10 << 20, dtype=dtype))
    tt.save(net, tmp_path)
    peak, same = scenario(f"""
net = torch.nn.Module()
net.table = torch.nn.Buffer(torch.empty(10 << 20, dtype={dtype}, device="meta"))
tt.load(net, {str(tmp_path)!r}, ram="64MiB")
print(json.dumps([added(), torch.equal(net.table, torch.arange(10 << 20, dtype={dtype}))]))
""")
    assert peak <= 64 and same


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacks = nn.ParameterList(torch.randn(4, 256, 256) / 16 for _ in range(12))

    def forward(self, x):
        for stack in self.stacks:
            x = F.linear(x, stack[0]) + F.linear(x, stack[1])
        return x


@torch.no_grad()
def test_experts_follow_their_use_within_the_disk_that_the_plan_names():
    net, x = Routed(), torch.randn(1, 256)
    expected, plan = net(x), tt.plan(net, ram="14MiB")
    assert 0 < plan.file_bytes < plan.weight_bytes
    tt.offload(net, ram="14MiB", disk=plan.file_bytes)
    for _ in range(40):
        assert torch.allclose(net(x), expected, atol=1e-2)
    read_bytes = tt.report(net).bytes_read
    net(x)
    assert tt.report(net).bytes_read == read_bytes > 0


def test_materializing_ends_the_budget_and_so_does_not_pass_it(recwarn):
    net = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))
    tt.offload(tt.quantize(net, "int8"), ram="16MiB")(torch.ones(2048))
    assert type(tt.materialize(net)[3].weight) is torch.nn.Parameter
    assert not recwarn.list


@on_linux
def test_unpacked_filters_take_only_what_is_spare_and_give_way_to_a_larger_pass():
    peak, counts, disk_bytes = scenario("""
layers = (tt.quantize(torch.nn.Conv2d(256, 256, 3, padding=1), "int8") for _ in range(60))
net, x = torch.nn.Sequential(*layers), torch.randn(1, 256, 4, 4)
tt.offload(net, ram="128MiB", example=x)
hardware.restart_peak()
counts = []
for each in x, x, x, torch.randn(1, 256, 48, 48), x, x:
    before = tt.report(net).fallbacks.get("convolution", 0)
    net(each)
    counts.append(tt.report(net).fallbacks["convolution"] - before)
print(json.dumps([added(), counts, tt.report(net).disk_bytes]))
""")
    assert peak <= 128 and not disk_bytes
    assert counts[3] == 60 and 30 < counts[2] < 60 and 30 < counts[5] < 60


def test_the_copies_that_a_pickle_takes_are_the_callers(tmp_path):
    net = tt.offload(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(20))), ram="24MiB")
    before = tt.report(net)
    torch.save(net.state_dict(), tmp_path / "state.pt")  # A warning would fail it.
    assert (tt.report(net).peak_bytes, tt.report(net).ram_bytes) == (
        before.peak_bytes,
        before.ram_bytes,
    )
