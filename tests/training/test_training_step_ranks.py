import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training_subjects import stack

import torch_tiers as tt
from torch_tiers.training import RecomputeAll, training_step

pytestmark = pytest.mark.slow

# Five calls in groups of three, so that the second group is ended by `flush`.
BATCHES = torch.randn(5, 2, 8, 16, generator=torch.Generator().manual_seed(0))


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1)


def adamw(weights):
    return tt.AdamW(weights, eps=1e-3)


def on_disk(module, folder):
    return tt.offload(module, ram="1GiB", policy=tt.OffloadToDisk(0), offload_folder=folder)


CASES = {
    "plain": (sgd, lambda model, _: DistributedDataParallel(model)),
    "compiled": (
        sgd,
        lambda model, _: torch.compile(DistributedDataParallel(model), backend="eager"),
    ),
    "offloaded": (adamw, lambda model, folder: DistributedDataParallel(on_disk(model, folder))),
}


def train(model, optimizer, batches):
    options = {"accumulate": 3, "checkpoint": RecomputeAll(), "autocast": False, "pool": False}

    @training_step(model, optimizer(model.parameters()), **options)
    def step(x):
        return model(x).square().mean()

    for x in batches:
        step(x)
    step.flush()
    return [weight.detach() + 0 for weight in model.parameters()]


@torch.no_grad()
def after_collectives(rank, folder):
    weight, found = on_disk(nn.Linear(64, 64), folder).weight, []
    for collective in (
        torch.distributed.all_reduce,
        lambda tensor: torch.distributed.broadcast(tensor, 1, async_op=True).wait(),
        lambda tensor: torch.distributed.all_gather(list(tensor.chunk(2)), tensor[:32] * 3),
    ):
        collective(weight.fill_(rank + 1))
        found.append(weight.unique().tolist())
    with pytest.raises(tt.TiersError, match="Receive a plain tensor"):
        torch.distributed.recv(weight, 1 - rank)
    return found


def run_rank(rank, folder):
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    found = {"collectives": after_collectives(rank, folder)}
    for name, (optimizer, wrap) in CASES.items():
        found[name] = train(wrap(stack(2), folder), optimizer, BATCHES[:, rank])
    torch.save(found, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_one_process_with_the_doubled_batch(ranks, case):
    expected = train(stack(2), CASES[case][0], BATCHES)
    for found in ranks:
        torch.testing.assert_close(found[case], expected)


def test_collectives_write_to_offloaded_tensors(ranks):
    assert [found["collectives"] for found in ranks] == [[[3], [2], [3, 6]]] * 2
