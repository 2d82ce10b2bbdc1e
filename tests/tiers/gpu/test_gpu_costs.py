"""What a product costs beside its arithmetic: launches, waits for the device, and Python."""

import sys

import pytest
import torch
import torch.nn.functional as F
from gpu_subjects import NF4, assert_close, inputs, offloaded, stack
from torch import nn

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.quant import codecs
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle


def zeros(format, rows, cols, dtype, device):
    layout = Layout.of((rows, cols), codecs.STORED_FORMATS[format])
    data = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
    blob = MemoryBlob(data, layout.panel_bytes)
    return wrap(Weight(layout, blob, Record("zeros", 0), fixed=True), dtype)


def counted(machine, name, work):
    before = getattr(machine, name)
    work()
    return getattr(machine, name) - before


@pytest.mark.parametrize("format", ["q4_k", "bf16", NF4])
def test_launches_do_not_grow_with_the_weight(machine, rig, format):
    def launches(rows):
        weight = zeros(format, rows, 1024, torch.float32, rig.device)
        x, gradient = (torch.ones(65, size, device=rig.device) for size in (1024, rows))
        products = lambda: (F.linear(x[:1], weight), F.linear(x, weight), gradient @ weight)  # noqa: E731
        products()
        return counted(machine, "launches", products)

    assert launches(32) == launches(4608)


def test_64_tokens_take_a_rounding_and_a_product_and_a_lookup_no_wait(machine, rig):
    weight = zeros("iq4_xs", 64, 256, torch.float16, rig.device)
    x, ids = torch.ones(64, 256, device=rig.device).half(), torch.arange(3, device=rig.device)
    assert counted(machine, "launches", lambda: F.linear(x, weight)) == 2
    assert counted(machine, "waits", lambda: F.embedding(ids, weight)) == 0
    for wrong in (ids + 62, ids - 1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            F.embedding(wrong, weight)


def test_a_table_in_ram_takes_one_wait_each_way(machine, rig):
    table, _ = offloaded(nn.Embedding(512, 512), "q4", policy=tt.OffloadToRam(0))
    ids = torch.arange(3, device=rig.device)
    assert counted(machine, "waits", lambda: table(ids)) == 2


def test_hybrid_waits_once_a_product(machine, rig):
    net, _ = offloaded(stack(4), "int8", policy=tt.Hybrid(0.5))
    x = inputs(1).to(rig.device)
    with torch.no_grad():
        assert counted(machine, "waits", lambda: net(x)) == 4


def test_backward_in_float16_unpacks_to_float16(rig):
    weight = zeros("q4", 2048, 1024, torch.float16, rig.device)
    x = torch.ones(16, 1024, device=rig.device).half().requires_grad_()
    out = F.linear(x, weight)
    rig.watch()
    out.sum().backward()
    assert 4 * MiB < rig.peak_bytes < 5 * MiB


def test_the_short_way_of_a_resident_product_refuses_what_torch_refuses(rig):
    net, twin = offloaded(nn.Linear(512, 512), "q4")
    x = inputs(1).to(rig.device)
    with torch.no_grad():
        for _ in range(2):
            assert_close(net(x), twin(inputs(1)))
            assert_close(F.linear(x, net.weight[16:]), F.linear(inputs(1), twin.weight[16:]))
        for wrong in ((x[:, 1:], net.weight), (x.half(), net.weight), (x, net.weight, x[0, 1:])):
            with pytest.raises(RuntimeError):
                F.linear(*wrong)
        if rig.machine is None:  # The simulation has no autocast.
            with torch.autocast(rig.device.type, torch.float16):
                assert net(x).dtype == torch.float16
    assert net(x.requires_grad_()).requires_grad


def test_the_way_ahead_is_not_worked_out_again_for_each_chunk(machine, rig):
    net, _ = offloaded(stack(96, 256), gpu=64 * MiB, ram=64 * MiB, policy=tt.OffloadToRam(0))
    x, calls = inputs(1, 256).to(rig.device), []
    with torch.no_grad():
        net(x)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        net(x)
        sys.setprofile(None)
    assert 96 <= calls.count(GpuHandle._locate.__code__) < 3 * 96


@pytest.mark.parametrize("format", ["q5_k", "mxfp4"])
def test_plain_torch_gives_the_same_products_and_lookups(rig, format, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "reference")
    net, twin = offloaded(stack(2), format)
    ids = torch.tensor([5, 0, 511])
    assert_close(F.embedding(ids.to(rig.device), net[0].linear.weight), twin[0].linear.weight[ids])
    for tokens in (1, 12):
        assert_close(net(inputs(tokens).to(rig.device)), twin(inputs(tokens)))
    assert tt.report(net).kernel == "reference"


def test_a_cuda_graph_may_not_capture_an_offloaded_model(machine, rig):
    net, _ = offloaded(stack(1))
    machine.is_capturing = True
    with pytest.raises(TiersError, match="cannot be captured in a CUDA graph"):
        net(inputs(1).to(rig.device))


def test_the_compiler_keeps_our_ops_out_of_cuda_graphs(rig):
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    ops = torch.ops.torch_tiers
    for op in (ops.linear, ops.gather, ops.unpack):
        graph = torch.fx.Graph()
        graph.output(node := graph.call_function(op.default))
        assert get_first_incompatible_cudagraph_node(torch.fx.GraphModule({}, graph)) is node
