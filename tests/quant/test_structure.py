import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D
from twins import TREATMENTS, assert_matches, mlp, relative_error, to_disk, treated

import torch_tiers as tt

each_treatment = pytest.mark.parametrize("treatment", TREATMENTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def tied_pair():
    table, head = nn.Embedding(96, 64), nn.Linear(64, 96, bias=False)
    head.weight = table.weight
    return nn.Sequential(table, head)


@each_treatment
def test_ties_are_kept_distinct_and_counted_once(treatment):
    net, twin = treated(nn.ModuleList([tied_pair(), tied_pair()]), treatment)
    ids = torch.tensor([[1, 95, 7, 7]])
    for ours, theirs in zip(net, twin, strict=True):
        assert ours[0].weight is ours[1].weight
        assert_matches(ours(ids), theirs(ids), treatment)
    assert net[0][0].weight is not net[1][0].weight
    bits = 32 if treatment == "O" else 8.5
    assert tt.report(net).weight_bytes == 2 * 96 * 64 * bits / 8


@each_treatment
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_transformer_encoder_layer(treatment, training, mode):
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True).train(training)
    layer, twin = treated(layer, treatment)
    x = torch.randn(2, 9, 64)
    with mode():
        assert_matches(layer(x), twin(x), treatment, products=4)
    assert not tt.report(layer).fallbacks


@each_treatment
def test_cross_attention_slices_its_packed_projection(treatment):
    attention, twin = treated(nn.MultiheadAttention(72, 4), treatment)
    query, memory = torch.randn(5, 2, 72), torch.randn(7, 2, 72)
    assert_matches(
        attention(query, memory, memory)[0], twin(query, memory, memory)[0], treatment, 4
    )
    assert not tt.report(attention).fallbacks


FORWARDS = {
    "row of a child": lambda m, x: x + m.table.weight[0],
    "transpose of a child": lambda m, x: x @ m.linear.weight.T,
    "untransposed child": lambda m, x: x @ m.linear.weight,
    "weight on the left": lambda m, x: m.linear.weight @ x.T,
    "cast to the weight's dtype": lambda m, x: m.linear(x.double().to(m.linear.weight.dtype)),
    "slice of a stack": lambda m, x: F.linear(x, m.stack[2]),
    "slice picked by a tensor": lambda m, x: F.linear(x, m.stack[torch.tensor(1)]),
    "batched stack": lambda m, x: torch.bmm(x.expand(4, -1, -1), m.stack.transpose(1, 2)),
    "einsum": lambda m, x: torch.einsum("ti,eoi->teo", x, m.stack),
    "layer used twice": lambda m, x: m.linear(m.linear(x)),
    "elementwise": lambda m, x: (m.linear.weight * 2).sum(0) + x,
    "column slice": lambda m, x: F.linear(x[:, :32], m.linear.weight[:, :32]),
    "rows by index": lambda m, x: m.table.weight[torch.tensor([3, -1, 3])] * x,
    "concatenation": lambda m, x: F.linear(x, torch.cat([m.linear.weight, m.table.weight])),
    "norm": lambda m, x: F.linear(x, F.normalize(m.table.weight)),
}


@each_treatment
@pytest.mark.parametrize("name", FORWARDS)
def test_forward_and_input_gradient_match(treatment, name):
    parts = {"table": nn.Embedding(96, 64), "linear": nn.Linear(64, 64)}
    net = Custom(FORWARDS[name], stack=nn.Parameter(torch.randn(4, 48, 64)), **parts)
    net, twin = treated(net, treatment)
    x, other = torch.randn(3, 64).repeat(2, 1, 1).requires_grad_().unbind()
    ours, theirs = net(x), twin(other)
    assert_matches(ours, theirs, treatment, products=2)
    seed = torch.randn_like(theirs)
    gradients = [torch.autograd.grad(y, at, seed)[0] for y, at in ((ours, x), (theirs, other))]
    assert_matches(*gradients, treatment, products=2)
    with torch.inference_mode():
        assert_matches(net(x), theirs, treatment, products=2)


@pytest.mark.parametrize("outputs", [64, 192])
def test_conv1d_of_gpt2_runs_on_the_kernel(outputs):
    layer, twin = treated(Conv1D(outputs, 64), "QO")
    x = torch.randn(2, 5, 64)
    assert layer.weight.format == "int8" and layer.weight.shape == (64, outputs)
    assert_matches(layer(x), twin(x))
    assert not tt.report(layer).fallbacks


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(16, 32, 5), (2, 16, 20)),
    "conv2d": (lambda: nn.Conv2d(16, 32, 3, padding=1), (2, 16, 8, 8)),
    "channels last": (
        lambda: nn.Conv2d(16, 32, 3).to(memory_format=torch.channels_last),
        (1, 16, 8, 8),
    ),
    "transposed conv": (lambda: nn.ConvTranspose2d(32, 16, 3), (2, 32, 4, 4)),
    "lstm": (lambda: nn.LSTM(64, 64, 2, bidirectional=True), (5, 2, 64)),
    "gru": (lambda: nn.GRU(64, 64), (5, 2, 64)),
    "lstm cell": (lambda: nn.LSTMCell(64, 64), (2, 64)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), (2, 64)),
    "float64": (lambda: nn.Linear(64, 64).double(), (2, 64)),
}


@each_treatment
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_layers_match(treatment, name, mode):
    make, shape = LAYERS[name]
    layer, twin = treated(make(), treatment)
    x = torch.randn(shape, dtype=next(twin.parameters()).dtype)
    with mode():
        ours, theirs = (y[0] if isinstance(y, tuple) else y for y in (layer(x), twin(x)))
    assert_matches(ours, theirs, treatment, products=4)
    assert tt.report(layer).disk_bytes or treatment == "Q"


def test_dense_fallback_shows_in_the_report():
    conv = tt.quantize(nn.Conv2d(16, 32, 3, groups=2), "int8")
    conv(torch.randn(1, 16, 8, 8))
    assert tt.report(conv).fallbacks == {"convolution": 1}
    assert "convolution" in str(tt.report(conv))


def test_a_slice_of_a_stack_reads_only_itself():
    net = Custom(lambda m, x: F.linear(x, m.stack[5]), stack=nn.Parameter(torch.randn(8, 64, 64)))
    to_disk(tt.quantize(net, "int8"))
    net(torch.randn(2, 64))
    assert tt.report(net).bytes_read == 64 * 64 * 8.5 / 8


def test_an_embedding_fetches_rows_and_not_the_table():
    table, twin = treated(nn.Embedding(4096, 64), "QO")
    ids = torch.tensor([[4095, 0], [2000, 0]])
    before = tt.report(table).bytes_read
    assert torch.equal(table(ids), twin(ids))
    assert tt.report(table).bytes_read - before < tt.report(table).weight_bytes / 50
    with pytest.raises(IndexError):
        table(torch.tensor([4096]))


@each_treatment
def test_a_router_picks_another_child_each_call(treatment):
    experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
    net, twin = treated(Custom(lambda m, x, i: m.experts[i](x), experts=experts), treatment)
    x = torch.randn(3, 64)
    for choice in (0, 3, 3, 1, 4, 0, 2):
        assert_matches(net(x, choice), twin(x, choice), treatment)


@each_treatment
@pytest.mark.parametrize("sizes", [(33, 7), (1, 1), (4304, 40), (40, 4304), (65, 17)])
def test_odd_sizes_and_inputs(treatment, sizes):
    layer, twin = treated(nn.Linear(*sizes), treatment)
    width = sizes[0]
    inputs = [
        torch.randn(width),
        torch.randn(0, width),
        torch.randn(2, 0, width),
        torch.randn(width, 5).T,
        torch.randn(4, 2 * width)[:, ::2],
        torch.randn(1, width).expand(3, 4, width),
    ]
    for x in inputs:
        assert_matches(layer(x), twin(x), treatment)


@each_treatment
def test_a_misfit_input_raises_as_in_torch(treatment):
    layer, _ = treated(nn.Linear(64, 64), treatment)
    for x in (torch.randn(2, 63), torch.randn(2, 64).double()):
        with pytest.raises(RuntimeError):
            layer(x)


@each_treatment
def test_buffers_keep_their_values_and_dtypes(treatment, tmp_path):
    def make():
        net = mlp().bfloat16()
        net.register_buffer("count", torch.tensor(257))
        net.register_buffer("wide", torch.full((64, 64), 1 + 2**-20))
        net.register_buffer("passing", torch.arange(3.0), persistent=False)
        return net

    net, twin = treated(make(), treatment)
    tt.save(net, tmp_path)
    with torch.device("meta"):
        hollow = make()
    for module in (net, tt.load(hollow, tmp_path)):
        assert module.state_dict().keys() == twin.state_dict().keys()
        for ours, theirs in zip(module.buffers(), twin.buffers(), strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize("format", ["int8", "q4", "q4_min"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_placement_does_not_change_a_bit(format, tokens):
    net = tt.quantize(mlp(width=1536), format)
    x = torch.randn(tokens, 1536)
    resident = net(x)
    for options in ({}, {"ram": "4MiB", "policy": None}):
        to_disk(net, **options)
        assert tt.report(net).disk_bytes
        assert torch.equal(net(x), resident)


def test_offloaded_float_weights_train_as_plain_ones():
    net, twin = treated(mlp(), "O")
    x = torch.randn(8, 128)
    for module in (net, twin):
        optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2)
        for _ in range(3):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
    assert relative_error(net(x), twin(x)) < 1e-4
    assert relative_error(net(x), mlp()(x)) > 0.1


def test_an_optimizer_made_before_offload_goes_on_training():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    before = net[0].weight.detach().clone()
    to_disk(net)(torch.randn(8, 128)).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(net[0].weight.dequantize(), before - 0.1 * net[0].weight.grad)


def test_an_optimizer_trains_a_weight_that_was_frozen_while_it_was_offloaded():
    net = mlp().requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    before = net[0].weight.clone()
    to_disk(net).requires_grad_(True)(torch.randn(8, 128)).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(net[0].weight.dequantize(), before - 0.1 * net[0].weight.grad)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize(
    "change",
    [to_disk, lambda net: to_disk(net).double().float(), lambda net: tt.materialize(to_disk(net))],
)
def test_gradient_hooks_stay_and_can_still_be_removed_and_added(change, register):
    def hook(name):
        return getattr(net[0].weight, register)(lambda _: seen.append(name))

    net, seen = mlp(), []
    hook("earlier")
    with hook("removed"):
        change(net)
    hook("later")
    net(torch.randn(8, 128)).sum().backward()
    assert seen == ["earlier", "later"]


def test_packed_weights_refuse_a_gradient():
    net = tt.quantize(mlp(), "q4")
    assert not net[0].weight.requires_grad and net[0].bias.requires_grad
    with pytest.raises(tt.FormatError, match=r"0\.weight.*frozen"):
        net[0].weight.requires_grad_(True)
