"""The fused path computes what the ordinary one does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from decoders import (
    FAMILIES,
    WINDOWS,
    assert_as_good,
    each_attention,
    error,
    floats,
    in_steps,
    note,
    pair,
    tokens,
)

import torch_tiers as tt
from torch_tiers import kernels
from torch_tiers.kernels.layout import PACKED_FORMATS


@pytest.mark.parametrize(("family", "attention"), each_attention(FAMILIES))
def test_each_family_matches_with_padding_and_a_cache(family, attention):
    fused, ordinary = pair(family, attn_implementation=attention)
    ids, mask = tokens(3, 90), torch.ones(3, 90, dtype=torch.long)
    mask[1, :5] = mask[2, :66] = 0
    sizes = [70, 1, 1, 5, 1, 12]
    assert note(fused)["fused_blocks"] == fused.config.num_hidden_layers
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, sizes, mask)[mask.bool()])


@pytest.mark.parametrize("kernel", kernels.available_kernels()[1:])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("int8", torch.float32), ("q4", torch.bfloat16), ("q4_min", torch.float16)],
)
def test_each_instruction_set_format_and_dtype_matches(kernel, format, dtype, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    ids = tokens(2, 140)
    assert_as_good(*pair("qwen3", format, dtype), lambda model: in_steps(model, ids, [130, 1, 9]))


@pytest.mark.parametrize(
    ("width", "inner", "heads", "kv_heads", "head_width"),
    [(102, 171, 6, 2, 34), (128, 100, 1, 1, 256), (144, 256, 8, 1, 80), (128, 96, 16, 16, 6)],
)
def test_sizes_need_not_be_round(width, inner, heads, kv_heads, head_width):
    sizes = {"hidden_size": width, "intermediate_size": inner, "head_dim": head_width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    ids = tokens(2, 75)
    assert_as_good(*pair("llama with biases", **sizes), lambda m: in_steps(m, ids, [73, 1, 1]))


@pytest.mark.parametrize("format", [*PACKED_FORMATS, "fp16", "bf16"])
def test_each_format_matches(format):
    ids = tokens(2, 6)
    fused, ordinary = pair(format=format, num_hidden_layers=1)
    assert error(*(in_steps(model, ids, [4, 1, 1]) for model in (fused, ordinary))) < 0.01
    assert (note(fused)["fused_calls"], note(fused)["ordinary_calls"]) == (3, {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_plain_half_weights_match(dtype):
    ordinary, ids = floats().to(dtype), tokens(2, 6)
    fused = tt.optimize(copy.deepcopy(ordinary))
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [4, 1, 1]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("apertus", {}), ("olmo", {"clip_qkv": 1.0}), ("opt", {"word_embed_proj_dim": 128})],
)
def test_one_half_fuses_where_the_other_is_unknown(family, settings):
    (fused, ordinary), ids = pair(family, **settings), tokens()
    assert (note(fused)["fused_blocks"], note(fused)["fused_halves"]) == (0, 2)
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [10, 1, 1]))


def test_sinks_take_their_share_of_attention():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    fused, ordinary = pair("gpt_oss", **WINDOWS | experts)
    ids = tokens(2, 20)
    for model in fused, ordinary:
        model.model.layers[0].self_attn.sinks += 3
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [18, 1, 1]))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_a_static_cache_matches(family):
    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=24)
        return in_steps(model, ids, [5, 1, 4, 1, 1, 3, 1], cache=cache)

    ids = tokens(2, 16)
    assert_as_good(*pair(family), run)


def test_the_two_paths_take_turns_on_a_delta_net():
    (fused, ordinary), ids = pair("qwen3.5"), tokens(2, 12)

    def run(model):
        cache, logits = transformers.DynamicCache(config=model.config), []
        for turn, part in enumerate(ids.split([2, 1, 5, 3, 1], dim=1)):
            own = ordinary if model is fused and turn % 2 else model
            logits.append(own(part, cache=cache).logits)
        assert cache.get_seq_length() == 12
        return torch.cat(logits, dim=1)

    assert_as_good(fused, ordinary, run)


def test_more_tokens_than_a_slab_match_without_a_cache():
    ids = tokens(3, 250)
    assert_as_good(*pair(), lambda model: model(ids, use_cache=False).logits)


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_mask_for_each_head_is_followed(kind):
    ids, mask = tokens(2, 70), (torch.rand(1, 4, 70, 70) < 0.3) | torch.eye(70, dtype=torch.bool)
    if kind == "additive":
        mask = torch.randn(1, 4, 70, 70).masked_fill(~mask, -torch.inf)
    assert_as_good(*pair(), lambda model: model(ids, attention_mask=mask).logits)


def test_packed_sequences_do_not_see_each_other():
    ids, positions = tokens(1, 40), torch.arange(20).repeat(1, 2)
    assert_as_good(*pair(), lambda m: m(ids, position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_token_has_the_same_bits_however_it_is_fed(family):
    fused, _ = pair(family, dtype=torch.bfloat16, format="q4")
    ids = tokens(2, 150)
    whole = fused(ids).logits
    assert torch.equal(in_steps(fused, ids, [60, 1, 7, 1, 81]), whole)
    assert torch.equal(fused(ids[1:]).logits, whole[1:])
    torch.set_num_threads(3)
    assert torch.equal(in_steps(fused, ids[:1], [149, 1]), whole[:1])


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama with biases", "int8"), ("gpt2", "int8"), ("qwen3.5", "int8"), ("phi3", "bf16")],
)
def test_streamed_and_resident_runs_have_the_same_bits(tmp_path, monkeypatch, family, format):
    # A CPU with native bfloat16 would leave the prompt to torch.
    monkeypatch.setattr("torch_tiers.fusion.executor._fast_in_torch", frozenset)
    fused, _ = pair(family, format, hidden_size=512, intermediate_size=4096, n_inner=4096)
    ids = tokens(2, 20)
    expected = in_steps(fused, ids, [18, 1, 1])
    tt.offload(fused, ram="8MiB", policy=tt.OffloadToDisk(), offload_folder=tmp_path)
    assert torch.equal(in_steps(fused, ids, [18, 1, 1]), expected)
    assert tt.report(fused).bytes_read > 2 * tt.report(fused).disk_bytes > 0
    assert note(fused)["ordinary_calls"] == {}


def test_a_trace_shows_each_product_and_changes_no_bit(tmp_path):
    (fused, _), ids = pair(), tokens()
    with tt.trace(tmp_path / "trace.json"):
        traced = fused(ids).logits
    assert torch.equal(traced, fused(ids).logits)
    assert "layers.1.mlp.down_proj" in (tmp_path / "trace.json").read_text()


def test_a_nan_reaches_the_tokens_that_attend_to_it_and_no_other_sample():
    fused, _ = pair()
    embeddings = torch.randn(2, 6, 128)
    embeddings[0, 3, 5] = torch.nan
    logits = fused(inputs_embeds=embeddings).logits
    assert logits[0, 3:].isnan().all()
    assert logits[1].isfinite().all()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma4", "gpt2", "qwen3.5"])
def test_beam_search_finds_what_it_finds_without_a_cache(family):
    (fused, _), ids = pair(family), tokens()
    options = {"num_beams": 3, "max_new_tokens": 20, "do_sample": False}
    expected = fused.generate(ids, use_cache=False, **options)
    assert torch.equal(fused.generate(ids, **options), expected)
    assert note(fused)["ordinary_calls"] == {}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_draft_changes_no_token(family):
    (fused, ordinary), ids = pair(family), tokens(1)
    draft = tt.optimize(tt.quantize(tt.materialize(ordinary), "q4"))
    draft.generation_config.assistant_confidence_threshold = 0
    expected = fused.generate(ids, max_new_tokens=40, do_sample=False)
    calls = note(fused)["fused_calls"]
    actual = fused.generate(ids, max_new_tokens=40, do_sample=False, assistant_model=draft)
    assert torch.equal(actual, expected)
    assert note(fused)["fused_calls"] - calls < calls
    assert note(fused)["ordinary_calls"] == note(draft)["ordinary_calls"] == {}


def test_threads_share_a_model():
    (fused, _), prompts = pair(), [tokens(1) for _ in range(8)]

    def run(ids):
        return fused.generate(ids, max_new_tokens=10, do_sample=False).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, prompts)) == list(map(run, prompts))


@pytest.mark.slow
def test_real_text_is_within_the_whole_model_tolerance():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = transformers.LlamaForCausalLM.forward.__doc__ + transformers.GenerationConfig.__doc__
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    ids, mask = ids[0, :1024].view(4, 256), torch.ones(4, 256, dtype=torch.long)
    mask[1, :30] = mask[3, :100] = 0
    ordinary = tt.from_pretrained(name, format="q4", optimize=False)
    fused = tt.from_pretrained(name, format="q4")

    def run(model):
        logits = in_steps(model, ids, [240, 8, *[1] * 8], mask)
        return logits[mask.bool()].float().log_softmax(-1)

    exact = run(tt.materialize(copy.deepcopy(ordinary)).float())
    ours, theirs = ((exact.exp() * (exact - run(m))).sum(-1).mean() for m in (fused, ordinary))
    print(f"KL: fused {ours:.4f}, ordinary {theirs:.4f}")
    assert ours <= 1.25 * theirs
    assert note(fused)["ordinary_calls"] == {}
