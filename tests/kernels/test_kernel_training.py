"""The native ops of training give torch's results and gradients, which are taken in float64."""

import pytest
import torch
import torch.nn.functional as F

import torch_tiers as tt
from torch_tiers.fusion.training import ops
from torch_tiers.kernels import training
from torch_tiers.kernels.decoder import Function
from torch_tiers.quant import float_gradients

pytestmark = pytest.mark.usefixtures("native_kernel")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def compare(ours, theirs, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = ours(*inputs), theirs(*wide)
    seed = torch.randn_like(found)
    found = [found, *torch.autograd.grad(found, inputs, seed)]
    expected = [expected, *torch.autograd.grad(expected, wide, seed.double())]
    tolerance = max(2e-6, *(1.5 * torch.finfo(x.dtype).eps for x in inputs))
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * b.norm().clamp(min=1)


@DTYPES
@pytest.mark.parametrize(("cols", "offset"), [(1, 0.0), (37, 1.0), (128, 0.0)])
def test_norm(dtype, cols, offset):
    compare(
        lambda x, w: ops.RmsNorm.apply(x, w, 0.1, offset),
        lambda x, w: F.rms_norm(x, (cols,), w + offset, 0.1),
        [torch.randn(cols, 2, 5).permute(1, 2, 0).to(dtype), torch.randn(cols).to(dtype)],
    )


@DTYPES
@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (Function.SILU, F.silu),
        (Function.GELU, F.gelu),
        (Function.GELU_TANH, lambda x: F.gelu(x, approximate="tanh")),
    ],
)
def test_gate_on_the_halves_of_one_projection(dtype, function, formula):
    both = torch.randn(2, 3, 2 * 41) * 3
    both[0, 0, :4] = torch.tensor([-1e4, -90, 0, 20])
    compare(
        lambda x: ops.Gate.apply(*x.chunk(2, -1), function),
        lambda x: formula(x[..., :41]) * x[..., 41:],
        [both.to(dtype)],
    )


@pytest.mark.parametrize(
    ("dtype", "own", "tokens", "rank"),
    [
        (torch.float32, torch.float32, 131, 70),
        (torch.bfloat16, torch.float32, 65, 8),
        (torch.float16, torch.float16, 1, 1),
    ],
)
def test_low_rank(dtype, own, tokens, rank):
    sides = [torch.randn(1, tokens, cols).to(dtype) for cols in (129, 50)]
    compare(
        lambda *given: ops.AddLowRank.apply(*given, 0.3),
        lambda start, x, down, up: start + 0.3 * x @ down.T @ up.T,
        [*sides, torch.randn(rank, 50).to(own), torch.randn(129, rank).to(own)],
    )


@pytest.mark.parametrize(
    ("dtype", "tokens", "size", "turned", "kv_heads", "is_masked"),
    [
        (torch.float32, 150, 72, 36, 2, False),
        (torch.float32, 200, 8, 8, 4, True),
        (torch.float32, 1, 6, 0, 1, False),
        (torch.bfloat16, 128, 64, 64, 1, True),
        (torch.float16, 65, 16, 0, 4, False),
    ],
)
def test_attention(set_threads, dtype, tokens, size, turned, kv_heads, is_masked):
    set_threads(2)
    angles = [*torch.rand(2, 1 + is_masked, tokens, turned)] if turned else [None, None]
    mask = None
    if (
        is_masked
    ):  # Tiles that are seen whole, in part and not at all, and queries that see nothing.
        mask = torch.ones(2, 1, tokens, tokens, dtype=torch.bool).tril(70)
        mask[1, :, :, :90] = False

    def heads(x, turns):
        x = x.unflatten(-1, (-1, size)).transpose(1, 2)
        if not (turns and turned):
            return x
        (low, high), (cos, sin) = x[..., :turned].chunk(2, -1), (a[:, None] for a in angles)
        turned_part = x[..., :turned] * cos + torch.cat([-high, low], -1) * sin
        return torch.cat([turned_part, x[..., turned:]], -1)

    def theirs(query, key, value):
        parts = heads(query, True), heads(key, True), heads(value, False)
        options = {"is_causal": not is_masked, "scale": 0.2, "enable_gqa": True}
        return F.scaled_dot_product_attention(*parts, mask, **options).transpose(1, 2).flatten(2)

    inputs = [torch.randn(2, tokens, n * size).to(dtype) for n in (4, kv_heads, kv_heads)]
    compare(lambda *parts: ops.Attend.apply(size, 0.2, *parts, *angles, mask), theirs, inputs)


def test_backward_through_an_offloaded_fp32_weight(monkeypatch, tmp_path, native_kernel):
    """On a processor whose BLAS leaves its widest vectors unused, ours takes both products."""
    calls, mix = [], training.mix
    monkeypatch.setattr(float_gradients, "_blas_is_narrow", lambda: True)
    monkeypatch.setattr(training, "mix", lambda *a, **k: calls.append(k) or mix(*a, **k))
    layer = torch.nn.Linear(333, 401, bias=False)
    x, seed, weight = torch.randn(70, 333), torch.randn(70, 401), layer.weight.detach().double()
    tt.offload(layer, ram="2GiB", policy=tt.OffloadToDisk(0), offload_folder=tmp_path)
    found = torch.autograd.grad(layer(x.requires_grad_()), [x, layer.weight], seed)
    expected = seed.double() @ weight, seed.double().T @ x.double()
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=5e-5)
    assert len(calls) == 2 * native_kernel.startswith("avx512")


def test_a_nan_reaches_the_queries_that_see_it():
    query, key, value = torch.randn(3, 1, 70, 8)
    key[0, 66, 0] = torch.nan
    out = ops.Attend.apply(8, 1.0, query, key, value, None, None, None)
    assert out[0, :66].isfinite().all() and out[0, 66:].isnan().all()


def test_sizes_that_do_not_fit_are_refused():
    x = torch.ones(2, 3, 8)
    calls = [
        lambda: training.norm(x, torch.ones(7), 0.1, 0.0),
        lambda: training.gated(x, x[:1], Function.SILU),
        lambda: training.gated(x, x, Function.RELU),
        lambda: training.narrow(x, torch.ones(2, 9)),
        lambda: training.mix(torch.ones(2, 5), x, torch.ones(2, 8)),
        lambda: training.mix(torch.ones(2, 6).half(), x, torch.ones(2, 8)),
        lambda: training.attend(training.Attended(x, x[:1], x, None, None, None), 4, 1.0),
        lambda: training.attend(training.Attended(x, x, x, x, x, None), 4, 1.0),
    ]
    for call in calls:
        with pytest.raises(tt.TiersError, match="The native"):
            call()
