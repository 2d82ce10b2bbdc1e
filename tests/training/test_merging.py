import json

import peft
import pytest
import torch
import transformers
from tuning_subjects import TOKENS, plain, save_llama, streamed, with_lora

import torch_tiers as tt
from torch_tiers.integrations.huggingface.convert import convert

QUERY = "model.layers.0.self_attn.q_proj.weight"


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS[:2]).logits


def saved_adapter(model, folder, size=1.0, **options):
    """Every trainable tensor is moved away from its start, as by training."""
    model = with_lora(model, **options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.02)
                weight.mul_(size if "lora_B" in name else 1)
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 3}},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["embed_tokens", "up_proj"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"target_modules": ["lm_head"]},
        {"bias": "all", "lora_bias": True},
        *({"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_a_float_export_computes_what_the_adapted_model_does(tmp_path, options):
    base = save_llama(tmp_path / "base", attention_bias=True)
    adapted = saved_adapter(plain(base), tmp_path / "adapter", **options)
    convert(base, tmp_path / "merged", format="fp32", adapter=tmp_path / "adapter")
    torch.testing.assert_close(
        logits(plain(tmp_path / "merged")), logits(adapted), atol=1e-4, rtol=0
    )
    assert not torch.allclose(logits(adapted), logits(plain(base)), atol=1e-2)


@pytest.mark.parametrize("use_dora", [False, True])
def test_weights_stored_as_in_by_out_merge(tmp_path, use_dora):
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    options = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": use_dora}
    adapted = saved_adapter(plain(tmp_path / "base"), tmp_path / "adapter", **options)
    for format in ("fp32", "int8"):
        convert(tmp_path / "base", tmp_path / format, format=format, adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(plain(tmp_path / "fp32")), logits(adapted), atol=1e-4, rtol=0)
    name = "transformer.h.1.attn.c_attn.weight"
    packed = tt.from_pretrained(tmp_path / "int8").state_dict()[name]
    assert packed.error(adapted.merge_and_unload().state_dict()[name]) < 0.01


@pytest.fixture
def faint(tiny_lm, tmp_path):
    """A packed model, an adapter far below its quantization step, and the query weight's sum."""
    convert(tiny_lm, tmp_path / "packed", format="q4")
    model = saved_adapter(streamed(tmp_path / "packed"), tmp_path / "adapter", size=1e-3)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    base, change = layer.base_layer.weight.dequantize(), layer.get_delta_weight("default").detach()
    assert 0 < change.abs().max() < base.abs().max() / 8 / 20
    return model, base, change


def test_a_float_export_keeps_a_change_below_the_quantization_step(faint, tmp_path):
    _, base, change = faint
    convert(tmp_path / "packed", tmp_path / "merged", format="fp32", adapter=tmp_path / "adapter")
    kept = plain(tmp_path / "merged").state_dict()[QUERY] - base
    torch.testing.assert_close(kept, change, atol=1e-8, rtol=0)


@pytest.mark.parametrize("format", ["auto", "q4"])
def test_a_packed_base_widens_where_an_adapter_is_merged_into_it(faint, tmp_path, format):
    _, base, change = faint
    convert(tmp_path / "packed", tmp_path / "merged", format=format, adapter=tmp_path / "adapter")
    merged = tt.from_pretrained(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged[QUERY].dequantize() - base, change, atol=1e-8, rtol=0)
    assert merged[QUERY.replace("q_proj", "k_proj")].format == "q4"


def test_pefts_own_merge_keeps_a_change_below_the_quantization_step(faint):
    model, base, change = faint
    kept = model.merge_and_unload().state_dict()[QUERY].dequantize() - base
    torch.testing.assert_close(kept, change, atol=1e-8, rtol=0)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(("format", "tolerance"), [("fp32", 1e-5), ("int8", 0.02)])
def test_pefts_own_merge_takes_effect(tiny_lm, use_dora, safe_merge, format, tolerance):
    model = with_lora(streamed(tiny_lm, format), use_dora=use_dora)
    expected = logits(model)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    torch.testing.assert_close(logits(merged), expected, atol=tolerance, rtol=0)
    assert merged.state_dict()[QUERY].format == "fp32"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "only a part of its tensors"),
    ],
)
def test_what_is_not_a_plain_sum_is_refused(tiny_lm, tmp_path, edit, message):
    saved_adapter(plain(tiny_lm), tmp_path / "adapter")
    path = tmp_path / "adapter" / peft.utils.CONFIG_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(tt.TiersError, match=message):
        convert(tiny_lm, tmp_path / "merged", format="fp32", adapter=tmp_path / "adapter")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("other", "message"),
    [({"num_hidden_layers": 4}, "layers.3.* does not have"), ({"hidden_size": 32}, "of shape")],
)
def test_an_adapter_of_another_model_is_refused(tiny_lm, tmp_path, other, message):
    saved_adapter(plain(save_llama(tmp_path / "other", **other)), tmp_path / "adapter")
    with pytest.raises(tt.FormatError, match=message):
        convert(tiny_lm, tmp_path / "merged", format="fp32", adapter=tmp_path / "adapter")


def test_a_folder_without_an_adapter_is_named(tiny_lm, tmp_path):
    with pytest.raises(tt.StorageError, match=r"adapter_config\.json cannot be read"):
        convert(tiny_lm, tmp_path / "merged", format="fp32", adapter=tmp_path)


def test_an_adapter_beside_the_weights_is_merged(tmp_path):
    base = save_llama(tmp_path / "base")
    adapted = saved_adapter(plain(base), base)
    convert(base, tmp_path / "merged", format="fp32")
    torch.testing.assert_close(
        logits(plain(tmp_path / "merged")), logits(adapted), atol=1e-4, rtol=0
    )
