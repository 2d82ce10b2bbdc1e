"""A block's parts train natively only where that is proved, and to the same gradients."""

import copy
import pickle

import pytest
import torch
from training_subjects import LiveBytes, gradients, language_model, tokens, with_lora
from transformers.models.llama import modeling_llama

import torch_tiers as tt
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.training import gradient_probe, parts
from torch_tiers.fusion.training.block import fuse_training

IDS = tokens(2, 24)
PADDED = torch.ones_like(IDS)
PADDED[0, :11] = PADDED[1, -5:] = 0
PACKED = torch.cat([torch.arange(9), torch.arange(15)]).expand(2, -1)
NATIVE = dict.fromkeys(("LlamaRMSNorm", "Linear", "LlamaAttention", "LlamaMLP"), "native")


def loss_with(**inputs):
    return lambda model: model(input_ids=IDS, labels=IDS, **{"use_cache": False} | inputs).loss


def small(kind="llama", **options):
    return language_model(kind, num_hidden_layers=2, **options)


def fused(model):
    fuse_training(model)
    return tt.checkpoint(model, tt.EveryN(2))


def note_of(model):
    return tt.report(model).notes["native_backward"]


def assert_same(model, plain, loss=None, **tolerances):
    loss = loss or loss_with()
    torch.testing.assert_close(gradients(model, loss), gradients(plain, loss), **tolerances)


@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        ("llama", {"attention_bias": True}, {"attention_mask": PADDED}),
        ("qwen3", {"head_dim": 8}, {"position_ids": PACKED}),
        ("mistral", {"sliding_window": 6}, {"num_items_in_batch": 40}),
        ("gemma3_text", {"head_dim": 8}, {}),
        ("phi3", {"partial_rotary_factor": 0.5}, {}),
        ("olmo2", {}, {}),
    ],
)
def test_every_weight_gets_the_gradient_of_the_models_own_code(kind, options, inputs):
    model = fused(small(kind, **options))
    assert_same(model, small(kind, **options), loss_with(**inputs))
    assert [*note_of(model).values()] == ["native"] * 3


@pytest.mark.parametrize(
    "options", [{}, {"target_modules": "all-linear", "lora_dropout": 0.3, "use_rslora": True}]
)
def test_adapters_get_the_same_gradients_and_the_same_dropout(options):
    model = with_lora(fused(small()), **options)
    assert_same(model, with_lora(small(), **options))
    assert note_of(model) == NATIVE


def test_under_autocast_and_transformers_checkpointing():
    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_with()(model)

    model = with_lora(fused(small()))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same(model, with_lora(small()), loss, rtol=0.03, atol=3e-4)
    assert note_of(model) == NATIVE


def test_second_derivatives_beside_eager_attention():
    def penalty(model):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        slopes = torch.autograd.grad(loss_with()(model), weights, create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    model, plain = small(), small()
    for each in model, plain:
        each.set_attn_implementation("eager")
    fuse_training(model)
    assert_same(with_lora(model), with_lora(plain), penalty, rtol=1e-3, atol=1e-6)
    assert note_of(model)["LlamaMLP"] == "native" != note_of(model)["LlamaAttention"]


@pytest.mark.parametrize(
    ("options", "lora", "inputs", "part", "reason"),
    [
        ({"attention_dropout": 1e-6}, {}, {}, "LlamaAttention", "random numbers"),
        ({}, {}, {"is_causal": False}, "LlamaAttention", "is_causal"),
        ({}, {}, {"use_cache": True}, "LlamaAttention", "cache"),
        ({}, {"use_dora": True}, {}, "Linear", "DoRA"),
        ({"hidden_act": "relu"}, {}, {}, "LlamaMLP", "no native backward"),
    ],
)
def test_what_is_not_proved_runs_its_own_code(options, lora, inputs, part, reason):
    model = with_lora(small(**options), **lora)
    fuse_training(model)
    assert_same(model, with_lora(small(**options), **lora), loss_with(**inputs))
    assert reason in note_of(model)[part] and note_of(model)["LlamaRMSNorm"] == "native"


def test_a_hook_or_a_patch_that_comes_later_is_honoured(monkeypatch):
    model, plain = fused(small()), small()
    assert_same(model, plain)
    for each in model, plain:
        each.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: y * 3)
    assert_same(model, plain)
    assert "has a hook" in note_of(model)["LlamaDecoderLayer"]
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert_same(model, plain)
    assert "rotate_half is patched" in note_of(model)["LlamaDecoderLayer"]


def test_a_block_is_recomputed_as_it_ran_though_its_mode_or_hook_is_gone():
    def watched(model):
        with LiveBytes():
            return loss_with()(model)

    def hooked(model):
        with model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: y * 3):
            return loss_with()(model)

    for loss in watched, hooked:
        assert_same(fused(small()), small(), loss)


def test_the_probe_compares_gradients_too():
    class Stopped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))

    mlp = small().model.layers[0].mlp
    gradient_probe.check(mlp, part := next(parts.guesses(mlp)))
    with pytest.raises(NotFusable, match="something else"):
        gradient_probe.check(Stopped(mlp.config), part)


def test_a_loaded_model_and_its_copies_train_natively_unless_told_not_to(tiny_lm):
    options = {"format": "fp32", "ram": "2GiB", "context": 32, "batch": 2, "training": True}
    plain = tt.from_pretrained(tiny_lm, optimize=False, **options)
    assert "native_backward" not in tt.report(plain).notes
    model = tt.from_pretrained(tiny_lm, **options)

    def loss(model):
        return model(input_ids=IDS % 256, labels=IDS % 256).loss

    assert_same(model, plain, loss)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(other, plain, loss)
        assert [*note_of(other).values()] == ["native"] * 3
