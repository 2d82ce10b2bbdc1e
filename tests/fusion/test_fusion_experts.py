"""Mixtures of experts in the native program."""

import copy

import pytest
import torch
from decoders import floats, in_steps, note, pair, tokens

import torch_tiers as tt

EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64}
FINE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MIXTURES = {
    "granitemoe": EXPERTS | {"num_local_experts": 8, "residual_multiplier": 0.3},
    "mixtral": EXPERTS | {"num_local_experts": 8},
    "qwen3_moe": FINE | {"norm_topk_prob": True},
    "qwen2_moe": FINE | {"shared_expert_intermediate_size": 96},
    "olmoe": EXPERTS | {"num_experts": 8},
    "qwen3_5_moe_text": FINE
    | {"shared_expert_intermediate_size": 96, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gpt_oss": EXPERTS | {"num_local_experts": 8, "sliding_window": 8},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    | {"moe_intermediate_size": 64, "vocab_size_per_layer_input": 160, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 32, "layer_types": ["sliding_attention", "full_attention"]},
}


def median_error(actual, expected):
    """Of the tokens. Where two experts nearly tie, any rounding sends a token to the other."""
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_is_as_good_fused_and_gives_the_same_bits_streamed(family, tmp_path):
    format = "mxfp4" if family == "gpt_oss" else "int8"
    fused, ordinary = pair(family, format, **MIXTURES[family])
    ids, steps = tokens(4, 16), [12, 1, 1, 1, 1]
    exact = in_steps(tt.materialize(copy.deepcopy(ordinary)), ids, steps)
    logits = in_steps(fused, ids, steps)
    assert median_error(logits, exact) <= 1.25 * median_error(in_steps(ordinary, ids, steps), exact)
    assert note(fused)["fused_blocks"] == 2
    tt.offload(fused, ram="64MiB", policy=tt.OffloadToDisk(0.002), offload_folder=tmp_path)
    assert torch.equal(in_steps(fused, ids, steps), logits)
    assert tt.report(fused).bytes_read > 0
    assert note(fused)["ordinary_calls"] == {} == tt.report(fused).fallbacks


def test_float_experts_are_fused_for_a_token():
    ordinary = floats("mixtral", **MIXTURES["mixtral"]).bfloat16()
    fused, ids = tt.optimize(copy.deepcopy(ordinary)), tokens(4, 6)
    exact = in_steps(copy.deepcopy(ordinary).float(), ids, 1)
    errors = [median_error(in_steps(model, ids, 1), exact) for model in (fused, ordinary)]
    assert errors[0] <= 1.25 * errors[1]


def test_a_router_with_another_rule_gives_its_picks_to_the_native_experts(monkeypatch, tmp_path):
    model = tt.quantize(
        floats("mixtral", **MIXTURES["mixtral"] | {"num_experts_per_tok": 3}), "int8"
    )
    router = type(model.model.layers[0].mlp.gate)
    forward = router.forward

    def doubled(self, x):
        logits, weights, picks = forward(self, x)
        picks[::2, 2] = picks[::2, 0]  # A table of picks may name an expert twice.
        return logits, 2 * weights, picks

    monkeypatch.setattr(router, "forward", doubled)
    fused, ids = tt.optimize(copy.deepcopy(model)), tokens(4, 16)
    assert (note(fused)["fused_blocks"], note(fused)["fused_halves"]) == (0, 4)
    exact, logits = tt.materialize(copy.deepcopy(model))(ids).logits, fused(ids).logits
    assert median_error(logits, exact) <= 1.25 * median_error(model(ids).logits, exact)
    tt.offload(fused, ram="64MiB", policy=tt.OffloadToDisk(0.002), offload_folder=tmp_path)
    assert torch.equal(fused(ids).logits, logits)
    assert (note(fused)["fused_calls"], note(fused)["ordinary_calls"]) == (8, {})


def test_a_later_change_to_the_number_of_picks_in_the_config_takes_effect():
    ids, models = tokens(), pair("gemma4_text", **MIXTURES["gemma4_text"])
    for model in models:
        model(ids)
        model.config.top_k_experts = 4
    assert median_error(*(model(ids).logits for model in models)) < 0.02
    assert note(models[0])["fused_calls"] == 4


@pytest.mark.parametrize("in_config", [False, True])
def test_router_logits_are_given_when_they_are_wanted(in_config):
    fused, ordinary = pair("mixtral", **MIXTURES["mixtral"], output_router_logits=in_config)
    ids, options = tokens(), {} if in_config else {"output_router_logits": True}
    ours, theirs = (model(ids, **options).router_logits for model in (fused, ordinary))
    assert len(ours) == 2 and all(map(torch.equal, ours, theirs))


def test_a_nan_spreads_through_the_router():
    fused, _ = pair("mixtral", **MIXTURES["mixtral"])
    fused.model.layers[1].mlp.gate.weight[5, 0] = torch.nan
    assert fused(tokens()).logits.isnan().all()
    assert note(fused)["fused_calls"] == 2
