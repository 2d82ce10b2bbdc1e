"""Under `training_step`, a stock optimizer keeps its state on the tiers and its own results."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn, optim

import torch_tiers as tt
from torch_tiers.quant.tensor import weight_of

BATCHES = torch.randn(4, 8, 64, generator=torch.Generator().manual_seed(0))
OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "plain SGD": lambda weights: optim.SGD(weights, 0.1),
    "fused AdamW": lambda weights: optim.AdamW(weights, amsgrad=True, fused=True),
    "Muon": lambda weights: optim.Muon([weight for weight in weights if weight.ndim == 2]),
    "transformers' Adafactor": lambda weights: transformers.Adafactor(weights, beta1=0.9),
    **{
        name: getattr(optim, name)
        for name in "Adafactor Adam Adamax NAdam RAdam RMSprop Rprop ASGD Adagrad Adadelta".split()  # noqa: SIM905
    },
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 64))


@pytest.fixture
def in_chunks(tmp_path):
    """On disk, with each matrix in several chunks."""
    policy = tt.OffloadToDisk(0)
    return lambda net, **more: tt.offload(
        net, ram="4MiB", policy=policy, offload_folder=tmp_path, **more
    )


def stepper(model, optimizer, **options):
    # This loss has the same gradient however the products are cut up.
    def loss(batch):
        return sum((weight * batch[0, 0]).sin().sum() for weight in model.parameters())

    return tt.training_step(model, optimizer, autocast=False, pool=False, **options)(loss)


def trained(model, make, **options):
    optimizer = make(list(model.parameters()))
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if options else None
    step = stepper(model, optimizer, scheduler=scheduler, **options)
    for batch in BATCHES:
        step(batch)
    return optimizer


def as_saved(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    return torch.load(io.BytesIO(file.getvalue()))


def numbers(model, optimizer):
    saved = as_saved(model, optimizer)
    return saved["model"], saved["optimizer"]["state"]


# The budget is small so that the chunks are, and this process's own memory is far above it.
pytestmark = pytest.mark.filterwarnings("ignore::torch_tiers.TiersWarning")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_are_those_of_a_run_in_memory(in_chunks, name):
    plain, model = network(), in_chunks(network())
    assert len(weight_of(model[0].weight).blob.cuts) > 2
    expected, optimizer = trained(plain, OPTIMIZERS[name]), trained(model, OPTIMIZERS[name])
    torch.testing.assert_close(numbers(model, optimizer), numbers(plain, expected))
    state = optimizer.state.get(model[0].weight, {}).values()
    large = [each for each in state if torch.is_tensor(each) and each.numel() > 2048]
    assert all(weight_of(each).blob.resident is None for each in large)


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_accumulation_clipping_and_a_schedule_apply(offload, name):
    plain, model, options = network(), offload(network()), {"accumulate": 2, "max_grad_norm": 1.0}
    expected = numbers(plain, trained(plain, OPTIMIZERS[name], **options))
    found = numbers(model, trained(model, OPTIMIZERS[name], **options))
    # Muon rounds to bfloat16, which magnifies the last bit of a norm.
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 if name == "SGD" else 1e-4)


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adafactor", "Muon"])
def test_a_resumed_run_has_the_same_bits(in_chunks, name, loads_first):
    whole, model = in_chunks(network()), in_chunks(network())
    optimizer = trained(whole, OPTIMIZERS[name])
    saved, kept = as_saved(whole, optimizer), copy.deepcopy(optimizer.state_dict())
    stepper(whole, optimizer)(BATCHES[0])
    assert all(
        torch.equal(kept["state"][key][entry], value)
        for key, state in saved["optimizer"]["state"].items()
        for entry, value in state.items()
    )
    model.load_state_dict(saved["model"])
    resumed = OPTIMIZERS[name](list(model.parameters()))
    step = None if loads_first else stepper(model, resumed)
    resumed.load_state_dict(saved["optimizer"])
    step = step or stepper(model, resumed)
    if name != "Adafactor":
        assert weight_of(resumed.state[model[0].weight]["momentum_buffer"])
    step(BATCHES[0])
    torch.testing.assert_close(numbers(model, resumed), numbers(whole, optimizer), rtol=0, atol=0)


def test_hooks_run_once_and_the_first_see_every_gradient(in_chunks):
    model, seen = in_chunks(network()), []
    optimizer = OPTIMIZERS["SGD"](model.parameters())
    step = stepper(model, optimizer)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model[0].weight.grad is not None))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    step(BATCHES[0])
    assert seen == [True, "after"]


def test_a_disk_without_room_for_the_state_changes_nothing(in_chunks):
    model = in_chunks(network(), disk="2900KiB")
    optimizer = OPTIMIZERS["SGD"](model.parameters())
    with pytest.raises(tt.BudgetError):
        stepper(model, optimizer)(BATCHES[0])
    assert not optimizer.state
    torch.testing.assert_close(as_saved(model, optimizer)["model"], network().state_dict())


def test_a_subclass_sees_all_its_weights_at_once(in_chunks):
    class Counting(optim.SGD):
        def step(self):
            seen.append(sum(p.grad is not None for p in self.param_groups[0]["params"]))

    model, seen = in_chunks(network()), []
    stepper(model, Counting(model.parameters()))(BATCHES[0])
    assert seen == [4]
    assert not tt.report(model).notes["training_step"]["state_follows_weights"]
