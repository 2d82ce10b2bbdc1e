"""What the fused path does not cover takes the ordinary one, and the report says so."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers
from decoders import assert_as_good, floats, in_steps, note, pair, tokens
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import torch_tiers as tt


def assert_ordinary(fused, ordinary, run, reason):
    assert torch.equal(run(fused), run(ordinary))
    (told,) = note(fused)["ordinary_calls"]
    assert reason in told


@pytest.mark.parametrize(
    ("surroundings", "reason"),
    [
        (torch.enable_grad, "gradients"),
        (lambda: torch.autocast("cpu"), "autocast"),
        (lambda: FlopCounterMode(display=False), "mode"),
    ],
)
def test_surroundings_that_change_or_watch_ops(surroundings, reason):
    ids, models = tokens(), pair()
    with surroundings():
        assert_ordinary(*models, lambda model: model(ids).logits, reason)


def test_gradients_reach_the_norms():
    def gradient(model):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        return model.model.layers[0].input_layernorm.weight.grad

    ids = tokens()
    assert_ordinary(*pair(), gradient, "gradients")


def test_training_mode():
    ids = tokens()
    assert_ordinary(*pair(), lambda model: model.train()(ids).logits, "training")


def test_attention_alone_in_training_mode_drops_out():
    def run(model):
        for block in model.model.layers:
            block.self_attn.train()
        torch.manual_seed(1)
        return in_steps(model, ids, [11, 1])

    ids = tokens()
    assert_ordinary(*pair(attention_dropout=0.5), run, "training")


def test_a_bias_that_is_a_plain_attribute():
    def run(model):
        for block in model.model.layers:
            del block.mlp.down_proj.bias
            block.mlp.down_proj.bias = torch.ones(128)
        return in_steps(model, ids, [11, 1])

    ids = tokens()
    assert_ordinary(*pair(), run, "no parameter")


def test_attention_outputs():
    ids, models = tokens(), pair(attn_implementation="eager")
    assert_ordinary(*models, lambda m: m(ids, output_attentions=True).attentions[1], "attention")


def test_attention_that_is_not_causal():
    ids = tokens()
    assert_ordinary(*pair(), lambda model: model(ids, is_causal=False).logits, "is_causal")


def test_an_argument_that_no_block_reads_keeps_the_fused_path():
    (fused, _), ids = pair(), tokens()
    expected = fused.generate(ids, max_new_tokens=3)
    assert torch.equal(fused(ids, tokenizer=object()).logits, fused(ids).logits)
    assert torch.equal(fused.generate(ids, max_new_tokens=3, tokenizer=object()), expected)
    assert note(fused)["ordinary_calls"] == {}


def test_an_argument_that_attention_reads():
    ids, bias = tokens(), torch.randn(1, 4, 12, 12)
    assert_ordinary(*pair(), lambda model: model(ids, position_bias=bias).logits, "position_bias")


def test_a_strided_mask():
    ids, mask = tokens(), torch.ones(2, 1, 12, 12, dtype=torch.bool).triu().mT
    # Over the pages of a cache, the ordinary path would attend natively, with other roundings.
    options = {"attention_mask": mask, "use_cache": False}
    assert_ordinary(*pair(), lambda model: model(ids, **options).logits, "mask")


@pytest.mark.parametrize("name", ["self_attn", "mlp.act_fn", "self_attn.k_proj", "input_layernorm"])
def test_a_hook_inside_a_block_fires_until_it_is_removed(name):
    (fused, _), seen = pair(), []
    part = fused.model.layers[1].get_submodule(name)
    with part.register_forward_hook(lambda *_: seen.append(name)):
        fused(tokens())
    fused(tokens())
    assert seen == [name]
    assert note(fused)["fused_calls"] == 3
    assert note(fused)["ordinary_calls"] == {"a module inside the block has a hook": 1}


def test_a_global_hook_sees_every_module():
    (fused, _), seen = pair(), set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.add(module)):
        fused(tokens())
    assert seen >= set(fused.model.layers[0].modules())


def test_a_hook_on_a_block_and_hidden_states_keep_the_fused_path():
    def run(model):
        with model.model.layers[0].register_forward_hook(lambda _, __, out: out * 2):
            return torch.stack(model(ids, output_hidden_states=True).hidden_states)

    ids = tokens()
    assert_as_good(*pair(), run)


def test_a_patched_forward():
    def run(model):
        for block in model.model.layers:
            block.mlp.forward = lambda x: x
        return model(ids).logits

    ids = tokens()
    assert_ordinary(*pair(), run, "patched")


def test_eager_attention_that_does_more_than_the_pattern_is_left_alone(monkeypatch):
    def halved(module, query, *args, **kwargs):
        return eager(module, query / 2, *args, **kwargs)

    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", halved)
    ids, (fused, ordinary) = tokens(), pair(attn_implementation="eager")
    assert type(fused.model.layers[0].self_attn) is modeling_llama.LlamaAttention
    assert_as_good(fused, ordinary, lambda model: model(ids).logits)


def test_later_changes_to_weights_and_settings_take_effect():
    ids, models = tokens(), pair()
    for model in models:
        model(ids)
        first, second = model.model.layers
        first.self_attn.scaling *= 3
        first.input_layernorm.weight.data = first.input_layernorm.weight * 2
        second.mlp.up_proj.weight.data *= -1
        second.mlp.down_proj.weight = first.mlp.down_proj.weight
        second.self_attn.o_proj.bias = nn.Parameter(torch.ones(128))
        tt.quantize(first, "q4")
        model.bfloat16()
    assert_as_good(*models, lambda model: model(ids).logits)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"hidden_act": "mish"}, "activation"),
        ("olmo", {"clip_qkv": 8.0}, "something else"),
        ("bitnet", {}, "other parts"),
    ],
)
def test_a_block_that_only_looks_alike_is_left_alone(family, settings, reason):
    fused, ordinary = pair(family, **settings)
    assert type(fused.model.layers[0]) is type(ordinary.model.layers[0])
    assert note(fused)["fused_blocks"] == 0
    (told,) = note(fused)["unfused_blocks"]
    assert reason in told


def test_a_scale_that_grows_with_the_length_of_the_cache_is_kept():
    settings = {"no_rope_layers": [0, 0], "moe_layers": [], "intermediate_size_mlp": 256}
    ids, models = tokens(1, 40), pair("llama4_text", floor_scale=8, attn_scale=2.0, **settings)
    assert_as_good(*models, lambda model: model(ids).logits)


@pytest.mark.parametrize(("format", "reason"), [(None, "are in fp32"), ("nf4", "not read nf4")])
def test_other_formats_are_left_alone(format, reason):
    model = tt.optimize(tt.quantize(floats(), format) if format else floats())
    ((told, count),) = note(model)["unfused_blocks"].items()
    assert reason in told
    assert (count, note(model)["fused_halves"]) == (2, 0)


def test_the_reference_kernels_are_left_alone(monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "reference")
    assert note(pair()[0])["unfused_blocks"] == {"the native kernels are not in use": 2}


def test_loading_fuses_unless_told_not_to_and_reads_nothing_for_it(tmp_path):
    floats(hidden_size=512, intermediate_size=8192, num_hidden_layers=8).save_pretrained(
        tmp_path / "model"
    )
    options = {"format": "int8", "ram": "80MiB", "context": 16, "offload_folder": tmp_path}
    plain = tt.from_pretrained(tmp_path / "model", optimize=False, **options)
    fused = tt.from_pretrained(tmp_path / "model", **options)
    assert "fusion" not in tt.report(plain).notes
    assert tt.report(fused).bytes_read == tt.report(plain).bytes_read
    assert tt.report(fused).disk_bytes > 0
    assert type(fused) is transformers.LlamaForCausalLM
    assert "fused blocks: 8" in str(tt.report(fused))
    assert json.loads(json.dumps(note(fused))) == note(fused)


def test_the_probe_draws_no_random_numbers():
    model, state = tt.quantize(floats(), "q4"), torch.get_rng_state()
    assert note(tt.optimize(model))["fused_blocks"] == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_independent(duplicate):
    (fused, _), ids = pair(), tokens()
    expected, twin = fused(ids).logits, duplicate(fused)
    fused.model.layers[0].mlp.up_proj.weight.data *= -1
    assert torch.equal(twin(ids).logits, expected)
    earlier = 2 if duplicate is copy.deepcopy else 0  # A pickle holds no counts.
    assert (note(fused)["fused_calls"], note(twin)["fused_calls"]) == (2, earlier + 2)


def test_materialize_leaves_no_trace():
    fused, ordinary = pair()
    tt.materialize(tt.optimize(fused))
    tt.materialize(ordinary)
    for ours, theirs in zip(fused.modules(), ordinary.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_no_cycle_keeps_the_weights_alive():
    fused, _ = pair()
    gc.collect()
    gc.disable()
    try:
        fused(tokens())
        projection = weakref.ref(fused.model.layers[0].mlp.up_proj)
        del fused
        assert projection() is None
    finally:
        gc.enable()
