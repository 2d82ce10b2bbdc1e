import copy
import gc
import math
import weakref

import pytest
import torch
from adamw_subjects import (
    SETTINGS,
    VOCAB,
    WIDTH,
    assert_near,
    assert_same,
    batch,
    ours,
    plain,
    reference,
    train,
    values,
)
from torch import nn

import torch_tiers as tt
from torch_tiers.quant.tensor import WeightTensor


def test_plain_parameters_get_the_very_bits_of_torchs_fused_adamw():
    a, b = plain(), plain()
    assert_same(train(a, ours(a)), train(b, reference(b, fused=True)))


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.3}])
def test_offloaded_weights_train_as_in_torch(offload, options):
    a, b = offload(plain()), plain()
    assert_near(train(a, ours(a, **options)), train(b, reference(b, **options)))


def test_weights_of_many_chunks_train_as_in_torch(tmp_path):
    a, b = tt.offload(plain(), ram="1MiB", offload_folder=tmp_path), plain()
    assert len(a.embed.weight._weight.blob.tiers) > 1
    assert_near(train(a, ours(a), calls=2), train(b, reference(b), calls=2))


def test_gradients_and_moments_are_not_held_in_memory(on_disk):
    net = on_disk(plain())
    optimizer = ours(net)
    net(batch(0)).backward()
    optimizer.step()
    weight = net.embed.weight
    for tensor in (weight.grad, *(optimizer.state[weight][n] for n in ("exp_avg", "exp_avg_sq"))):
        assert tensor._weight.blob.resident is None


def test_a_step_writes_four_times_the_weights(on_disk):
    net = on_disk(plain())
    optimizer, store = ours(net), net.embed.weight._weight.blob.store
    train(net, optimizer, range(1))
    before = store.bytes_written
    train(net, optimizer, range(1))
    assert store.bytes_written - before == 4 * 4 * (VOCAB * WIDTH + 4 * WIDTH * WIDTH)


def test_groups_schedulers_and_accumulation(offload):
    def run(net, cls):
        groups = [
            {"params": [p for p in net.parameters() if p.ndim == 2], "weight_decay": 0.5},
            {"params": [p for p in net.parameters() if p.ndim == 1], "betas": (0.5, 0.9)},
        ]
        optimizer = cls(groups, **SETTINGS)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=8)
        for step in range(3):
            train(net, optimizer, [step], calls=3)
            scheduler.step()
        return values(net)

    assert_near(run(offload(plain()), tt.AdamW), run(plain(), torch.optim.AdamW))


def clip_norm(net):
    return nn.utils.clip_grad_norm_(net.parameters(), 0.1)


def test_max_grad_norm_clips_as_torch_does(offload):
    a, b = offload(plain()), plain()
    expected = train(b, reference(b), calls=2, before_step=clip_norm)
    assert_near(train(a, ours(a, max_grad_norm=0.1), calls=2), expected)


@pytest.mark.parametrize(
    "edit",
    [
        clip_norm,
        lambda net: nn.utils.clip_grad_norm_(net.parameters(), 1e-3, math.inf),
        lambda net: nn.utils.clip_grad_value_(net.parameters(), 1e-4),
        lambda net: net.embed.weight.grad[:5].data.mul_(100),
        lambda net: net.zero_grad(set_to_none=False),
    ],
)
def test_edits_of_stored_gradients_take_effect(on_disk, edit):
    a, b = on_disk(plain()), plain()
    expected = train(b, reference(b), before_step=lambda net: (edit(net), clip_norm(net)))
    assert_near(train(a, ours(a, max_grad_norm=0.1), before_step=edit), expected)


def test_copies_of_weights_and_gradients_are_left_alone(offload):
    net = offload(plain())
    optimizer, twin = ours(net), copy.deepcopy(net)
    net(batch(0)).backward()
    held, clone = net.embed.weight.grad, net.embed.weight.grad.clone()
    first = clone.dequantize()
    net(batch(1)).backward()
    both = held.dequantize()
    optimizer.zero_grad()
    train(net, optimizer)
    assert_same([clone.dequantize(), held.dequantize()], [first, both])
    assert_same(values(twin), values(plain()))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_step_that_is_not_finite_changes_nothing(on_disk, poison):
    a, b = on_disk(plain()), on_disk(plain())
    optimizer = ours(a)
    train(a, optimizer, [0])
    train(a, optimizer, [7], before_step=lambda net: net.embed.weight.grad[3].fill_(poison))
    assert optimizer.step_was_skipped
    assert_same(train(a, optimizer, [1, 2]), train(b, ours(b)))
    assert not optimizer.step_was_skipped


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_half_precision_add_up(on_disk, dtype, is_offloaded):
    layer = nn.Linear(64, 64, bias=False, dtype=dtype)
    nn.init.ones_(layer.weight)
    layer = on_disk(layer) if is_offloaded else layer
    optimizer = tt.AdamW(layer.parameters(), lr=2**-13, weight_decay=0)
    for step in range(64):
        layer(torch.ones(64, dtype=dtype)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 30:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert layer.weight.dtype == dtype
    assert_same(values(layer)["weight"], torch.full((64, 64), 1 - 2**-7))


def test_a_weight_stored_narrower_than_its_dtype_is_widened(on_disk):
    a, b = on_disk(plain(torch.bfloat16)).float(), plain(torch.bfloat16).float()
    assert_near(train(a, ours(a)), train(b, reference(b)))


@pytest.mark.parametrize("change", ["offload", "to", "offload twice", "materialize"])
def test_training_goes_on_when_the_module_changes_under_the_optimizer(on_disk, change):
    a, b = plain() if change == "offload" else on_disk(plain()), plain()
    optimizer = ours(a)
    train(a, optimizer, [0])
    {"to": lambda net: net.to("cpu"), "materialize": tt.materialize}.get(change, on_disk)(a)
    assert_near(train(a, optimizer, [1, 2]), train(b, reference(b)))
    a(batch(0)).backward()
    assert isinstance(a.embed.weight.grad, WeightTensor) == (change != "materialize")


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
        lambda weights: torch.optim.AdamW(weights, **SETTINGS),
        lambda weights: torch.optim.AdamW(weights, **SETTINGS, foreach=True),
        lambda weights: torch.optim.AdamW(weights, **SETTINGS, fused=True),
        lambda weights: torch.optim.RMSprop(weights, **SETTINGS),
    ],
)
def test_a_stock_optimizer_trains_offloaded_weights(on_disk, make):
    a, b = on_disk(plain()), plain()
    assert_near(train(a, make(a.parameters())), train(b, make(b.parameters())))


def test_training_step_drives_it(on_disk):
    a, b = on_disk(plain()), plain()
    for net, optimizer in ((a, ours(a)), (b, reference(b))):
        options = {"accumulate": 2, "max_grad_norm": 0.1, "autocast": False, "pool": False}
        step = tt.training_step(net, optimizer, checkpoint=tt.RecomputeAll(), **options)(
            net.forward
        )
        for index in range(3):
            step(batch(index))
        step.flush()
    assert_near(values(a), values(b))


def test_a_graph_from_before_a_step_is_refused(on_disk):
    net = on_disk(plain())
    optimizer = tt.AdamW([net.embed.weight])
    stale = net(batch(0))
    train(net, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_packed_weights_are_passed_over(on_disk):
    net = on_disk(tt.quantize(plain(), "int8", skip=["blocks.0"]))
    before, after = values(net), train(net, ours(net))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name, p in net.named_parameters() if p.requires_grad}
    assert "blocks.0.0.weight" in changed
    assert "blocks.1.0.weight" not in changed


def test_deleting_the_optimizer_frees_its_state_and_ends_its_hooks(on_disk):
    net = on_disk(plain())
    optimizer = ours(net)
    train(net, optimizer, [0])
    moment = weakref.ref(optimizer.state[net.embed.weight]["exp_avg"]._weight.blob)
    del optimizer
    gc.collect()
    net(batch(0)).backward()
    assert moment() is None
    assert type(net.embed.weight.grad) is torch.Tensor


def test_a_copied_optimizer_trains_its_own_copy(on_disk):
    net = on_disk(plain())
    optimizer = ours(net, max_grad_norm=0.1)
    train(net, optimizer, [0])
    twin, other = copy.deepcopy((net, optimizer))
    assert_same(train(twin, other, [1, 2]), train(net, optimizer, [1, 2]))


def test_channels_last_and_complex_parameters():
    def run(cls):
        torch.manual_seed(0)
        conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        optimizer = cls([*conv.parameters(), phase])
        for _ in range(2):
            (conv(torch.randn(1, 3, 3, 3)).flatten() * phase).abs().sum().backward()
            optimizer.step()
        return conv.weight, phase

    assert_near(run(tt.AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"lr": math.nan}, {"betas": (0.9, 1)}, {"eps": -1}, {"max_grad_norm": 0}],
)
def test_bad_settings_are_named(options):
    with pytest.raises(tt.TiersError, match=f"{next(iter(options))}="):
        tt.AdamW(nn.Linear(2, 2).parameters(), **options)


def test_sparse_gradients_are_refused():
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(tt.TiersError, match="sparse=False"):
        tt.AdamW(table.parameters()).step()
