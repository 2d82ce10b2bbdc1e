"""The blocks of encoders and encoder-decoders, against transformers' own code in fp32."""

import copy

import peft
import pytest
import torch
import transformers
from decoders import error, note
from tiny_models import ARCHITECTURES, build_tiny

import torch_tiers as tt
from torch_tiers._base.transformers_private import cache_argument

GATED = {"feed_forward_proj": "gated-gelu"}


def pair(name, format="bf16", dtype=torch.float32, **overrides):
    """In `bf16` no activation is rounded, so the two must agree closely."""
    model, inputs = build_tiny(name, **overrides)
    for weight in model.parameters():
        if weight.ndim == 2 and weight.std() < 0.03:  # Or attention would be nearly even.
            weight.data *= 5
    if "attention_mask" in inputs:
        inputs["attention_mask"][0, -3:] = 0
    ordinary = tt.quantize(model.to(dtype), format)
    return tt.optimize(copy.deepcopy(ordinary)), ordinary, inputs


def generated(model, inputs, **options):
    inputs = {k: v for k, v in inputs.items() if k != "decoder_input_ids"}
    out = transformers.GenerationMixin.generate(
        model,
        **inputs,
        **{"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False} | options,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


@pytest.mark.parametrize(
    ("name", "attention"),
    [("bert", "sdpa"), ("distilbert", "eager"), ("vit", "sdpa"), ("wav2vec2", "sdpa")],
)
def test_an_encoder_is_fused(name, attention):
    fused, ordinary, inputs = pair(name, attn_implementation=attention)
    assert error(fused(**inputs)[0], ordinary(**inputs)[0]) < 1e-5
    assert (note(fused)["fused_calls"], note(fused)["ordinary_calls"]) == (2, {})


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("t5", {}, {"num_beams": 2}),
        ("t5", GATED | {"attn_implementation": "eager"}, {}),
        ("bart", {}, {"num_beams": 2}),
        ("whisper", {}, {}),
    ],
)
def test_decoding_steps_are_fused(name, settings, options):
    fused, ordinary, inputs = pair(name, **settings)
    assert error(generated(fused, inputs, **options), generated(ordinary, inputs, **options)) < 1e-4
    assert (note(fused)["fused_calls"], note(fused)["ordinary_calls"]) == (10, {})


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_several_tokens_go_with_a_cache_and_without(name):
    def run(model):
        long = inputs | {"decoder_input_ids": inputs["input_ids"].repeat(1, 6)}
        alone = model(**long, use_cache=False, output_hidden_states=True)
        cache = {cache_argument(): model(**inputs, use_cache=True)[cache_argument()]}
        later = model(**long, **cache).logits
        return torch.cat([alone.logits, alone.decoder_hidden_states[1], later], 2)

    fused, ordinary, inputs = pair(name)
    assert error(run(fused), run(ordinary)) < 1e-4
    assert note(fused)["ordinary_calls"] == {}


def test_streamed_weights_give_the_same_bits():
    resident, _, inputs = pair("bart", "int8")
    streamed = tt.offload(copy.deepcopy(resident), ram="64MiB", policy=tt.OffloadToDisk(0))
    assert torch.equal(generated(streamed, inputs), generated(resident, inputs))
    assert note(streamed)["fused_calls"] == 10


def test_an_adapter_stays_fused_and_trains():
    _, ordinary, inputs = pair("bert")
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    ordinary = peft.get_peft_model(ordinary, config).eval()
    fused = tt.optimize(copy.deepcopy(ordinary))
    assert error(fused(**inputs).logits, ordinary(**inputs).logits) < 1e-5
    assert note(fused)["fused_calls"] == 2
    gradients = []
    for model in fused, ordinary:
        with torch.enable_grad():
            model(**inputs).logits.square().sum().backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    assert torch.equal(*gradients)


def test_hooks_and_wanted_attentions_bring_the_ordinary_path():
    fused, ordinary, inputs = pair("bert", attn_implementation="eager")
    weights = (model(**inputs, output_attentions=True).attentions[1] for model in (fused, ordinary))
    assert torch.equal(*weights)
    for model in fused, ordinary:
        model.bert.encoder.layer[0].attention.self.key.register_forward_hook(lambda m, x, y: -y)
    assert error(fused(**inputs).logits, ordinary(**inputs).logits) < 1e-5
    assert note(fused)["fused_calls"] == 1


def test_a_patched_bias_of_the_scores_runs():
    fused, ordinary, inputs = pair("t5")
    for model in fused, ordinary:
        attention = model.encoder.block[0].layer[0].SelfAttention
        attention.compute_bias = lambda tokens, length, **_: torch.zeros(1, 4, tokens, length)
    assert error(fused(**inputs).logits, ordinary(**inputs).logits) < 1e-4
    assert any("compute_bias" in reason for reason in note(fused)["ordinary_calls"])


def test_float16_is_left_to_the_code_that_clamps_it():
    fused, ordinary, inputs = pair("t5", "int8", torch.float16)
    assert torch.equal(fused(**inputs).logits, ordinary(**inputs).logits)
    assert note(fused)["fused_calls"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES[ARCHITECTURES.index("bert") :])
def test_no_architecture_changes_its_answer(name):
    fused, ordinary, inputs = pair(name)
    assert error(fused(**inputs)[0], ordinary(**inputs)[0]) < 1e-4
    if "decoder_input_ids" in inputs:
        assert error(generated(fused, inputs), generated(ordinary, inputs)) < 1e-4
    print(name, tt.report(fused).notes.get("fusion"))
