"""Attention over pages, against torch's own over the values that the pages hold."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from torch_tiers import kernels
from torch_tiers.kv import page_shape, paged_cache
from torch_tiers.kv.key_bias import KeyBias
from torch_tiers.tiers.runtime.pages import PageSpace

FORMATS = [None, "fp16", "int8", "q4"]
# ggml's Q8_0 and Q4_0 lose 0.54% and 8.6% of normal values. fp16 has 11 bits.
MOST_ERROR = {None: 0, "fp16": 2**-11, "int8": 0.0056, "q4": 0.078}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(page_shape, "_PAGE_BYTES", 1)


def layers(format, window=None, bias=None):
    """A paged layer, and transformers' own."""
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    ours, theirs = (transformers.DynamicCache(config=config) for _ in range(2))
    paged_cache.adopt(ours, format, PageSpace())
    ours.layers[0].key_bias = None if bias is None else KeyBias((bias,))
    return ours.layers[0], theirs.layers[0]


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("kernel", kernels.available_kernels())
@pytest.mark.parametrize("format", FORMATS)
def test_a_format_loses_no_more_than_its_bits_imply(format, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    layer, _ = layers(format)
    keys, values = torch.randn(2, 2, 3, 150, 128)
    for part in zip(keys.split([70, 1, 79], 2), values.split([70, 1, 79], 2), strict=True):
        layer.update(*part)
    assert error(layer.keys, keys) <= MOST_ERROR[format]
    assert error(layer.values, values) <= MOST_ERROR[format]


@pytest.mark.parametrize("kernel", kernels.available_kernels())
@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_format_loses_as_little_of_values_far_outside_the_range_of_fp16(
    format, kernel, monkeypatch
):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    layer, _ = layers(format)
    sizes = torch.tensor([1e-25, 1e-9, 1, 1e5, 1e9, 1e30]).repeat(40)[:, None]
    keys, values = torch.randn(2, 1, 2, 240, 128)
    layer.update(keys * sizes, values * sizes.flip(0))
    assert error(layer.keys / sizes, keys) <= MOST_ERROR[format]
    assert error(layer.values / sizes.flip(0), values) <= MOST_ERROR[format]


def test_fp16_leaves_bf16_as_it_is():
    layer, _ = layers("fp16")
    keys = (torch.randn(1, 1, 70, 32) * torch.logspace(-20, 20, 32)).bfloat16()
    layer.update(keys, keys)
    assert torch.equal(layer.keys, keys)


@pytest.mark.parametrize("kernel", kernels.available_kernels())
@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("rotate", [modeling_llama.rotate_half, modeling_cohere.rotate_half])
def test_a_large_bias_coarsens_no_feature_of_the_rotated_keys(format, rotate, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    bias, angles = torch.zeros(2, 1, 128), torch.rand(150, 1) * 7
    bias[0, 0, 5], bias[1, 0, 100] = 300, -300
    layer, _ = layers(format, bias=bias.flatten())
    own = torch.randn(1, 2, 150, 128)
    keys = (own + bias) * angles.cos() + rotate(own + bias) * angles.sin()
    layer.update(keys, own)
    assert (layer.keys - keys).norm() <= MOST_ERROR[format] * own.norm()
    assert len(layer.sequence.shape.layout.exact) == 6


def test_one_large_feature_does_not_drown_the_others():
    layer, _ = layers("q4")
    keys = torch.randn(1, 1, 256, 128)
    keys[..., 5] *= 30
    layer.update(keys, keys)
    # With a scale set by feature 5, its 31 neighbours would mostly round to nothing.
    assert error(layer.keys[..., 6:32], keys[..., 6:32]) < 0.25


@pytest.mark.parametrize("kernel", kernels.available_kernels()[1:])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("width", "sharing", "window", "masked", "dtype", "biased"),
    [
        (64, 3, None, torch.bool, torch.float32, 0),
        (24, 1, 50, torch.bool, torch.float32, 1),
        (80, 7, 100, torch.float32, torch.float32, 19),
        (512, 2, None, torch.bool, torch.bfloat16, 512),
    ],
)
def test_attention_agrees_with_torch(
    kernel, format, width, sharing, window, masked, dtype, biased, monkeypatch
):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    layer, _ = layers(format, window, 300.0 * (torch.arange(width) < biased))
    for tokens in 70, 1, 33, 1, 40:
        query = torch.randn(2, 2 * sharing, tokens, width).to(dtype)
        states = layer.update(*torch.randn(2, 2, 2, tokens, width).to(dtype))
        keys, values = (repeat_kv(each, sharing) for each in states)
        mask = torch.rand(2, 1, tokens, keys.shape[2]) < 0.7
        mask = mask if masked is torch.bool else torch.randn(mask.shape).where(mask, -1e30)
        actual = F.scaled_dot_product_attention(query, keys, values, mask)
        assert keys.dense is None
        wide = (each.double() for each in (query, keys, values))
        expected = F.scaled_dot_product_attention(
            *wide, mask if masked is torch.bool else mask.double()
        )
        assert error(actual, expected) < (1e-5 if dtype is torch.float32 else 6e-3)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("format", FORMATS)
def test_a_querys_bits_do_not_depend_on_the_cuts(format, window):
    query, keys, values = torch.randn(3, 1, 2, 200, 32)
    places = torch.arange(200)
    gaps = places[:, None] - places
    mask = ((gaps >= 0) & (gaps < (window or 200)))[None, None]

    def in_cuts(sizes):
        layer, parts, end = layers(format, window)[0], [], 0
        for size in sizes:
            start, end = end, end + size
            states = layer.update(keys[:, :, start:end], values[:, :, start:end])
            seen = mask[:, :, start:end, end - states[0].shape[2] : end]
            parts.append(F.scaled_dot_product_attention(query[:, :, start:end], *states, seen))
        return torch.cat(parts, 2)

    assert torch.equal(in_cuts([200]), in_cuts([65, 1, 2, 100, 1, 31]))


@pytest.mark.parametrize("window", [None, 70])
def test_any_run_of_operations_leaves_what_transformers_layer_holds(window):
    ours, theirs = both = layers(None, window)
    copies, batch = [], 2
    for layer in both if window else ():
        layer.activate_past_recording()
    for step in torch.randint(6, (120,)).tolist():
        count = int(torch.randint(1, 90, ()))
        states, picks = torch.randn(2, batch, 2, count, 8), torch.randint(batch, (batch,))
        results = []
        for layer in both:
            results.append(layer.update(*states)[0])
            if step == 1:
                layer.crop(-count // 2)
            elif step == 2:
                layer.reorder_cache(picks)
            elif step == 3:
                layer.batch_repeat_interleave(2) if batch < 3 else layer.batch_select_indices(
                    picks[:2]
                )
        batch = len(theirs.keys)
        copies.append(copy.deepcopy(both) if step == 4 else None)
        assert torch.equal(*results)
        assert ours.get_mask_sizes(1) == theirs.get_mask_sizes(1)
    for mine, expected in filter(None, [*copies, both]):
        assert torch.equal(mine.keys, expected.keys)
        assert torch.equal(mine.values, expected.values)


def test_beams_that_agree_on_their_past_leave_it_where_it_is():
    layer, _ = layers(None)
    layer.update(*torch.randn(2, 3, 1, 150, 8))
    layer.reorder_cache(torch.tensor([1, 1, 1]))
    before = layer.sequence.pages[:2]
    layer.reorder_cache(torch.tensor([2, 0, 0]))
    assert layer.sequence.pages[:2] == before


def test_gradients_reach_new_keys_after_a_paged_past():
    layer, _ = layers("int8")
    layer.update(*torch.randn(2, 1, 1, 70, 32))
    new = torch.randn(1, 1, 2, 32, requires_grad=True)
    with torch.enable_grad():
        layer.update(new, new)[0].sum().backward()
    assert torch.equal(new.grad, torch.ones_like(new))
    assert layer.get_seq_length() == 72


@pytest.mark.parametrize("kernel", kernels.available_kernels())
@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_is_not_rounded_away_and_zeros_stay_zeros(format, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    layer, _ = layers(format)
    keys = torch.randn(1, 1, 70, 32)
    keys[0, 0, 9, 4], keys[0, 0, 10] = torch.nan, 0
    assert F.scaled_dot_product_attention(keys[:, :, :1], *layer.update(keys, keys)).isnan().all()
    assert not layer.keys[0, 0, 10].any()


def test_a_batch_that_grows_tells_the_budget_first(monkeypatch):
    layer, _ = layers(None)
    keys, values = torch.randn(2, 1, 3, 150, 128)
    layer.update(keys, values)
    asked = []
    monkeypatch.setattr(PageSpace, "make_room", lambda _, nbytes: asked.append(nbytes))
    layer.batch_select_indices(torch.zeros(8, dtype=torch.long))
    assert 1 <= sum(asked) / (8 * (keys.nbytes + values.nbytes)) < 1.1
