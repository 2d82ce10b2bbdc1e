import sys

import pytest
import torch
from torch import nn
from training_subjects import stack

from torch_tiers.training import RecomputeAll, training_step

# Five calls in groups of three, so that the second group is ended by `flush`.
BATCHES = torch.randn(5, 2, 8, 16, generator=torch.Generator().manual_seed(0))


def train(model, batches):
    options = {"accumulate": 3, "checkpoint": RecomputeAll(), "autocast": False, "pool": False}

    @training_step(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
    def step(x):
        return model(x).square().mean()

    for x in batches:
        step(x)
    step.flush()
    return [weight.detach() for weight in model.parameters()]


def run_rank(rank, folder):
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    weights = train(nn.parallel.DistributedDataParallel(stack(2)), BATCHES[:, rank])
    torch.save(weights, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_as_one_process_with_the_doubled_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = train(stack(2), BATCHES)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
