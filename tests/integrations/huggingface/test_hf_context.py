"""Long contexts: prompts in chunks, a cache that spills, and the room that is lent to weights."""

import copy
import gc
import os
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import HEAD, build_tiny
from twins import run_python

import torch_tiers as tt
from torch_tiers._base.units import GiB, MiB
from torch_tiers.cli import main
from torch_tiers.kv import paged_cache
from torch_tiers.storage.direct import DirectFile
from torch_tiers.tiers.plan import chunking

# A token takes 16 KiB of the cache, and the weights 1 MiB.
WIDE_CACHE = {"num_key_value_heads": 8, "num_attention_heads": 8, "head_dim": 128}
LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
}
LONG_ROPE = {
    **{"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [5.0] * 8},
    **{"original_max_position_embeddings": 128, "rope_theta": 1e4},
}
DELTA_NET = HEAD | {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_TOKENS", 128)


def saved(folder, name="llama", **settings):
    if name == "qwen3_5":
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**DELTA_NET)).eval()
    else:
        model, _ = build_tiny(name, **settings)
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    return model


def load(folder, **options):
    return tt.from_pretrained(folder, **{"format": "int8", "progress": False} | options)


def at_least(folder, **options):
    return load(folder, ram=tt.plan(folder, format="int8", **options).least_ram_bytes, **options)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("wide"), **WIDE_CACHE)
    return folder


def tokens(length, batch=1):
    return torch.randint(3, 150, (batch, length))


def next_logits(model, ids, count=3, **options):
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, max_new_tokens=count, do_sample=False, **wanted, **options)
    return torch.stack(output.logits), output.cache


def block_lengths(monkeypatch):
    """Read from the cache, since a hook inside the model would have prompts go whole."""
    lengths, update = [], paged_cache.PagedLayer.update

    def noting(layer, keys, *args, **kwargs):
        lengths.append(keys.shape[2])
        return update(layer, keys, *args, **kwargs)

    monkeypatch.setattr(paged_cache.PagedLayer, "update", noting)
    return lengths


def note(model):
    return tt.report(model).notes["context"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("mistral", "gpt2", "gpt_oss", "deepseek_v3", "gemma3")),
        *((name, {}) for name in ("mamba2", "lfm2", "qwen3_5")),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}),
    ],
)
def test_chunks_give_what_transformers_gives_whole(name, settings, tmp_path, short_chunks):
    original = saved(tmp_path, name, **settings)
    model = load(tmp_path, format=None, batch=2, context=160)
    ids, mask = tokens(150, 2), torch.ones(2, 150, dtype=torch.long)
    mask[1, :70] = 0
    ours, theirs = (
        m(ids, attention_mask=mask, output_hidden_states=True) for m in (model, original)
    )
    seen = mask.bool()
    torch.testing.assert_close(ours.logits[seen], theirs.logits[seen])
    torch.testing.assert_close(ours.hidden_states[1][seen], theirs.hidden_states[1][seen])
    ours, theirs = (next_logits(m, ids, attention_mask=mask)[0] for m in (model, original))
    torch.testing.assert_close(ours, theirs)
    assert (note(model)["chunked_prompts"], note(model)["chunk_tokens"]) == (2, 64)


def test_a_recurrence_that_cannot_go_on_takes_its_prompt_whole(tmp_path, short_chunks):
    original, ids = saved(tmp_path, "jamba"), tokens(130)
    model = load(tmp_path, format=None, context=130)
    torch.testing.assert_close(model(ids).logits, original(ids).logits, rtol=0, atol=1e-6)


def test_calls_that_chunks_would_change_go_whole_and_are_reported(tmp_path, short_chunks):
    original, ids = saved(tmp_path), tokens(200)
    model = load(tmp_path, format=None)
    packed = {"position_ids": torch.arange(200)[None] % 90, "use_cache": False}
    open_mask = {"attention_mask": torch.ones(1, 1, 200, 200, dtype=torch.bool)}
    for options in packed, open_mask:
        torch.testing.assert_close(model(ids, **options).logits, original(ids, **options).logits)
    assert len(note(model)["whole_prompts"]) == 2
    output = model(ids, use_cache=False)
    torch.testing.assert_close(output.logits, original(ids).logits)
    assert output.cache is None
    assert model.model(ids, return_dict=False)[0].shape == (1, 200, 64)
    assert note(model)["chunked_prompts"] == 2


def test_the_callers_chunk_size_is_respected(tmp_path, short_chunks, monkeypatch):
    saved(tmp_path, num_hidden_layers=1)
    model, lengths = load(tmp_path, optimize=False), block_lengths(monkeypatch)
    model.generate(tokens(250), max_new_tokens=1, prefill_chunk_size=200)
    model.generate(tokens(250), max_new_tokens=1)
    assert lengths == [200, 50, 128, 122]


@pytest.mark.parametrize(
    ("optimize", "kv_format", "kernel"),
    [(True, None, ""), (False, None, ""), (True, "fp16", ""), (False, "fp16", "reference")],
)
def test_a_spilled_cache_gives_the_same_bits(wide, optimize, kv_format, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    if kernel:  # torch's own attention sums in another order for another chunk.
        monkeypatch.setattr(chunking, "_MOST_TOKENS", 128)
    options, ids = {"optimize": optimize, "kv_format": kv_format, "context": 2048}, tokens(700)
    expected, whole = next_logits(load(wide, **options), ids)
    model = at_least(wide, **options)
    actual, cache = next_logits(model, ids)
    assert torch.equal(actual, expected)
    assert torch.equal(cache.layers[1].keys, whole.layers[1].keys)
    assert tt.report(model).kv_cache_bytes["disk"] > 0


def test_a_prompt_whose_cache_fits_writes_none_of_it_to_disk(wide):
    ram = tt.plan(wide, format="int8", context=1400).least_ram_bytes + 36 * MiB
    assert tt.plan(wide, format="int8", context=1400, ram=ram).kv_disk_bytes == 0
    model = load(wide, context=1400, ram=ram)
    model(tokens(1400), logits_to_keep=1)
    assert tt.report(model).bytes_written == 0


def test_a_spilled_cache_can_be_copied_cropped_and_reused(wide):
    resident, model, ids = load(wide), at_least(wide, context=2048), tokens(600)
    cache = model(ids[:, :500]).cache
    held = sum(tt.report(model).kv_cache_bytes.values())
    twin = copy.deepcopy(cache)
    assert sum(tt.report(model).kv_cache_bytes.values()) == held
    twin.crop(-350)
    other = torch.cat([ids[:, :150], tokens(20)], 1)
    for own, prompt in (twin, other), (cache, ids):
        assert torch.equal(
            next_logits(model, prompt, cache=own)[0], next_logits(resident, prompt)[0]
        )


def test_beams_over_a_spilled_cache_find_the_same_text(wide):
    ids, options = tokens(200), {"num_beams": 3, "max_new_tokens": 6, "do_sample": False}
    model = at_least(wide, batch=3, context=2048)
    assert torch.equal(model.generate(ids, **options), load(wide).generate(ids, **options))
    assert tt.report(model).bytes_written > 0


def scratch_files(folder):
    links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder)) and "(deleted)" in link]


def test_scratch_space_goes_back_when_the_cache_dies(wide, own_cache):
    model = at_least(wide, context=2048)
    gc.disable()
    try:
        cache = next_logits(model, tokens(600))[1]
        assert scratch_files(own_cache)
        del cache
        assert not scratch_files(own_cache)
    finally:
        gc.enable()
    assert not any(tt.report(model).kv_cache_bytes.values())


def test_a_full_disk_leaves_the_model_and_the_cache_usable(wide, monkeypatch):
    model, ids = at_least(wide, context=2048), tokens(700)
    cache = model(ids[:, :30]).cache
    with monkeypatch.context() as patch:
        patch.setattr(DirectFile, "free_bytes", lambda _: 0)
        with pytest.raises(tt.StorageError, match="free"):
            model(ids[:, 30:], cache=cache)
        assert [layer.get_seq_length() for layer in cache.layers] == [30, 30]
        model.generate(tokens(8), max_new_tokens=2)
    assert torch.equal(next_logits(model, ids, cache=cache)[0], next_logits(load(wide), ids)[0])


def test_a_window_that_a_failed_call_has_moved_is_refused(tmp_path, short_chunks):
    saved(tmp_path, "mistral")
    model, ids = load(tmp_path), tokens(200)
    cache = model(ids[:, :4]).cache
    ids[0, -1] = 10**6
    with pytest.raises(IndexError):
        model(ids, cache=cache)
    with pytest.raises(tt.TiersError, match="Start a new one"):
        model(ids[:, :1], cache=cache)
    cache.reset()
    model(ids[:, :1], cache=cache)


def test_weights_hold_the_room_of_an_unwritten_cache_and_give_it_back(tmp_path):
    saved(tmp_path, **WIDE_CACHE, intermediate_size=32768)
    options = {"format": "int8", "context": 1024}
    ram = tt.plan(tmp_path, **options).least_ram_bytes + 4 * MiB
    plan, model = tt.plan(tmp_path, ram=ram, **options), load(tmp_path, ram=ram, **options)
    assert plan.disk_bytes == 0
    model.generate(tokens(4), max_new_tokens=4)
    assert tt.report(model).bytes_read == 0
    cache = next_logits(model, tokens(1000), 1)[1]
    assert tt.report(model).disk_bytes > 0
    del cache
    model.generate(tokens(4), max_new_tokens=8)
    assert tt.report(model).disk_bytes == 0


def test_a_streamed_model_gives_up_no_weights_for_tokens_far_ahead(tmp_path):
    saved(tmp_path, **WIDE_CACHE, num_hidden_layers=16)
    options = {"format": None, "context": 128}
    ram = tt.plan(tmp_path, **options).least_ram_bytes + 8 * MiB
    model = load(tmp_path, ram=ram, **options)
    before = tt.report(model)
    assert before.disk_bytes > 0 and before.ram_bytes > 8 * MiB
    model.generate(tokens(4), max_new_tokens=3)
    # A token takes 128 KiB: 2 MiB for the panel that is written, and 2 for the next.
    assert before.ram_bytes - tt.report(model).ram_bytes < 6 * MiB


def test_a_loss_over_more_logits_than_fit_is_taken_in_chunks(tmp_path):
    original, ids = saved(tmp_path, "gemma2", vocab_size=20000), tokens(400)
    ram = tt.plan(tmp_path, format=None, context=400).least_ram_bytes
    model = load(tmp_path, format=None, context=400, ram=ram)
    expected = original(ids, labels=ids)
    with warnings.catch_warnings(action="error", category=tt.TiersWarning):
        outputs = [model(ids, labels=ids), torch.inference_mode()(model)(ids, labels=ids)]
    for output in outputs:
        assert type(output.logits) is not torch.Tensor
        torch.testing.assert_close(output.loss, expected.loss)
        torch.testing.assert_close(output.logits[:, -2:].clone(), expected.logits[:, -2:])


def test_counting_what_a_pass_has_kept_computes_no_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tiers.tiers.runtime.usage._LEAST_DOUBTED_BYTES", 0)
    _, ids = saved(tmp_path, "gemma2", vocab_size=20000), tokens(400)
    ram = tt.plan(tmp_path, format=None, context=400).least_ram_bytes
    model = load(tmp_path, format=None, context=400, ram=ram)
    assert model(ids, labels=ids).logits._recipe.value is None


def test_a_copy_or_a_pickle_of_the_model_keeps_its_cache_format(wide):
    model, ids = load(wide, kv_format="q4"), tokens(20)
    expected = model(ids).logits
    assert not torch.equal(expected, load(wide)(ids).logits)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(ids).logits, expected)
    config = tt.TiersConfig("int8", kv_format="q4")
    twin = transformers.AutoModelForCausalLM.from_pretrained(wide, quantization_config=config)
    assert torch.equal(twin(ids).logits, expected)
    assert type(tt.materialize(model).model) is transformers.LlamaModel


def test_evaluate_measures_what_the_cache_costs(wide):
    text = tokens(300)[0]
    none, int8, q4 = (
        tt.evaluate(wide, text, context=300, format=None, kv_format=each, progress=False).kl
        for each in (None, "int8", "q4")
    )
    # KL goes as the square of the error, and four more bits make that about 14 times smaller.
    assert none < int8 < q4 / 50


def test_a_format_that_cannot_apply_is_refused(wide, tmp_path):
    with pytest.raises(tt.FormatError, match="fp16, int8, q4"):
        load(wide, kv_format="q8")
    with pytest.raises(tt.FormatError, match="training"):
        load(wide, kv_format="q4", training=True)
    with pytest.raises(tt.TiersError, match="StaticCache"):
        load(wide, kv_format="q4").generate(
            tokens(4), max_new_tokens=1, cache_implementation="static"
        )
    saved(tmp_path, "t5")
    with pytest.raises(tt.TiersError, match="cannot apply to T5"):
        load(tmp_path, kv_format="q4")


def test_an_8b_model_at_32k_tokens_needs_a_gigabyte_and_the_plan_says_how(tmp_path, capsys):
    config = transformers.LlamaConfig(
        **LLAMA_8B, architectures=["LlamaForCausalLM"], dtype="bfloat16"
    )
    config.save_pretrained(tmp_path)
    options = {"format": "q4", "context": 32768, "dtype": "float32"}
    plan = tt.plan(tmp_path, ram="1GiB", **options)
    assert plan.least_ram_bytes <= GiB
    assert plan.kv_cache_bytes == plan.kv_ram_bytes + plan.kv_disk_bytes == 8 * GiB
    assert plan.file_bytes > plan.weight_bytes + 7 * GiB
    assert "8.00 GiB of float32" in str(plan)
    refused = tt.plan(tmp_path, ram="64MiB", **options)
    for way in "kv_format", "dtype", "bits", "context":
        assert way in refused.problem
        assert way in (plan.advice or plan.problem)

    plan = tt.plan(tmp_path, ram="8.5GiB", kv_format="int8", **options)
    assert plan.kv_cache_bytes == 8 * GiB * 34 // 128
    assert plan.kv_disk_bytes == plan.end_disk_bytes == 0
    main(["plan", str(tmp_path), "--format", "q4", "--ram", "64MiB", "--kv-format", "int8"])
    assert "set --kv-format to q4" in " ".join(capsys.readouterr().out.split())


def test_a_cache_that_lives_until_the_program_ends_goes_quietly(wide):
    code = """
        import torch, torch_tiers as tt
        model = tt.from_pretrained(sys.argv[1], format="q4", ram="256MiB", context=128)
        with torch.no_grad():
            cache = model(torch.ones(1, 100, dtype=torch.long)).past_key_values
        # Modules that are still held have their globals cleared, and this one last.
        sys.kept = list(sys.modules.values())
        print(cache.get_seq_length())
    """
    assert run_python(code, wide) == "100\n"
