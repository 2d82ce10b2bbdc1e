"""LoRA adapters stay on the fused path, however they are switched."""

import copy

import pytest
import torch
from decoders import error, in_steps, note, pair, tokens

import torch_tiers as tt
from torch_tiers._base import peft_private

peft = pytest.importorskip("peft")


def adapted(family="llama", **settings):
    """A fused and an ordinary model with the same two adapters."""
    models = []
    for model in pair(family):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "fan_in_fan_out": family == "gpt2"} | settings
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
        targets = ["c_attn"] if family == "gpt2" else ["v_proj", "down_proj"]
        model.add_adapter("other", peft.LoraConfig(r=19, target_modules=targets, **options))
        models.append(model.eval())
    return models


def run(model):
    return in_steps(model, torch.arange(3, 15).view(2, 6), [4, 1, 1])


def assert_fused_and_alike(fused, ordinary):
    assert error(run(fused), run(ordinary)) < 0.02
    assert note(fused.base_model.model)["ordinary_calls"] == {}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3.5"])
def test_an_adapter_on_every_layer_matches(family):
    fused, ordinary = adapted(family)
    assert_fused_and_alike(fused, ordinary)


def scale(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(3)


SWITCHES = {
    "another": lambda model: model.set_adapter("other"),
    "both": lambda model: model.base_model.set_adapter(["default", "other"]),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "scaled": scale,
    "trained": lambda model: [p.mul_(2) for n, p in model.named_parameters() if "lora_B" in n],
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_takes_effect_at_the_next_call(switch):
    fused, ordinary = adapted()
    before = run(fused)
    SWITCHES[switch](fused), SWITCHES[switch](ordinary)
    assert error(run(fused), before) > 0.1
    assert_fused_and_alike(fused, ordinary)


def test_a_merged_adapter_counts_once_and_unmerges_when_disabled():
    fused, _ = adapted()
    expected = run(fused)
    with fused.disable_adapter():
        base = run(fused)
    fused.merge_adapter()
    assert error(run(fused), expected) < 0.1 < error(base, expected)
    with fused.disable_adapter():
        assert error(run(fused), base) < 0.1


def test_weights_that_a_merge_widens_and_an_unmerge_packs_stay_fused():
    def steps(model):
        return in_steps(model, torch.arange(3, 9).view(1, 6), [4, 1, 1])

    fused, ordinary = adapted()
    before = steps(fused)
    fused.merge_adapter(), ordinary.merge_adapter()
    assert error(steps(fused), steps(ordinary)) < 1e-4 < error(steps(fused), before)
    fused.unmerge_adapter()
    assert torch.equal(steps(fused), before)
    assert note(fused.base_model.model)["ordinary_calls"] == {}


def test_a_peft_that_keeps_its_switches_elsewhere_is_refused(monkeypatch):
    fused, _ = adapted()
    monkeypatch.setattr(peft_private, "_SWITCHES", ("_renamed",))
    with pytest.raises(tt.TiersError, match="has no _renamed"):
        run(fused)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_a_variant_of_lora_takes_the_ordinary_path(settings):
    fused, ordinary = adapted(init_lora_weights=True, **settings)
    assert torch.equal(run(fused), run(ordinary))
    assert note(fused.base_model.model)["fused_calls"] == 0


def test_an_adapter_for_each_sample_takes_the_ordinary_path():
    ids, names = tokens(), ["default", "other"]
    actual, expected = (model(ids, adapter_names=names).logits for model in adapted())
    assert torch.equal(actual, expected)


def test_dropout_in_training_mode_takes_the_ordinary_path():
    fused, _ = adapted(lora_dropout=0.5)
    fused.base_model.model.model.layers[0].mlp.up_proj.lora_dropout.train()
    assert not torch.equal(run(fused), run(copy.deepcopy(fused).eval()))
