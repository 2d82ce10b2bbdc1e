import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from twins import mlp, to_disk

import torch_tiers as tt
from torch_tiers.storage import Extent


def streamed():
    return tt.offload(tt.quantize(mlp(width=1024, layers=6), "int8"), ram="4MiB")


def test_four_threads_equal_serial_runs_while_weights_move():
    net = streamed().requires_grad_(False)
    store = net[0].weight._weight.blob.store
    inputs = [torch.randn(1 + i % 5, 1024) for i in range(40)]
    expected = list(map(net, inputs))
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(net, x) for x in inputs]
        for ram_bytes in itertools.cycle((0, 7 << 20, 2 << 20)):
            store.settle(ram_bytes)
            if futures[-1].done():
                break
    assert all(torch.equal(f.result(), y) for f, y in zip(futures, expected, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_run_the_model_and_exit():
    net, x = streamed().requires_grad_(False), torch.randn(2, 1024)
    expected = net(x)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (in_worker,) = DataLoader([x], collate_fn=lambda batch: net(batch[0]), **options)
    torch.testing.assert_close(in_worker, expected, atol=1e-3, rtol=1e-2)
    assert torch.equal(net(x), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_never_sees_what_its_parent_writes_to_scratch_later():
    plain, net = mlp().requires_grad_(False), to_disk(mlp().requires_grad_(False))
    forks = multiprocessing.get_context("fork")
    turns = forks.Barrier(2, timeout=60)

    def work():
        torch.set_num_threads(1)
        turns.wait()
        assert torch.equal(net[2].weight.dequantize(), plain[2].weight)
        with pytest.raises(tt.StorageError, match="forked from one that has since changed"):
            net(torch.ones(128))

    (child := forks.Process(target=work)).start()
    net[0].weight.mul_(2)
    turns.wait()
    child.join()
    assert child.exitcode == 0
    assert torch.equal(net[0].weight.dequantize(), 2 * plain[0].weight)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_forward_that_fails_loses_no_buffer(failure):
    net, x = streamed().requires_grad_(False), torch.randn(2, 1024)
    expected = net(x)

    def fail(*arguments):
        raise failure

    for _ in range(20):
        with net[4].register_forward_hook(fail), pytest.raises(failure):
            net(x)
    assert torch.equal(net(x), expected)
    tt.empty_cache()
    store = net[0].weight._weight.blob.store
    assert store.pool.live_bytes == 0 and store.pool.peak_bytes <= store.split.staging_bytes


def test_a_read_that_fails_in_the_background_raises_and_can_be_retried(monkeypatch):
    net, x = to_disk(mlp()), torch.randn(2, 128)
    expected = net(x)
    tt.empty_cache()
    read, calls = Extent.read, itertools.count()

    def failing(*arguments):
        if next(calls) >= 1:
            raise tt.StorageError("unplugged")
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(tt.StorageError, match="unplugged"):
        patch.setattr(Extent, "read", failing)
        net(x)
    tt.empty_cache()
    assert torch.equal(net(x), expected)


def test_same_shaped_models_share_a_folder(tmp_path):
    nets = [to_disk(mlp(seed=seed), offload_folder=tmp_path) for seed in (0, 1)]
    x = torch.randn(2, 128)
    for seed, net in enumerate(nets):
        torch.testing.assert_close(net(x), mlp(seed=seed)(x))


def test_reads_follow_the_order_of_use_and_not_of_structure():
    class Shuffled(nn.ModuleList):
        def forward(self, x):
            for index in (3, 0, 7, 5, 1, 9, 0, 8, 2):
                x = self[index](x)
            return x

    net = to_disk(Shuffled(nn.Linear(64, 64, bias=False) for _ in range(24)).requires_grad_(False))
    x, layer_bytes = torch.randn(1, 64), 64 * 64 * 4
    for _ in range(3):
        net(x)
    before = tt.report(net).bytes_read
    for _ in range(20):
        net(x)
    # The ring's depth is the slack: it has read that far into the pass to come.
    assert abs(tt.report(net).bytes_read - before - 20 * 9 * layer_bytes) <= 8 * layer_bytes
    (ahead,) = net[0].weight._weight.blob.store.read_queue._ahead.values()
    assert len(ahead) >= 4
