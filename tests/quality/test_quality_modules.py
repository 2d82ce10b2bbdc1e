"""`quantize(module, format, calibration=...)` on modules of any structure."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import mlp, relative_error, to_disk, values

import torch_tiers as tt
from torch_tiers.quality import calibration
from torch_tiers.quality.spool import Spool
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs import FORMATS
from torch_tiers.quant.layout import Layout

WIDTH = 128


def inputs(*shape, seed=0):
    """Rows near a subspace, as real activations are."""
    basis = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(*shape, WIDTH, generator=generator)
    return torch.randn(*shape, 12, generator=generator) @ basis / 3 + 0.05 * noise


class Odd(nn.Module):
    """A weight that its parent reads, one on the right, one used twice, and one never used."""

    def __init__(self):
        super().__init__()
        self.read, self.twice, self.idle = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return {"out": self.twice(self.twice(x @ self.read.weight.T).relu_())}["out"]


class FromTheRight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, 48) / 10)

    def forward(self, x):
        return x @ self.weight


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(3, 32, WIDTH) / 10)

    def forward(self, x):
        return F.linear(x, self.stack[0]) * F.linear(x, self.stack[2])


MODULES = {
    "mlp": mlp,
    "odd": Odd,
    "right": FromTheRight,
    "experts": Experts,
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True),
    "checkpointed": lambda: tt.checkpoint(mlp(layers=4), tt.RecomputeAll()),
    "offloaded": lambda: to_disk(mlp()),
}


def made(name="mlp"):
    torch.manual_seed(0)
    return MODULES[name]()


def weights(module):
    return torch.cat([values(x).detach().flatten() for x in module.parameters()])


@pytest.mark.parametrize("name", MODULES)
def test_calibration_lowers_the_error_in_the_same_bytes(name):
    ours = tt.quantize(made(name), "q4", calibration=list(inputs(4, 8, 32))).eval()
    plain, x = tt.quantize(made(name), "q4").eval(), inputs(4, 32, seed=1)
    with torch.no_grad():
        expected = made(name).eval()(x)
        assert relative_error(ours(x), expected) < 0.6 * relative_error(plain(x), expected)
    assert tt.report(ours).formats == tt.report(plain).formats
    assert tt.report(ours).weight_bytes == tt.report(plain).weight_bytes


def test_what_cannot_be_calibrated_is_rounded_plainly_and_named():
    ours, plain = tt.quantize(made("odd"), calibration=inputs(200)), tt.quantize(made("odd"))
    assert torch.equal(values(ours.idle.weight), values(plain.idle.weight))
    assert tt.report(ours).notes["calibration"]["weights"] == 2
    assert "idle.weight is rounded plainly: no example" in str(tt.report(ours))
    ours, plain = (tt.quantize(made("experts"), calibration=x) for x in (inputs(200), None))
    same = [torch.equal(values(ours.stack)[i], values(plain.stack)[i]) for i in range(3)]
    assert same == [False, True, False]


def test_convolutions_are_rounded_plainly_beside_a_calibrated_head():
    net = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(128, 16))
    tt.quantize(net, calibration=torch.randn(64, 8, 4, 4))
    note = tt.report(net).notes["calibration"]
    assert note["weights"] == 1 and "0.weight is rounded plainly" in note
    assert net.training and net[1].num_batches_tracked == 0


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_useless_inputs_give_plain_rounding(value):
    torch.manual_seed(0)
    layer = nn.Linear(WIDTH, WIDTH)
    plain = tt.quantize(copy.deepcopy(layer))
    tt.quantize(layer, calibration=torch.full((9, WIDTH), value))
    assert torch.equal(weights(layer), weights(plain))
    assert "all zero, or not finite" in str(tt.report(layer))


def test_an_output_without_a_gradient_is_calibrated_on_its_inputs_alone():
    class Blind(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    assert (
        tt.report(tt.quantize(Blind(WIDTH, 32), calibration=inputs(99))).notes["calibration"][
            "weights"
        ]
        == 1
    )


def test_a_module_that_cannot_run_backwards_is_calibrated_without():
    class Overwrites(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp().mul_(2)

    note = tt.report(tt.quantize(Overwrites(WIDTH, 32), calibration=inputs(99))).notes[
        "calibration"
    ]
    assert note["weights"] == 1 and "inplace" in note["sensitivity_not_measured"]


def test_examples_come_in_any_form_and_any_mode():
    a, b = inputs(2, 50)
    expected = weights(tt.quantize(made(), calibration=[a, b]))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat([a, b])), 50)
    for data in ((a, b), iter([a, b]), [(a,), (b,)], [{"input": a}, {"input": b}], loader):
        assert torch.equal(weights(tt.quantize(made(), calibration=data)), expected)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        net = made()
        with mode():
            tt.quantize(net, calibration=[a.clone(), b.clone()])
        assert torch.equal(weights(net), expected)


def test_it_is_seeded_and_leaves_no_trace():
    net, x = made("encoder"), inputs(4, 16)
    state = torch.get_rng_state()
    tt.quantize(net, calibration=x)
    assert torch.equal(torch.get_rng_state(), state)
    assert net.training and net.linear1.bias.requires_grad and net.linear1.bias.grad is None
    other = made("encoder")
    torch.manual_seed(5)
    assert torch.equal(weights(tt.quantize(other, calibration=x)), weights(net))


def test_a_small_spool_takes_more_passes_to_the_same_bits(tmp_path):
    def run(spool_bytes):
        net, passes = mlp(layers=6), []
        layouts = {
            n: Layout.of(w.shape, FORMATS["q4"]) for n, w in net.named_parameters() if w.ndim > 1
        }
        result = calibration.calibrate(
            net,
            list(inputs(4, 64)),
            layouts,
            lambda: passes.append(1) or Spool(0, tmp_path, spool_bytes),
            lambda slot, layout: MemoryBlob.empty(
                layout.nbytes, layout.panel_bytes, slot.tensor.device
            ),
            settle=lambda _: layouts,
        )
        data = torch.cat([weight.blob.resident for weight in result.weights.values()])
        return len(passes), data, result.sensitivities

    roomy, tight = run(None), run(200_000)
    assert (roomy[0], tight[0]) == (1, 6)  # Three to measure, and three to round.
    assert torch.equal(roomy[1], tight[1]) and roomy[2] == tight[2]


def test_the_loss_of_a_weight_is_its_effect_on_the_output(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud = nn.Linear(WIDTH, WIDTH)
            self.quiet = copy.deepcopy(self.loud)

        def forward(self, x):
            return 10 * self.loud(x) + self.quiet(x)

    layouts = dict.fromkeys(
        ["loud.weight", "quiet.weight"], Layout.of((WIDTH, WIDTH), FORMATS["q4"])
    )
    losses = calibration.calibrate(
        Pair(),
        [inputs(500)],
        layouts,
        lambda: Spool(1 << 24, tmp_path),
        lambda slot, layout: MemoryBlob.empty(
            layout.nbytes, layout.panel_bytes, slot.tensor.device
        ),
        settle=lambda _: {},
    ).sensitivities
    assert losses["loud.weight"] / losses["quiet.weight"] == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"calibration": []}, tt.TiersError, "no examples"),
        ({"calibration": True}, tt.TiersError, "example inputs"),
        ({"calibration": "a text"}, tt.TiersError, "example inputs"),
        ({"calibration": torch.ones(3, 5)}, tt.TiersError, "does not run on the calibration"),
        ({"calibration": inputs(4), "format": "fp16"}, tt.FormatError, "is for q2_k"),
        ({"calibration": inputs(4), "format": "nf4"}, tt.FormatError, "is for q2_k"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(options, error, words):
    net = made()
    with pytest.raises(error, match=words):
        tt.quantize(net, **options)
    assert all(type(x) is nn.Parameter and x.requires_grad for x in net.parameters())
    assert net.training and torch.equal(weights(net), weights(made()))


def test_a_weight_that_the_format_cannot_hold_is_named():
    net = made()
    net[4].weight.data[3, 3] = 1e9
    with pytest.raises(tt.FormatError, match=r"4\.weight cannot be stored"):
        tt.quantize(net, calibration=inputs(50))
    assert type(net[0].weight) is nn.Parameter


def test_a_budget_that_is_too_small_says_what_would_do():
    def run(ram):
        return tt.quantize(to_disk(mlp(), ram=ram), calibration=inputs(50))

    with pytest.raises(tt.BudgetError, match=r"too small to calibrate.*at least \d+ MiB") as caught:
        run("2MiB")
    assert tt.report(run(caught.value.needed_bytes)).notes["calibration"]["weights"] == 3


def test_the_note_is_saved_and_goes_with_the_rounding(tmp_path):
    net = tt.save(tt.quantize(made(), calibration=inputs(50)), tmp_path)
    loaded = tt.load(made(), tmp_path)
    assert tt.report(loaded).notes["calibration"] == tt.report(net).notes["calibration"]
    assert "calibration" not in tt.report(tt.quantize(net, "q4_min")).notes
    assert "calibration" not in tt.report(tt.materialize(loaded)).notes
