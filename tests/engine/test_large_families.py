"""Sigmoid routers, scales by position, latent attention, Mamba-2 and other recurrences."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from answers import Answer, answer, finish, scheduler_of
from answers import tokens as token_list
from decoders import HYBRID, LARGE_FAMILIES, MAMBA, floats, in_steps, note, pair, tokens
from test_trees import check_trees

import torch_tiers as tt
from torch_tiers import kernels
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.tiers.plan.placement import Tier

WITH_NEW_STATES = "deepseek v3", "llama 4", "kimi linear", "nemotron-h", "lfm2 moe", "falcon-h1"


def slow_but(families, *quick):
    return [f if f in quick else pytest.param(f, marks=pytest.mark.slow) for f in families]


def median_error(actual, expected):
    """Of the tokens. Where two experts nearly tie, any rounding sends a token to the other."""
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def assert_as_good(fused, ordinary, run):
    exact = run(tt.materialize(copy.deepcopy(ordinary)))
    assert median_error(run(fused), exact) <= 1.25 * median_error(run(ordinary), exact)


def loaded(folder, family, config=None, **options):
    floats(family, **config or {}).save_pretrained(folder)
    return tt.from_pretrained(folder, format="int8", progress=False, **options)


@pytest.mark.parametrize("family", LARGE_FAMILIES)
def test_a_padded_batch_is_as_good_fused_and_has_the_same_bits_streamed(family, tmp_path):
    def run(model):
        return in_steps(model, ids, [17, 1, 1, 5], mask)[:, 3:]

    (fused, ordinary), ids = pair(family), tokens(3, 24)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    assert_as_good(fused, ordinary, run)
    logits = run(fused)
    tt.offload(fused, ram="64MiB", policy=tt.OffloadToDisk(0.002), offload_folder=tmp_path)
    assert torch.equal(run(fused), logits)
    assert tt.report(fused).bytes_read > 0
    assert note(fused)["fused_blocks"] == note(fused)["blocks"]
    assert note(fused)["ordinary_calls"] == {} == tt.report(fused).fallbacks


@pytest.mark.parametrize("family", LARGE_FAMILIES)
def test_trees_of_guesses_have_the_bits_of_forward(family):
    check_trees(pair(family, "q4", torch.bfloat16)[0], (58, 121))


def check_same_in_company(model):
    """Batched, with drafts and prefixes. Gives the engine's note."""
    start = token_list(150, 0)
    prompts = [start + token_list(3, 1), start[:9] * 2, start + token_list(40, 2)]
    alone = [answer(Scheduler(Engine.of(model), 1), each, 12, owner=None) for each in prompts]
    scheduler = scheduler_of(model, 3, Speculation.of(Engine.of(model)))
    for _ in range(2):
        asked = [Answer(scheduler, each, 12) for each in prompts]
        finish(scheduler)
        assert [each.tokens for each in asked] == [each.tokens for each in alone]
    told = Engine.of(model).note
    assert told["runner"] == "native" and told["reused_tokens"] > 250
    return told


def check_spilling(model, prompt):
    expected = answer(Scheduler(Engine.of(model), 1), prompt, 6, owner=None).tokens
    asked = Answer(scheduler := scheduler_of(model), prompt, 6)
    with scheduler.working():
        while scheduler.running or scheduler.waiting:
            scheduler.advance()
            scheduler.engine.pool.space.give_way(Tier.RAM, 1 << 40)
    assert scheduler.engine.pool.space.moves > 0
    assert (asked.tokens, Engine.of(model).note["runner"]) == (expected, "native")


@pytest.mark.parametrize("family", slow_but(WITH_NEW_STATES, "deepseek v3", "falcon-h1"))
def test_tokens_are_the_same_alone_and_batched_with_drafts_and_prefixes(family, tmp_path):
    model = loaded(tmp_path, family, ram="96MiB", context=512)
    told = check_same_in_company(model)
    assert sum(each["accepted"] for each in told["drafters"].values()) > 0


@pytest.mark.parametrize("family", ["deepseek v3", "falcon-h1"])
def test_pages_may_spill_in_the_middle_of_an_answer(family, tmp_path):
    wide = {"kv_lora_rank": 512} if "deepseek" in family else {"head_dim": 256}
    model, prompt = loaded(tmp_path, family, wide, ram="96MiB", context=512), token_list(300, 0)
    check_spilling(model, prompt)


@pytest.mark.parametrize(("kv_format", "limit"), [("fp16", 0.02), ("int8", 0.03), ("q4", 0.2)])
def test_a_latent_lies_in_pages_of_any_format(kv_format, limit, tmp_path):
    model = loaded(tmp_path, "deepseek v3", {"attention_bias": True}, kv_format=kv_format)
    check_trees(model, (60,))
    ids = tokens(1, 70)
    cache, plain = model(ids).cache, model(ids, use_cache=False).logits[:, 40:]
    assert [each.shape[1:] for each in (cache.layers[0].keys, cache.layers[0].values)] == [
        (1, 70, 96),
        (1, 70, 16),
    ]
    assert median_error(in_steps(model, ids, [40, 30])[:, 40:], plain) < limit


@pytest.mark.parametrize("family", WITH_NEW_STATES)
def test_the_ordinary_path_goes_on_from_a_fused_cache_and_back(family):
    def run(first, second):
        cache = pickle.loads(pickle.dumps(first(ids[:, :70]).cache))
        second(ids[:, 70:75], cache=cache)
        return first(ids[:, 75:], cache=cache).logits

    (fused, ordinary), ids = pair(family), tokens(2, 90)
    exact = tt.materialize(copy.deepcopy(ordinary))(ids).logits[:, 75:]
    errors = [median_error(run(each, ordinary), exact) for each in (fused, ordinary)]
    assert errors[0] <= 1.25 * errors[1]


@pytest.mark.parametrize("padding", [0, 600])
def test_the_ordinary_path_expands_a_long_latent_a_run_at_a_time(padding, tmp_path):
    exact, ids = floats("deepseek v3", first_k_dense_replace=2), tokens(1, 700)
    exact.save_pretrained(tmp_path)
    model, lengths = tt.from_pretrained(tmp_path, format=None, progress=False), []
    up = model.model.layers[0].self_attn.kv_b_proj
    up.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[2]))
    mask = (torch.arange(700) >= padding).long()[None]
    logits = in_steps(model, ids, [690, 9, 1], mask)[:, padding:]
    expected = exact(ids, attention_mask=mask).logits[:, padding:]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    assert max(lengths) == 512


@pytest.mark.slow
def test_a_plan_for_deepseek_v3_holds_only_the_latent(tmp_path):
    settings = {"architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16"}
    transformers.DeepseekV3Config(max_position_embeddings=163840, **settings).save_pretrained(
        tmp_path
    )
    plan = tt.plan(tmp_path, format="q4", ram="16GiB", context=32768, dtype=torch.bfloat16)
    assert plan.kv_cache_bytes == 61 * 32768 * (512 + 64) * 2
    assert plan.activation_bytes < 1 << 30


@pytest.mark.slow
@pytest.mark.parametrize("kernel", kernels.available_kernels()[1:])
@pytest.mark.parametrize("family", WITH_NEW_STATES)
def test_every_instruction_set_passes_the_probe_at_ragged_sizes(family, kernel, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", kernel)
    latent = {"kv_lora_rank": 75, "qk_rope_head_dim": 10, "head_dim": 10}
    sizes = {"deepseek v3": latent, "kimi linear": latent | {"linear_head_dim": 21}}
    (fused, ordinary), ids = pair(family, **sizes.get(family, {})), tokens(2, 80)
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [70, 1, 9]))
    check_trees(fused, (58,))


def test_beams_reorder_both_states_of_a_hybrid_layer():
    (fused, _), ids, order = pair("falcon-h1"), tokens(3, 10), torch.tensor([2, 0, 0])
    cache = fused(ids[:, :9]).cache
    cache.reorder_cache(order)
    assert torch.equal(fused(ids[order, 9:], cache=cache).logits, fused(ids[order]).logits[:, 9:])


def test_a_limit_on_time_steps_keeps_mamba_on_the_ordinary_path():
    fused, _ = pair("granitemoehybrid", **MAMBA | HYBRID, time_step_limit=(0.0, 0.5))
    assert note(fused)["unfused_blocks"] == {"the time steps have a limit": 1}


@pytest.mark.parametrize("target", ["q_b_proj", "kv_b_proj"])
def test_an_adapter_on_latent_attention_counts(target):
    with torch.inference_mode(False):
        config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, lora_alpha=32)
        ordinary = peft.get_peft_model(pair("deepseek v3")[1], config).eval()
        fused, ids = tt.optimize(copy.deepcopy(ordinary)), tokens(2, 16)
    assert median_error(fused(ids).logits, ordinary(ids).logits) < 0.05
    refused = {"kv_b_proj has an adapter or a bias": 2} if target == "kv_b_proj" else {}
    assert note(fused)["unfused_blocks"] == refused
