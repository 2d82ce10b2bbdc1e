"""Our implementation of transformers' experts, beside each model's own loop over plain weights."""

import copy
import pickle
import subprocess
import sys

import peft
import pytest
import torch
from tiny_models import build_tiny
from twins import relative_error

import torch_tiers as tt
from torch_tiers.quant.weight import Weight

FAMILIES = ["mixtral", "qwen2_moe", "gpt_oss", "olmoe", "deepseek_v3"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def twins(family):
    model, inputs = build_tiny(family)
    for name, weight in model.named_parameters():
        if "experts" in name:
            torch.nn.init.normal_(weight, std=0.1)
    plain = tt.materialize(copy.deepcopy(tt.quantize(model, "int8")))
    plain.set_experts_implementation("eager")
    return model, plain, inputs


@pytest.fixture
def unpacked_rows(monkeypatch):
    """The most rows of any stack that have been held as floats at once, as a share of it."""
    shares, tiles = [0.0], Weight.tiles

    def noted(weight, start, stop, *args, **kwargs):
        if len(weight.layout.shape) == 3:
            shares.append((stop - start) / weight.layout.rows)
        return tiles(weight, start, stop, *args, **kwargs)

    monkeypatch.setattr(Weight, "tiles", noted)
    return shares


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_experts_give_what_the_models_own_loop_gives(family):
    model, plain, inputs = twins(family)
    assert model.get_experts_implementation()[""] == "torch_tiers"
    experts, own = (each.model.layers[-1].mlp.experts for each in (model, plain))
    x, (weights, picks) = torch.randn(9, 64), torch.rand(9, 4).topk(2)
    assert relative_error(experts(x, picks, weights), own(x, picks, weights)) < 0.02
    # Where two experts nearly tie, rounding sends a token to the other one.
    ours, theirs = (each(**inputs).logits for each in (model, plain))
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() < 0.03
    assert not tt.report(model).fallbacks


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_on_the_experts_trains_and_unpacks_no_stack(family, unpacked_rows):
    model, plain, inputs = twins(family)
    results = []
    for each in (plain, model):
        unpacked_rows[:] = [0.0]
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=[], target_parameters=STACKS, init_lora_weights=False
        )
        each = peft.get_peft_model(each, config)
        experts = each.model.model.layers[-1].mlp.experts
        x, (weights, picks) = torch.randn(9, 64).requires_grad_(), torch.rand(9, 4).topk(2)
        out = experts(x, picks, weights)
        out.square().sum().backward()
        learnt = [p.grad.flatten() for p in experts.parameters() if p.requires_grad]
        results.append((out, x.grad, torch.cat(learnt)))
    for ours, theirs in zip(results[1], results[0], strict=True):
        assert relative_error(ours, theirs) < 0.03
    each(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert max(unpacked_rows) <= 1 / 4


def test_lora_on_the_experts_has_the_same_gradients_when_blocks_are_recomputed():
    model, _, inputs = twins("mixtral")
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=STACKS, init_lora_weights=False
    )
    model, gradients = peft.get_peft_model(model, config).train(), []
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    for strategy in (tt.NoCheckpoint(), tt.RecomputeAll()):
        tt.checkpoint(model, strategy)
        loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        gradients.append(torch.autograd.grad(loss, learning))
    torch.testing.assert_close(*gradients)


def test_a_stack_with_an_update_acts_as_their_sum_anywhere_else():
    stack = tt.quantize(torch.nn.ParameterList([torch.randn(4, 64, 64)]), "int8")[0]
    left, right = torch.randn(4, 64, 2, requires_grad=True), torch.randn(4, 2, 64)
    expected = stack.dequantize() + 0.5 * left @ right
    total = torch.baddbmm(stack, left, right, alpha=0.5)
    torch.testing.assert_close(total[1] * 2, expected[1] * 2)
    gradients = [torch.autograd.grad(each.sum(), left) for each in (total, expected)]
    torch.testing.assert_close(*gradients)


def test_the_callers_choice_stands_and_materialize_takes_ours_away():
    model, _ = build_tiny("mixtral")
    model.set_experts_implementation("eager")
    assert tt.quantize(model, "int8").get_experts_implementation() == {"": "eager"}
    model = tt.materialize(tt.quantize(build_tiny("mixtral")[0], "int8"))
    assert model.get_experts_implementation() == {"": "grouped_mm"}


@pytest.mark.slow
def test_a_pickled_mixture_runs_in_a_fresh_process():
    model, _, inputs = twins("mixtral")
    given = pickle.dumps((model, inputs, model(**inputs).logits.detach()))
    code = (
        "import pickle, sys; model, inputs, logits = pickle.load(sys.stdin.buffer);"
        "assert model(**inputs).logits.equal(logits)"
    )
    subprocess.run([sys.executable, "-c", code], input=given, check=True)


@pytest.mark.parametrize("calibration", [None, [torch.arange(3, 150).repeat(2, 1)]])
@torch.no_grad()
def test_experts_stored_inputs_first_load_into_the_kernels_order(tmp_path, calibration):
    plain, inputs = build_tiny("gpt_oss")
    plain.save_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format="q4", context=32, calibration=calibration)
    ours, theirs = (each.model.layers[0].mlp.experts.down_proj for each in (model, plain))
    assert relative_error(ours.dequantize(), theirs) < 0.2
    model(**inputs)
    assert not tt.report(model).fallbacks
