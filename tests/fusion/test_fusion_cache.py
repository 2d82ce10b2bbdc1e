"""A cache in pages behaves as transformers' own."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from decoders import assert_as_good, in_steps, note, pair, tokens
from transformers.cache_utils import DynamicLayer

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.units import MiB
from torch_tiers.fusion import executor
from torch_tiers.kv import page_shape, paged_cache
from torch_tiers.tiers.runtime.pages import PageSpace


def test_decoding_does_not_move_the_cache():
    fused, _ = pair()
    cache = fused(tokens()).cache
    (page,) = cache.layers[0].sequence.pages
    in_steps(fused, tokens(2, 100), 1, cache=cache)
    cache.crop(-30)
    fused(tokens(2, 4), cache=cache)
    cache.reorder_cache(torch.tensor([1, 1]))
    fused(tokens(2, 1), cache=cache)
    assert cache.layers[0].keys.shape == (2, 2, 87, 32)
    assert cache.layers[0].sequence.pages == [page]


def test_a_cache_outgrows_its_first_page(monkeypatch):
    monkeypatch.setattr(page_shape, "_PAGE_BYTES", 1)
    (fused, _), ids = pair(), tokens(2, 140)
    assert torch.equal(in_steps(fused, ids, 3), fused(ids).logits)


def test_only_the_tokens_in_use_take_memory():
    fused, _ = pair(num_attention_heads=32, num_key_value_heads=32, head_dim=64)
    fused(tokens(4, 16))
    before = hardware.resident_bytes()
    cache = fused(tokens(4, 16)).cache
    assert sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) == 2 * MiB
    assert hardware.resident_bytes() - before < 6 * MiB


def test_a_sliding_window_leaves_its_past_behind():
    fused, ordinary = pair("mistral")
    ids = tokens(1, 200)
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [60] + [1] * 140))
    cache = fused(ids).cache
    in_steps(fused, ids, 1, cache=cache)
    assert cache.get_seq_length() == 400
    assert cache.layers[0].keys.shape[2] == 7
    assert len(cache.layers[0].sequence.pages) == 1


@pytest.mark.parametrize("change", ["crop", "reorder"])
def test_a_tensor_taken_from_the_cache_never_changes(change):
    fused, _ = pair()
    cache = fused(tokens()).cache
    held = cache.layers[0].values
    expected = held.clone()
    cache.crop(-5) if change == "crop" else cache.reorder_cache(torch.tensor([1, 0]))
    fused(tokens(), cache=cache)
    assert torch.equal(held, expected)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_is_small_and_independent_and_a_pickle_plain(family, duplicate):
    (fused, _), prompt, mine, yours = pair(family), tokens(), tokens(), tokens()
    cache = fused(prompt).cache
    twin = duplicate(cache)
    keys = twin.layers[0].keys
    assert duplicate is copy.deepcopy or type(twin.layers[0]).__module__.startswith("transformers")
    assert keys.untyped_storage().nbytes() == keys.nbytes
    fused(mine, cache=cache)
    expected = fused(yours, cache=fused(prompt).cache).logits
    assert torch.equal(fused(yours, cache=twin).logits, expected)


def test_two_caches_may_go_on_from_the_same_tensors():
    (fused, _), prompt, mine, yours = pair(), tokens(), tokens(), tokens()
    cache = fused(prompt).cache
    twin = transformers.DynamicCache(iter(cache))
    fused(mine, cache=cache)
    fused(yours, cache=twin)
    for own, ids in (cache, mine), (twin, yours):
        expected = fused(torch.cat([prompt, ids], dim=1)).cache
        assert torch.equal(own.layers[1].keys, expected.layers[1].keys)


def test_the_two_paths_take_turns_on_one_cache():
    fused, ordinary = pair("qwen2")
    ids = tokens(2, 40)

    def run(model):
        cache, logits = transformers.DynamicCache(config=model.config), []
        for turn, part in enumerate(ids.split(5, dim=1)):
            own = ordinary if model is fused and turn % 2 else model
            logits.append(own(part, cache=cache).logits)
        return torch.cat(logits, dim=1)

    assert_as_good(fused, ordinary, run)


def test_a_cache_can_be_edited_resized_and_reset():
    (fused, _), ids = pair(), tokens(2, 13)
    expected = fused(ids).logits[:, -1:]
    cache = transformers.DynamicCache()
    fused(ids[:, :-1], cache=cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3]))
    assert torch.equal(fused(ids[1:, -1:], cache=cache).logits, expected[1:])
    cache.reset()
    fused(ids[:, :-1], cache=cache)
    cache.layers[0].values = torch.zeros_like(cache.layers[0].values)
    assert not torch.equal(fused(ids[:, -1:], cache=cache).logits, expected)
    assert not cache.layers[0].values[:, :, :-1].any()
    assert note(fused)["ordinary_calls"] == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_to_what_was_read_reaches_the_cache(mode):
    fused, _ = pair()
    with mode():
        cache = fused(tokens()).cache
        cache.layers[0].values[:, :, 3] = 0
        assert cache.layers[1].values[:, :, 3].any()
        fused(tokens(2, 1), cache=cache)
    assert [bool(x.any()) for x in cache.layers[0].values.unbind(2)] == [i != 3 for i in range(13)]


def assign_data(values):
    values.data = torch.zeros_like(values)


WRITES = {
    "data": lambda values: values.data.zero_(),
    "data of a view": lambda values: values[:, :, 3].data.mul_(-2),
    "new data": assign_data,
    "set_": lambda values: values.set_(torch.ones_like(values)),
    "numpy": lambda values: values.numpy().fill(1),
    "dlpack": lambda values: torch.from_dlpack(values).neg_(),
    "another dtype": lambda values: values.view(torch.int32).zero_(),
    "storage": lambda values: values.untyped_storage().fill_(0),
}


def paged_and_plain(window=None, recording=False):
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=window)
    both = [transformers.DynamicCache(config=config) for _ in range(2)]
    paged_cache.adopt(both[0], None, PageSpace())
    states = torch.randn(2, 1, 2, 70, 8)
    for layer in (layer for cache in both for layer in cache.layers):
        if recording:
            layer.activate_past_recording()
        layer.update(*states)
    return both


def assert_go_on_alike(ours, theirs):
    states = torch.randn(2, 1, 2, 1, 8)
    for mine, expected in zip(ours.update(*states, 0), theirs.update(*states, 0), strict=True):
        assert torch.equal(mine, expected)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_any_alias_reaches_the_fused_blocks(write):
    (fused, _), ids = pair(), tokens(2, 13)
    edited, plain, unedited = (fused(ids[:, :-1]).cache for _ in range(3))
    plain = pickle.loads(pickle.dumps(plain))
    for cache in edited, plain:
        WRITES[write](cache.layers[0].values)
    actual, expected, before = (
        fused(ids[:, -1:], cache=c).logits for c in (edited, plain, unedited)
    )
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, before)


@pytest.mark.parametrize(
    "meanwhile",
    [copy.deepcopy, pickle.dumps, lambda cache: cache.crop(-3), lambda cache: cache.layers[1].keys],
)
@pytest.mark.parametrize("alias", [lambda x: x, torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_an_alias_counts_for_as_long_as_in_transformers(meanwhile, alias):
    both = paged_and_plain()
    for cache in both:
        held = alias(cache.layers[0].values)
        meanwhile(cache)
        held.fill(0) if hasattr(held, "fill") else held.fill_(0)
    assert_go_on_alike(*both)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("write", ["data", "data of a view", "numpy", "dlpack", "storage"])
def test_a_write_to_what_update_returned_counts(write, window):
    both, states = paged_and_plain(window), torch.randn(2, 1, 2, 2, 8)
    for cache in both:
        WRITES[write](cache.update(*states, 0)[1])
    assert_go_on_alike(*both)


def test_a_write_that_cannot_count_raises():
    cache, _ = paged_and_plain(40, recording=True)
    cache.update(*torch.randn(2, 1, 2, 1, 8), 0)[1].zero_()
    with pytest.raises(tt.TiersError, match="Write to its `keys` or `values`"):
        cache.crop(-1)


def test_reading_leaves_a_layer_in_pages_and_keeps_no_copy():
    cache, _ = paged_and_plain()
    cache.update(*torch.full((2, 1, 2, 1, 8), torch.nan), 0)
    read = weakref.ref(cache.layers[0].keys)
    assert cache.layers[1].keys.shape[2] == 70
    assert read() is None
    for index, layer in enumerate(cache.layers):
        sequence = layer.sequence
        assert layer.values.any()
        cache.update(*torch.randn(2, 1, 2, 1, 8), index)
        assert layer.sequence is sequence


def test_custom_attention_holds_the_tensors_of_one_layer_at_a_time():
    (cache, _), states = paged_and_plain(), torch.randn(2, 1, 2, 1, 8)
    first = weakref.ref(cache.update(*states, 0)[0].contiguous())
    assert cache.update(*states, 1)[0].any()
    assert first() is None


def test_a_cache_from_inference_mode_serves_outside_it():
    (fused, _), ids = pair(), tokens(2, 13)
    with torch.inference_mode():
        cache = fused(ids[:, :-1]).cache
    cache.reorder_cache(torch.tensor([0, 1]))
    assert isinstance(cache.layers[0], DynamicLayer)
    assert torch.equal(fused(ids[:, -1:], cache=cache).logits, fused(ids).logits[:, -1:])


def test_a_recurrence_that_an_interrupted_call_has_moved_is_refused(monkeypatch):
    (fused, _), ids, execute = pair("qwen3.5"), tokens(1, 6), executor.execute
    expected, cache = fused(ids).logits, fused(ids[:, :5]).cache

    def interrupted(*arguments):
        execute(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "execute", interrupted)
        fused(ids[:, 5:], cache=cache)
    with pytest.raises(tt.TiersError, match="Start a new one"):
        fused(ids[:, 5:], cache=cache)
    cache.reset()
    assert torch.equal(fused(ids, cache=cache).logits, expected)


def test_a_cache_of_another_batch_fails_as_it_does_unfused():
    fused, _ = pair()
    cache = fused(tokens(2)).cache
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fused(tokens(3, 1), cache=cache)
