"""Sparse attention with its indexers, and hidden states of several streams."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from answers import tokens as token_list
from decoders import SPARSE_FAMILIES, floats, in_steps, note, pair, tokens
from test_large_families import (
    assert_as_good,
    check_same_in_company,
    check_spilling,
    loaded,
    median_error,
    slow_but,
)
from test_trees import check_trees

import torch_tiers as tt
from torch_tiers import kernels
from torch_tiers.engine.runners.gpu import coverage
from torch_tiers.fusion.executor import Executor
from torch_tiers.fusion.matchers import match
from torch_tiers.fusion.not_fusable import NotFusable

SOME = slow_but(SPARSE_FAMILIES, "qwen4")


@pytest.mark.parametrize("family", slow_but(SPARSE_FAMILIES, "glm-5", "qwen4", "glm-5 next"))
def test_it_is_as_good_fused_and_trees_have_the_bits_of_forward(family):
    (fused, ordinary), ids = pair(family), tokens(2, 140)
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [61, 1, 70, 1, 7]))
    check_trees(fused, (58, 121))
    assert note(fused)["fused_blocks"] == note(fused)["blocks"]
    assert note(fused)["ordinary_calls"] == {}


@pytest.mark.parametrize("family", slow_but(["deepseek v3.2", "qwen4"], "deepseek v3.2"))
def test_a_long_context_has_the_picks_of_transformers(family):
    """In fp32, over several pages of keys, where a single wrong pick shows."""
    model = floats(family, index_head_dim=128, indexer_head_dim=128)
    stack, length = model.model, 4400 if family == "qwen4" else 1200
    attention, x = stack.layers[1].self_attn, torch.randn(1, length, 128)
    executor, positions = (
        Executor(match(attention), even_if_slower=True),
        torch.arange(length)[None],
    )
    angles = stack.rotary_emb(x, positions.expand(3, 1, -1) if family == "qwen4" else positions)

    def last_rows(run):
        cache = transformers.DynamicCache(config=model.config)
        for rows in torch.arange(length).split(400):
            options = {"position_embeddings": [each[:, rows] for each in angles], "cache": cache}
            out = run(x[:, rows], options | {"attention_mask": torch.arange(rows[-1] + 2)[None]})
        return out[0]

    expected = last_rows(lambda x, options: attention(x, **options))
    actual = last_rows(lambda x, options: executor.run(attention, x, options))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors > 1e-4).sum() <= 2  # Two scores may tie within rounding.


@pytest.mark.parametrize("family", SOME)
def test_tokens_are_the_same_alone_and_batched_with_drafts_and_prefixes(family, tmp_path):
    model = loaded(tmp_path, family, ram="96MiB", context=512)
    check_same_in_company(model)


@pytest.mark.parametrize("family", slow_but(["glm-5", "qwen4"]))
def test_pages_of_both_kinds_may_spill_in_the_middle_of_an_answer(family, tmp_path):
    wide = {"kv_lora_rank": 512, "index_head_dim": 512, "indexer_head_dim": 512}
    model = loaded(tmp_path, family, wide, ram="128MiB", context=1200)
    prompt = token_list(1100 if family == "qwen4" else 300, 0)
    check_spilling(model, prompt)


@pytest.mark.parametrize("family", SOME)
def test_the_ordinary_path_goes_on_from_a_fused_cache_and_back(family):
    def run(first, second):
        cache = pickle.loads(pickle.dumps(first(ids[:, :81]).cache))
        second(ids[:, 81:86], cache=cache)
        first(ids[:, 86:91], cache=cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        return first(ids.flip(0)[:, 91:], cache=copy.deepcopy(cache)).logits.flip(0)

    (fused, ordinary), ids = pair(family), tokens(2, 130)
    exact = tt.materialize(copy.deepcopy(ordinary))(ids).logits[:, 91:]
    errors = [median_error(run(each, ordinary), exact) for each in (fused, ordinary)]
    assert errors[0] <= 1.25 * errors[1]
    assert note(fused)["ordinary_calls"] == {}


def test_a_cropped_cache_goes_on_with_the_same_bits():
    (fused, _), ids = pair("glm-5"), tokens(1, 120)
    whole = fused(ids)
    whole.cache.crop(-30)
    assert whole.cache.layers[0].index.end == 90
    assert torch.equal(fused(ids[:, 90:], cache=whole.cache).logits, whole.logits[:, 90:])


@pytest.mark.parametrize("family", slow_but(SPARSE_FAMILIES, "glm-5"))
def test_a_padded_batch_leaves_only_attention_to_torch(family):
    (fused, ordinary), ids = pair(family), tokens(2, 90)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [80, 1, 9], mask)[:, 3:])
    assert set(note(fused)["ordinary_calls"]) <= {
        "sparse attention is given padding or packed sequences"
    }
    assert note(fused)["fused_calls"] >= 3 * note(fused)["blocks"]


@pytest.mark.parametrize("kv_format", slow_but(["fp16", "int8", "q4"]))
@pytest.mark.parametrize("family", ["glm-5 next", "qwen4"])
def test_picks_are_gathered_from_pages_of_any_format(family, kv_format, tmp_path):
    model, ids = loaded(tmp_path, family, kv_format=kv_format), tokens(1, 100)
    check_trees(model, (60,))
    plain = model(ids, use_cache=False).logits[:, 40:]
    limit = 0.3 if kv_format == "q4" else 0.05
    assert median_error(in_steps(model, ids, [40, 60])[:, 40:], plain) < limit


@pytest.mark.slow
@pytest.mark.parametrize("kernel", kernels.available_kernels()[1:])
@pytest.mark.parametrize("family", ["glm-5", "qwen4", "glm-5 next"])
def test_every_instruction_set_takes_ragged_sizes(family, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    sizes = {"index_head_dim": 42, "indexer_head_dim": 42, "index_n_heads": 13, "hc_mult": 3}
    (fused, ordinary), ids = pair(family, "int8", torch.bfloat16, **sizes), tokens(2, 100)
    exact = tt.materialize(copy.deepcopy(ordinary)).float()(ids).logits
    errors = [median_error(in_steps(each, ids, [90, 1, 9]), exact) for each in (fused, ordinary)]
    assert errors[0] <= 1.25 * errors[1]
    check_trees(fused, (58,))


def test_an_indexer_that_leaves_the_last_tokens_out_is_turned_down():
    fused, _ = pair("glm-5 next", index_kpool_always_select_tail=False)
    assert note(fused)["unfused_blocks"] == {
        "the block computes something else than the pattern": 1
    }


@pytest.mark.slow
def test_an_adapter_on_an_indexer_counts():
    with torch.inference_mode(False):
        config = peft.LoraConfig(target_modules=["wk"], init_lora_weights=False, lora_alpha=256)
        ordinary = peft.get_peft_model(pair("glm-5", index_topk=8)[1], config).eval()
        fused, ids = tt.optimize(copy.deepcopy(ordinary)), tokens(2, 40)
    expected = ordinary(ids).logits
    with ordinary.disable_adapter():
        effect = median_error(ordinary(ids).logits, expected)
    assert median_error(fused(ids).logits, expected) < effect / 3
    assert note(fused)["fused_blocks"] == 3


@pytest.mark.parametrize("family", ["glm-5", "qwen4"])
def test_the_gpu_declines_their_ops(family):
    block = floats(family).model.layers[1]
    program = Executor(match(block)).bind_to(block)[0]._programs[0]
    with pytest.raises(NotFusable, match="the GPU has no kernel"):
        for op in program.ops:
            coverage.check_op(op)


@pytest.mark.slow
def test_a_plan_for_glm_5_holds_the_latent_and_the_indexers_keys(tmp_path):
    settings = {"architectures": ["GlmMoeDsaForCausalLM"], "dtype": "bfloat16"}
    (config := transformers.GlmMoeDsaConfig(num_hidden_layers=8, **settings)).save_pretrained(
        tmp_path
    )
    plan = tt.plan(tmp_path, format="q4", ram="24GiB", context=32768, dtype=torch.bfloat16)
    assert plan.kv_cache_bytes == config.num_hidden_layers * 32768 * (512 + 64 + 128) * 2
    assert plan.activation_bytes < 4 << 30
