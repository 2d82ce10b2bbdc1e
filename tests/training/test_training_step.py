import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from training_subjects import (
    assert_identical,
    count_calls,
    language_model,
    stack,
    tokens,
    with_lora,
)

from torch_tiers._base.notes import notes, read_notes
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.memory.allocator import caching_allocator
from torch_tiers.memory.allocator.cpu import CpuAllocator
from torch_tiers.training import EveryN, RecomputeAll, checkpoint, training_step

BATCHES = torch.randn(6, 8, 16, generator=torch.Generator().manual_seed(0))
PLAIN = {"autocast": False, "pool": False}
needs_shim = pytest.mark.skipif(sys.platform != "linux", reason="the shim needs Linux")


@pytest.fixture(scope="module", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TIERS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def loss_of(model, x):
    return model(x).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def make_step(model, optimizer, **options):
    return training_step(model, optimizer, **PLAIN | options)(lambda x: loss_of(model, x))


def stepped_once(x):
    model = stack(2)
    loss_of(model, x).backward()
    sgd(model).step()
    return model.state_dict()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
def test_it_trains_as_the_loop_that_one_would_write(kind):
    def parts():
        model = stack(2, dropout=0.2)
        optimizer = kind(model.parameters(), lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    plain, optimizer, scheduler = parts()
    expected = []
    for index, x in enumerate(BATCHES):
        expected.append(loss_of(plain, x))
        (expected[-1] / 2).backward()
        if index % 2:
            assert nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    model, optimizer, scheduler = parts()
    options = {"accumulate": 2, "max_grad_norm": 0.1, "checkpoint": RecomputeAll()}
    step = make_step(model, optimizer, scheduler=scheduler, **options)
    calls = count_calls([model[0].up])
    losses = [step(x) for x in BATCHES]
    torch.testing.assert_close((losses, model.state_dict()), (expected, plain.state_dict()))
    assert not any(loss.requires_grad for loss in losses)
    assert calls == [12]
    note = read_notes(model)["training_step"]
    assert json.loads(json.dumps(note)) == note
    assert (note["calls"], note["steps"], note["skipped_steps"]) == (6, 3, 0)
    assert note["seconds"] > note["last_call_seconds"] > 0
    assert note["peak_bytes"] > MiB


def test_flush_steps_on_the_mean_of_an_unfinished_group():
    model = stack(2)
    step = make_step(model, sgd(model), accumulate=4)
    for x in BATCHES[:3]:
        step(x)
    assert_identical(model.state_dict(), stack(2).state_dict())
    step.flush()
    step.flush()
    torch.testing.assert_close(model.state_dict(), stepped_once(BATCHES[:3]))


def test_an_optimizer_that_needs_a_closure_gets_one():
    def closure():
        optimizer.zero_grad()
        loss = loss_of(plain, BATCHES[:2].double())
        loss.backward()
        return loss

    plain, model = stack(1).double(), stack(1).double()
    optimizer = torch.optim.LBFGS(plain.parameters(), max_iter=3)
    optimizer.step(closure)
    step = make_step(model, torch.optim.LBFGS(model.parameters(), max_iter=3), accumulate=2)
    for x in BATCHES[:2]:
        step(x.double())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_sparse_gradients_are_clipped():
    model = nn.Embedding(4, 4, sparse=True)
    before = model.weight.detach().clone()
    make_step(model, sgd(model), max_grad_norm=0.01)(torch.tensor([1, 1, 2]))
    assert (model.weight - before).norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


class SelfClipping(torch.optim.SGD):
    max_grad_norm = None
    step_was_skipped = False

    def unscale_(self, factor):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= factor


def test_an_optimizer_that_clips_for_itself_is_left_to():
    model = stack(2)
    optimizer = SelfClipping(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = make_step(model, optimizer, accumulate=2, max_grad_norm=1e-6, scheduler=scheduler)
    step(BATCHES[0])
    step.flush()
    assert optimizer.max_grad_norm == 1e-6
    torch.testing.assert_close(model.state_dict(), stepped_once(BATCHES[0]))
    optimizer.step_was_skipped = True
    step(BATCHES[0])
    step.flush()
    assert scheduler.last_epoch == read_notes(model)["training_step"]["skipped_steps"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_runs_the_forward_pass_in_half_precision(dtype):
    model, seen = stack(2), []
    model[0].up.register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    make_step(model, sgd(model), autocast=dtype)(BATCHES[0])
    assert seen == [dtype]
    torch.testing.assert_close(model.state_dict(), stepped_once(BATCHES[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_by_default_a_model_that_is_not_fp32_keeps_its_precision(dtype):
    model = stack(1).to(dtype)
    assert make_step(model, sgd(model), autocast=True)(BATCHES[0].to(dtype)).dtype is dtype


@pytest.mark.parametrize("kind", [torch.optim.SGD, SelfClipping])
def test_loss_scaling_keeps_a_gradient_that_float16_would_round_to_zero(kind):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    decorate = training_step(model, kind(model.parameters(), 1), autocast=torch.float16, pool=False)
    decorate(lambda x: model(x).float().sum() * 2**-30)(torch.ones(1, 1))
    assert model.weight.item() == -(2**-30)


def test_an_overflow_skips_the_step_and_halves_the_scale_which_can_be_resumed():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    decorate = training_step(model, sgd(model), autocast=torch.float16, pool=False)
    step, resumed = (decorate(lambda x: model(x).sum()) for _ in range(2))
    step(torch.ones(1, 1))  # 2**16 is just beyond float16.
    assert (model.weight.item(), read_notes(model)["training_step"]["skipped_steps"]) == (0, 1)
    resumed.load_state_dict(step.state_dict())
    resumed(torch.ones(1, 1))
    assert model.weight.item() == pytest.approx(-0.1)


def test_an_interrupted_call_discards_its_group_and_the_next_is_right():
    def interrupt(_):
        raise KeyboardInterrupt

    model = stack(2)
    step = make_step(model, sgd(model), accumulate=2, checkpoint=RecomputeAll())
    step(BATCHES[0])
    with model[0].up.weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        step(BATCHES[1])
    step(BATCHES[2])
    step(BATCHES[3])
    torch.testing.assert_close(model.state_dict(), stepped_once(BATCHES[2:4]))


def test_a_nested_batch_is_moved_to_the_models_device():
    model = nn.Linear(2, 2, device="meta")

    @training_step(model, sgd(model), **PLAIN)
    def step(batch, *, extra):
        raise LookupError(batch["x"][0].device.type, extra.device.type)

    with pytest.raises(LookupError, match="'meta', 'meta'"):
        step({"x": [torch.ones(2)]}, extra=torch.ones(2))


@needs_shim
@pytest.mark.parametrize("strategy", [RecomputeAll(), EveryN(2)], ids=repr)
def test_under_caching_allocator_a_steady_step_has_no_miss(strategy):
    model, x = checkpoint(stack(), strategy), torch.randn(2048, 16)
    optimizer, misses = torch.optim.AdamW(model.parameters()), []
    with caching_allocator() as pool:
        for _ in range(5):
            loss_of(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
            misses.append(pool.misses)
    assert 0 < misses[1] == misses[-1] < pool.hits


@needs_shim
def test_with_every_default_adapters_learn_and_a_steady_step_has_no_miss():
    model, batch = use_chunked_loss(with_lora(language_model())), {"input_ids": tokens(8, 64)}

    @training_step(model, torch.optim.AdamW(model.parameters(), lr=0.01), checkpoint=EveryN(2))
    def step(batch):
        return model(**batch, labels=batch["input_ids"])

    losses = [step(batch).item() for _ in range(5)]
    assert losses[-1] < losses[0]
    note = read_notes(model)["training_step"]
    assert (note["pooled"], note["last_call_pool_misses"]) == (True, 0)


@needs_shim
def test_the_pool_keeps_no_more_than_the_budget_leaves_for_activations():
    model, x = stack(), torch.randn(4096, 16)
    step = make_step(model, sgd(model), pool=True)
    step(x)
    assert CpuAllocator().cached_bytes > 8 * MiB
    notes(model[0])["activation_bytes"] = 4 * MiB
    step(x)
    assert 0 < CpuAllocator().cached_bytes <= 4 * MiB


def test_without_a_compiler_it_runs_unpooled_and_reports_why(monkeypatch):
    def refuse(_):
        raise TiersError("no compiler")

    monkeypatch.setattr(CpuAllocator, "__enter__", refuse)
    model = stack(2)
    make_step(model, sgd(model), pool=True)(BATCHES[0])
    note = read_notes(model)["training_step"]
    assert (note["pooled"], note["unpooled_reason"]) == (False, "no compiler")
    assert_identical(model.state_dict(), stepped_once(BATCHES[0]))


@pytest.mark.parametrize("wrap", [lambda loss: {"loss": loss}, lambda x: SimpleNamespace(loss=x)])
def test_the_loss_may_come_inside_an_output(wrap):
    model = stack(2)
    training_step(model, sgd(model), **PLAIN)(lambda x: wrap(loss_of(model, x)))(BATCHES[0])
    assert_identical(model.state_dict(), stepped_once(BATCHES[0]))


@pytest.mark.parametrize("spoil", [lambda y: y, lambda y: None, lambda y: y.sum().detach()])
def test_a_result_that_is_no_loss_is_refused(spoil):
    model = stack(1)
    with pytest.raises(TiersError, match="loss"):
        training_step(model, sgd(model), **PLAIN)(lambda x: spoil(model(x)))(BATCHES[0])


@pytest.mark.parametrize(
    "options",
    [
        {"model": "net"},
        {"optimizer": torch.optim.SGD},
        {"accumulate": 0},
        {"accumulate": 2.0},
        {"max_grad_norm": 0},
        {"max_grad_norm": float("nan")},
        {"autocast": torch.float32},
        {"checkpoint": True},
        {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(sgd(stack(1)))},
        {"optimizer": torch.optim.LBFGS(stack(1).parameters()), "autocast": torch.float16},
    ],
)
def test_bad_options_are_refused(options):
    model = stack(1)
    with pytest.raises(TiersError):
        training_step(**{"model": model, "optimizer": sgd(model)} | options)
