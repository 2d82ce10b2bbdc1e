import contextlib
import copy
import gc
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from training_subjects import LiveBytes, Residual, assert_identical, count_calls, gradients, stack

from torch_tiers._base.notes import read_notes
from torch_tiers.errors import TiersError
from torch_tiers.training import (
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    checkpoint,
)

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
STRATEGIES = [RecomputeAll(), EveryN(2), LargeLayersOnly("1KiB"), Adaptive("20KiB"), Adaptive()]


def squared(model):
    return model(X.clone()).square().mean()


def assert_same_training(model, loss_of=squared, strategy=None):
    twin = checkpoint(copy.deepcopy(model), strategy or RecomputeAll())
    assert_identical(gradients(twin, loss_of), gradients(model, loss_of))
    assert_identical(twin.state_dict(), model.state_dict())
    return read_notes(twin)["checkpoint"]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.parametrize("half", [False, True])
def test_gradients_are_identical_with_dropout_and_autocast(strategy, half):
    def loss_of(model):
        with torch.autocast("cpu", enabled=half):
            return squared(model)

    assert_same_training(stack(dropout=0.3), loss_of, strategy)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (RecomputeAll(), [2, 2, 2, 2, 2, 2]),
        (EveryN(1), [1, 1, 1, 1, 1, 1]),
        (EveryN(2), [2, 1, 2, 1, 2, 1]),
        (EveryN(3), [2, 2, 1, 2, 2, 1]),
        (Adaptive("1GiB"), [1, 1, 1, 1, 1, 1]),
        (Adaptive(0), [2, 2, 2, 2, 2, 2]),
    ],
)
def test_the_chosen_blocks_run_twice(strategy, expected):
    model = checkpoint(stack(), strategy)
    calls = count_calls([block.up for block in model])
    squared(model).backward()
    assert calls == expected
    assert read_notes(model)["checkpoint"]["recomputed"] == expected.count(2)


def test_large_layers_are_told_by_their_activations_at_each_call():
    model = nn.Sequential(Residual(16), Residual(16), Residual(16))
    model[1].up, model[1].down = nn.Linear(16, 1024), nn.Linear(1024, 16)
    calls = count_calls([block.up for block in checkpoint(model, LargeLayersOnly("32KiB"))])
    model(X).sum().backward()
    assert calls == [1, 2, 1]
    model(X.repeat(16, 1)).sum().backward()
    assert calls == [3, 4, 3]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12), nn.Linear(4, 4)

    def forward(self, x, *, extras):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT / 2 + extras["bias"][0]).masked_fill(~extras["mask"], -torch.inf)
        return self.out(scores.softmax(-1) @ v)


def test_attention_with_bias_and_mask_passes_gradcheck():
    torch.manual_seed(0)
    block = nn.ModuleList([Attention().double()])
    checkpoint(block, RecomputeAll())
    calls, mask = count_calls([block[0].qkv]), torch.ones(3, 3, dtype=torch.bool).tril()

    def attend(x, bias, weight):
        extras = {"extras": {"bias": [bias], "mask": mask}}
        return torch.func.functional_call(block[0], {"qkv.weight": weight}, (x,), extras)

    shapes = [(2, 3, 4), (3, 3), (12, 4)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    attend(*inputs).sum().backward()
    assert calls == [2]
    assert torch.autograd.gradcheck(attend, inputs)
    assert torch.autograd.gradgradcheck(attend, inputs)


@dataclass
class Memory:
    seen: list
    generator: torch.Generator


class Remembering(Residual):
    def forward(self, x, memory):
        memory.seen.append(super().forward(x) * torch.rand(16, generator=memory.generator))
        return torch.stack(memory.seen).tanh().mean(0)


def test_objects_among_the_arguments_are_updated_once():
    def loss_of(blocks):
        x, memory = X, Memory([], torch.Generator().manual_seed(3))
        for block in blocks:
            x = block(x, memory=memory)
        memories.append(memory)
        return x.sum()

    memories = []
    note = assert_same_training(nn.ModuleList(Remembering() for _ in range(3)), loss_of)
    assert note["recomputed"] == 3
    assert [len(memory.seen) for memory in memories] == [3, 3]


def test_batch_norm_and_spectral_norm_are_updated_once():
    def block():
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return nn.Sequential(linear, nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 16))

    assert assert_same_training(nn.Sequential(block(), block()))["recomputed"] == 2


class Lonely(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.second(self.first(x).sin().relu())


def flat():
    layers = [(nn.Linear(16, 16), nn.ReLU(inplace=True)) for _ in range(9)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def stages():
    return nn.Sequential(stack(2), nn.Linear(16, 32), stack(3, width=32))


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (Lonely, 1),
        (flat, 3),
        (encoder, 4),
        (stages, 5),
        (lambda: nn.Sequential(nn.Linear(16, 16), encoder(), nn.Linear(16, 2)), 4),
        (lambda: nn.Sequential(*[Residual()] * 3), 1),
    ],
)
def test_blocks_are_found_from_structure(build, blocks):
    note = assert_same_training(build())
    assert (note["blocks"], note["recomputed"]) == (blocks, blocks)


def test_a_block_that_overwrites_its_input_keeps_its_activations():
    def block():
        return nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(16, 16), nn.GELU())

    assert assert_same_training(nn.Sequential(block(), block()))["recomputed"] == 0


@pytest.mark.parametrize("strategy", [RecomputeAll(), EveryN(1)], ids=repr)
@pytest.mark.parametrize("victim", ["input", "weight"])
def test_a_tensor_overwritten_before_backward_is_refused_as_in_torch(strategy, victim):
    model, x = checkpoint(stack(2), strategy), X.clone()
    loss = model(x).sum()
    with torch.no_grad():
        (x if victim == "input" else model[0].up.weight).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_block_that_changes_its_mind_is_refused():
    model = checkpoint(stack(2, dropout=0.5), RecomputeAll())
    loss = squared(model)
    model[0].dropout.p = 0.0
    with pytest.raises(TiersError, match="Residual did not repeat"):
        loss.backward()


def test_switching_to_eval_before_backward_changes_no_gradient():
    def loss_of(model):
        loss = squared(model.train())
        model.eval()
        return loss

    assert_same_training(stack(dropout=0.5), loss_of)


def test_hooks_that_are_removed_before_backward_are_replayed():
    def loss_of(model):
        with contextlib.ExitStack() as hooks:
            for part in model.modules():
                if isinstance(part, nn.Linear):
                    hooks.enter_context(part.register_forward_pre_hook(halve, with_kwargs=True))
                    hooks.enter_context(part.register_forward_hook(lambda _, __, y: y + 1))
            return squared(model)

    def halve(module, args, kwargs):
        return (args[0] / 2,), kwargs

    assert_same_training(stack(), loss_of)


def test_a_retained_graph_is_replayed_again_and_holds_no_activations_between():
    model, plain = checkpoint(stack(12), RecomputeAll()).requires_grad_(False), stack(12)
    x = torch.randn(256, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(plain(x).sum(), x)
    with LiveBytes() as live:
        loss = model(x).sum()
        after_forward = live.now
        for _ in range(2):
            assert_identical(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
        assert live.now <= after_forward + x.nbytes


def test_gradient_hooks_fire_once():
    model, fired = checkpoint(stack(), RecomputeAll()), []
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: fired.append(name))
    squared(model).backward()
    assert sorted(fired) == sorted(dict(model.named_parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_nothing_is_recomputed_twice_inside_torchs_own_checkpoint(reentrant):
    model = checkpoint(stack(2), RecomputeAll())
    calls, x = count_calls([block.up for block in model]), X.clone().requires_grad_()
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert calls == [2, 2]


def test_the_callers_saved_tensor_hooks_get_what_is_kept():
    def loss_of(model):
        shapes.append([])
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0]):
            return squared(model)

    def pack(tensor):
        shapes[-1].append(tuple(tensor.shape))
        return [tensor.detach().clone()]

    shapes = []
    assert_same_training(stack(4), loss_of, EveryN(2))
    assert [seen.count((8, 64)) for seen in shapes] == [4, 8]


def test_a_strategy_can_be_changed_and_removed_without_trace():
    model = stack()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    keys = list(model.state_dict())
    checkpoint(model[0], RecomputeAll())
    checkpoint(checkpoint(model, RecomputeAll()), EveryN(2))
    assert list(model.state_dict()) == keys
    squared(model).backward()
    assert read_notes(model)["checkpoint"]["recomputed"] == 3
    checkpoint(model, NoCheckpoint())
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


@pytest.mark.parametrize("build", [stack, flat])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_in_mid_step_is_checkpointed_by_itself(build, duplicate):
    model = checkpoint(build(), RecomputeAll())
    unfinished = squared(model)
    twin = duplicate(model)
    checkpoint(model, NoCheckpoint())
    unfinished.backward()
    read_notes(twin)["checkpoint"]["recomputed"] = None
    assert_identical(gradients(twin, squared), gradients(model, squared))
    assert read_notes(twin)["checkpoint"]["recomputed"] > 0


def test_a_slice_of_a_checkpointed_chain_runs():
    model = flat()
    expected = model[:4](X)
    assert_identical(checkpoint(model, RecomputeAll())[:4](X), expected)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_an_abandoned_graph_is_freed_without_the_collector(strategy):
    model = checkpoint(stack(), strategy)
    gc.disable()
    try:
        with LiveBytes() as live:
            loss = squared(model)
            assert live.now > 0
            del loss
        assert live.now == 0
    finally:
        gc.enable()
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_the_step_after_an_exception_is_right():
    model = checkpoint(stack(), RecomputeAll())
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 3))
    assert_identical(gradients(model, squared), gradients(stack(), squared))
    assert read_notes(model)["checkpoint"]["recomputed"] == 6


def test_a_compiled_module_still_recomputes():
    model = checkpoint(stack(2, dropout=0.2), RecomputeAll())
    expected = gradients(stack(2, dropout=0.2), squared)
    model.compile(backend="eager")
    assert_identical(gradients(model, squared), expected)
    assert read_notes(model)["checkpoint"]["recomputed"] == 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: EveryN(0),
        lambda: EveryN(1.5),
        lambda: Adaptive("lots"),
        lambda: LargeLayersOnly(8),
        lambda: checkpoint(stack(), RecomputeAll),
        lambda: checkpoint("model", RecomputeAll()),
        lambda: checkpoint(nn.ModuleList([nn.Linear(2, 2)]), RecomputeAll()),
    ],
)
def test_bad_input_is_refused(mistake):
    with pytest.raises(TiersError):
        mistake()
