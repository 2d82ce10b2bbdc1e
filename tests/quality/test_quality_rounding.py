"""The Hessian, error feedback, the spool, mixing and the metrics, each against plain arithmetic."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from torch_tiers import kernels
from torch_tiers.kernels import reference
from torch_tiers.kernels.layout import GRIDS
from torch_tiers.quality import format_mix, gptq, hessian
from torch_tiers.quality.metrics import Tally
from torch_tiers.quality.random_gradient import draw
from torch_tiers.quality.spool import Spool
from torch_tiers.quant.codecs import FORMATS, Loss
from torch_tiers.quant.layout import Layout


def correlated(rows, cols):
    torch.manual_seed(0)
    spread = torch.randn(cols, cols) * 0.93 ** torch.arange(cols)[:, None]
    return torch.randn(rows, cols) @ spread + 0.05 * torch.randn(rows, cols)


def factored(x):
    return hessian.factor(lambda: x.split(100), x.shape[1], len(x))


def dense(factor):
    cols = len(factor.order)
    upper = torch.cat([F.pad(band, (cols - band.shape[1], 0)) for band in factor.bands]).triu()
    back = factor.order.argsort()
    return (upper.t() * factor.pivots @ upper)[back][:, back].double() * factor.unit


def rounded(weight, format, factor):
    layout, loss = Layout.of(weight.shape, FORMATS[format]), Loss()
    data = gptq.encode(weight, layout, factor, loss)
    assert data.numel() == layout.nbytes
    return kernels.Matrix(data, format, *weight.shape).dequantize(torch.float32), data, loss


def plainly(weight, format):
    data = kernels.quantize(weight, format).data
    return kernels.Matrix(data, format, *weight.shape).dequantize(torch.float32)


@pytest.mark.parametrize("cols", [32, 64, 150])
def test_the_factor_is_the_hessian_with_the_documented_damping(cols):
    x = correlated(4000, cols)
    exact = x.double().t() @ x.double()
    added = dense(factored(x)) - exact
    assert (added - added.diag().diag()).abs().max() < 1e-4 * exact.abs().max()
    expected = (0.01 + 0.8 * math.sqrt(cols / 4000)) * (exact.diag() + exact.diag().median())
    torch.testing.assert_close(added.diag(), expected, rtol=1e-3, atol=0)


def test_damping_does_not_raise_the_price_of_an_input():
    x = torch.eye(32) * torch.arange(1, 33)
    torch.testing.assert_close(factored(x).prices(), x.square().sum(0))


def test_levels_are_those_of_the_published_algorithm():
    """Frantar et al. update the remaining weights through the inverse Hessian."""
    weight, factor = torch.randn(16, 96), factored(correlated(1000, 96))
    ours, data, _ = rounded(weight, "q4", factor)
    scales = reference.unpack(data, GRIDS["q4"], 96)[1].expand(-1, -1, 32).flatten(1).double()
    rest, inverse = weight.double(), dense(factor).inverse()
    expected = torch.empty_like(rest)
    for col in factor.order.flip(0).tolist():
        expected[:, col] = (rest[:, col] / scales[:, col]).round().clamp(-8, 7) * scales[:, col]
        share = inverse[col] / inverse[col, col]
        rest = rest - torch.outer(rest[:, col] - expected[:, col], share)
        inverse = inverse - torch.outer(inverse[:, col], share)
    assert torch.equal(ours.double(), expected)


@pytest.mark.parametrize("format", GRIDS)
@pytest.mark.parametrize("shape", [(64, 128), (19, 77)])
def test_error_feedback_lowers_the_error_on_unseen_inputs(format, shape):
    seen, unseen = correlated(3000, shape[1]).split(2000)
    weight, factor = torch.randn(shape), factored(seen)
    ours, _, loss = rounded(weight, format, factor)
    error = (weight - ours).double()
    assert (unseen @ (weight - ours).t()).norm() < 0.75 * (
        unseen @ (weight - plainly(weight, format)).t()
    ).norm()
    assert loss.relative == pytest.approx(float(error.norm() / weight.norm()), rel=1e-3)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_too_few_samples_do_little_harm(rows):
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    ours = rounded(weight, "q4", factored(torch.randn(rows, 256)))[0]
    assert (weight - ours).norm() < 1.1 * (weight - plainly(weight, "q4")).norm()


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_a_singular_hessian_of_any_size_is_factored(size):
    x = correlated(500, 8).repeat(1, 16) * size
    x[:, 40:100] = 0
    weight = torch.randn(32, 128)
    error = weight - rounded(weight, "q4", factored(x))[0]
    assert error.norm() < 0.2 * weight.norm()
    assert (x / size @ error.t()).norm() < (x / size @ (weight - plainly(weight, "q4")).t()).norm()


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_inputs_that_say_nothing_give_no_factor(value):
    assert factored(torch.full((50, 32), value)) is None


@pytest.mark.parametrize("format", GRIDS)
def test_odd_blocks_stay_finite_and_close(format):
    weight = torch.randn(16, 128)
    weight[0], weight[1], weight[2], weight[3, 5], weight[4] = 0, 1e-6, 0.37, 1e4, 6e4
    ours = rounded(weight, format, factored(correlated(500, 128)))[0]
    assert not ours[0].any()
    share = max(0.25, 2 * math.sqrt(FORMATS[format].noise))
    # The levels of IQ4 are twelve apart, so it is that much coarser at the least fp16 scale.
    floor = 12 * 2**-24 * math.sqrt(128) if format.startswith("iq4") else 0
    assert ((ours - weight).norm(dim=1) <= share * weight.norm(dim=1) + floor).all()


@pytest.mark.parametrize("ram_bytes", [0, 20_000, 1 << 24])
def test_a_spool_gives_back_what_it_took_wherever_it_put_it(ram_bytes, tmp_path):
    spool, matrices = Spool(ram_bytes, tmp_path), [torch.randn(37, 51) for _ in range(6)]
    kept = [spool.keep(matrix, torch.bfloat16) for matrix in matrices]
    for matrix, one in zip(matrices, kept, strict=True):
        assert torch.equal(one.read(5, 100), matrix[5:].bfloat16())
    assert sum(isinstance(one.data, torch.Tensor) for one in kept) == min(ram_bytes // 4096, 6)
    assert not list(tmp_path.iterdir())


def ladder_of(rows, cols=256):
    codecs = (codec for codec in FORMATS.values() if codec.noise)
    return format_mix.ladder(Layout.of((rows, cols), codec) for codec in codecs)


@pytest.mark.parametrize("bits", [2.7, 3.5, 4.4, 5.8, 7.5])
def test_a_mix_loses_as_little_as_any_other_that_is_no_larger(bits):
    sensitivities = {"small": 5.0, "large": 20.0, "dull": 0.1, "sharp": 90.0}
    ladders = dict(zip(sensitivities, map(ladder_of, (16, 64, 16, 16)), strict=True))

    def size_and_loss(layouts):
        pairs = list(zip(layouts, sensitivities.values(), strict=True))
        return sum(x.nbytes for x, _ in pairs), sum(x.format.noise * s for x, s in pairs)

    allowed = int(bits * 112 * 256 / 8)
    size, loss = size_and_loss(format_mix.allocate(ladders, sensitivities, allowed).values())
    others = map(size_and_loss, itertools.product(*ladders.values()))
    assert allowed - 1024 < size <= allowed
    assert loss <= 1.2 * min(other for other_size, other in others if other_size <= allowed)


def test_a_tally_agrees_with_torchs_own_losses():
    torch.manual_seed(0)
    original = torch.randn(30, 20_000) * 3
    logits, targets = original + torch.randn_like(original), torch.randint(20_000, (29,))
    original[:, 7], targets[targets == 7] = -math.inf, 0
    tally = Tally()
    tally.add(original, logits, targets)
    kl = F.kl_div(logits.log_softmax(-1), original.softmax(-1), reduction="batchmean")
    losses = [float(F.cross_entropy(x[:-1], targets).exp()) for x in (logits, original)]
    assert tally.kl == pytest.approx(float(kl), rel=1e-4)
    assert tally.top1 == int((logits.argmax(-1) == original.argmax(-1)).sum()) / 30
    assert tally.perplexities == pytest.approx(losses, rel=1e-4)


def test_draws_follow_the_probabilities():
    probabilities = torch.tensor([0.0, 0.25, 0.0, 0.75]).expand(1000, -1)
    counts = draw(probabilities, torch.arange(1000) / 1000).flatten().bincount()
    assert counts.tolist() == [0, 250, 0, 750]
