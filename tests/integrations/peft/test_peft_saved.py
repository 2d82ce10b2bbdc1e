"""A saved adapter is the model that was trained, whether it is merged or loaded."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tuning_subjects import TOKENS, VOCAB, plain, save_llama, streamed, with_lora
from twins import relative_error, run_python

import torch_tiers as tt
from torch_tiers.integrations.huggingface.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = TOKENS[:2, :12]
SAMPLE = Path(__file__).parents[2] / "samples" / "v2_adapter"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


def logits(model):
    """Without the kernels' rounding of activations."""
    with torch.no_grad():
        return tt.materialize(copy.deepcopy(model)).eval()(input_ids=IDS).logits


def moved(model):
    torch.manual_seed(5)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn(weight.shape), alpha=0.02)
    return model


def check_routes(base, adapter, expected, kind=transformers.AutoModelForCausalLM):
    convert(base, merged := adapter.parent / "merged", format="fp32", adapter=adapter)
    assert relative_error(logits(kind.from_pretrained(merged)), expected) < 1e-5
    assert relative_error(logits(tt.from_pretrained(adapter, context=32)), expected) < 1e-5


BASES = {
    "named": {"format": "q4"},
    "mixed": {"format": "auto", "bits": 5},
    "by pattern": {"format": {"*.down_proj": "int8", "*.q_proj": "q3_k"}},
    "skipped": {"format": "q4", "skip": ["down_proj"]},
    "calibrated": {"format": "q4", "calibration": TOKENS[:4]},
    "narrow floats": {"format": "bf16", "dtype": torch.float32},
}


@pytest.mark.parametrize("base", BASES)
def test_the_rounding_of_the_base_travels_with_the_adapter(folder, tmp_path, base):
    model = with_lora(streamed(folder, **BASES[base], offload_folder=tmp_path / "cache"))
    model.save_pretrained(tmp_path / "saved")
    expected, adapter = logits(model), tmp_path / "adapter"
    shutil.copytree(tmp_path / "saved", adapter, ignore=shutil.ignore_patterns("README.md"))
    shutil.rmtree(tmp_path / "cache")
    check_routes(folder, adapter, expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        unrounded = peft.AutoPeftModel.from_pretrained(adapter)
    assert relative_error(logits(unrounded), expected) > 1e-4


def test_an_adapter_over_a_packed_folder_merges_into_it_or_its_original(folder, tmp_path):
    convert(folder, packed := tmp_path / "packed", bits=5)
    model = with_lora(streamed(packed, "auto"))
    model.save_pretrained(tmp_path / "adapter")
    check_routes(packed, tmp_path / "adapter", expected := logits(model))
    convert(folder, tmp_path / "again", format="fp32", adapter=tmp_path / "adapter")
    assert relative_error(logits(plain(tmp_path / "again")), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_a_base_that_bitsandbytes_rounded_travels_too(folder, tmp_path, kind):
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    base = tt.offload(plain(folder, quantization_config=config, device_map="cpu"), ram="2GiB")
    model = with_lora(base)
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        check_routes(folder, tmp_path / "adapter", model.eval()(input_ids=IDS).logits)


def test_it_travels_with_an_adapter_that_transformers_added(folder, tmp_path):
    model = streamed(folder)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    check_routes(folder, tmp_path / "adapter", logits(model))


@pytest.mark.slow
def test_it_travels_when_peft_is_imported_after_the_load(folder, tmp_path):
    code = """
        import torch_tiers as tt
        model = tt.from_pretrained(sys.argv[1], format="q4", context=32, training=True)
        import peft
        config = peft.LoraConfig(task_type="CAUSAL_LM")
        peft.get_peft_model(model, config).save_pretrained(sys.argv[2])
    """
    run_python(code, folder, tmp_path / "adapter")
    check_routes(folder, tmp_path / "adapter", logits(streamed(folder)))


def test_a_config_that_then_serves_a_plain_model_claims_no_rounding(folder, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    for model in streamed(folder), plain(folder):
        peft.get_peft_model(model, config).save_pretrained(tmp_path)
    assert "torch_tiers" not in (tmp_path / "adapter_config.json").read_text()


def test_checkpoints_share_a_calibrated_base_and_its_loss_is_named(folder, tmp_path):
    model = with_lora(streamed(folder, **BASES["calibrated"]))
    files = [tmp_path / name / "adapter_base.safetensors" for name in "ab"]
    for file in files:
        model.save_pretrained(file.parent)
    assert files[0].samefile(files[1])
    files[1].unlink()
    with pytest.raises(tt.StorageError, match="copy it along with the adapter"):
        convert(folder, tmp_path / "merged", format="fp32", adapter=files[1].parent)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changed_the_base_merges_and_loads(folder, tmp_path, start):
    options = {"init_lora_weights": start, "lora_alpha": 3, "use_dora": start == "olora"}
    model = moved(with_lora(streamed(folder), **options))
    model.save_pretrained(tmp_path / "adapter")
    check_routes(folder, tmp_path / "adapter", logits(model))
    with pytest.raises(tt.BudgetError, match="merge this adapter"):
        convert(folder, tmp_path / "tight", format="fp32", adapter=tmp_path / "adapter", ram="1KiB")


def test_a_random_start_merges_once_peft_has_converted_it(folder, tmp_path):
    model = with_lora(streamed(folder), init_lora_weights="pissa_niter_2")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(first := tmp_path / "first")
    model.peft_config["default"].init_lora_weights = "pissa_niter_2"
    expected = logits(moved(model))
    model.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=str(first))
    check_routes(folder, tmp_path / "adapter", expected)


def test_an_adapter_over_a_merge_needs_that_merge_as_its_base(folder, tmp_path):
    (first := with_lora(streamed(folder))).save_pretrained(tmp_path / "first")
    model = moved(with_lora(first.merge_and_unload()))
    model.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(tt.FormatError, match="as by merge_and_unload"):
        tt.from_pretrained(adapter, context=32)
    with pytest.raises(tt.FormatError, match="as by merge_and_unload"):
        convert(folder, tmp_path / "wrong", format="fp32", adapter=adapter)
    convert(folder, tmp_path / "base", format="fp32", adapter=tmp_path / "first")
    convert(tmp_path / "base", tmp_path / "merged", format="fp32", adapter=adapter)
    assert relative_error(logits(plain(tmp_path / "merged")), logits(model)) < 1e-5


@pytest.mark.parametrize("is_trained_on", [True, False])
def test_the_rounding_holds_until_plain_peft_trains_on(folder, tmp_path, is_trained_on):
    model = with_lora(streamed(folder), task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "first")
    again = peft.PeftModel.from_pretrained(plain(folder), tmp_path / "first", is_trainable=True)
    model = moved(again) if is_trained_on else model
    again.save_pretrained(tmp_path / "adapter")
    check_routes(folder, tmp_path / "adapter", logits(model))


def test_a_resized_vocabulary_loads_with_no_warning_of_its_keys(folder, tmp_path):
    (model := streamed(folder)).resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    with_lora(model, modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        tt.from_pretrained(tmp_path, context=32)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"modules_to_save": None}))
    with pytest.raises(tt.FormatError, match="disagree on lm_head"):
        tt.from_pretrained(tmp_path, context=32)


def test_an_adapter_of_an_earlier_release_is_merged_over_the_base_in_its_readme(tmp_path):
    convert(SAMPLE / "base", tmp_path, format="fp32", adapter=SAMPLE / "adapter")
    expected = load_file(SAMPLE / "expected.safetensors")
    assert relative_error(plain(tmp_path)(expected["ids"]).logits, expected["logits"]) < 1e-5


def test_one_that_names_no_format_is_refused_over_floats_with_a_way_out(tmp_path):
    card = shutil.copytree(SAMPLE / "adapter", tmp_path / "adapter") / "README.md"
    card.write_text(card.read_text().replace("torch_tiers:q4", "torch_tiers:mixed"))
    with pytest.raises(tt.FormatError, match="convert the base with the options of the training"):
        convert(SAMPLE / "base", tmp_path / "merged", format="fp32", adapter=card.parent)
    convert(SAMPLE / "base", tmp_path / "packed", format="q4")
    convert(tmp_path / "packed", tmp_path / "merged", format="fp32", adapter=card.parent)
    expected = load_file(SAMPLE / "expected.safetensors")
    found = plain(tmp_path / "merged")(expected["ids"]).logits
    assert relative_error(found, expected["logits"]) < 1e-5


def test_a_damaged_entry_is_named(folder, tmp_path):
    with_lora(streamed(folder)).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"auto_mapping": {"torch_tiers": {"format": 4}}}))
    with pytest.raises(tt.StorageError, match=r"auto_mapping\.torch_tiers"):
        convert(folder, tmp_path / "merged", format="fp32", adapter=tmp_path)


NEW = [int(IDS[0, 0]), VOCAB + 1]
VOCABULARIES = {
    "both saved": (3, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved and tied": (3, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "head saved": (3, {"modules_to_save": ["lm_head"]}),
    "embeddings saved": (3, {"modules_to_save": ["embed_tokens"]}),
    "tokens": (0, {"trainable_token_indices": NEW[:1]}),
    "new tokens": (3, {"trainable_token_indices": NEW}),
    "tokens of each": (3, {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": [7]}}),
    "as TRL does": (
        3,
        {"trainable_token_indices": {"embed_tokens": NEW}, "modules_to_save": ["lm_head"]},
    ),
}
IN_CI = {("saved and tied", True), ("new tokens", True), ("as TRL does", False)}


@pytest.mark.parametrize(
    ("name", "is_tied"),
    # peft itself cannot run tokens that are tied to a saved head.
    [
        pytest.param(name, is_tied, marks=[] if (name, is_tied) in IN_CI else pytest.mark.slow)
        for name in VOCABULARIES
        for is_tied in (False, True)
        if (name, is_tied) != ("as TRL does", True)
    ],
)
def test_a_trained_vocabulary_merges_and_loads(tmp_path, name, is_tied):
    base = save_llama(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=is_tied)
    model, (added, options) = streamed(base), copy.deepcopy(VOCABULARIES[name])
    model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    model = moved(with_lora(model, **options))
    model.save_pretrained(tmp_path / "adapter")
    check_routes(base, tmp_path / "adapter", logits(model))


def test_a_reward_model_merges_and_loads(tmp_path):
    base = save_llama(tmp_path / "base", num_hidden_layers=1, pad_token_id=0)
    kind = transformers.AutoModelForSequenceClassification
    model = moved(with_lora(streamed(base, model_class=kind, num_labels=1), task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "adapter")
    check_routes(base, tmp_path / "adapter", logits(model), kind)


@pytest.mark.parametrize(
    ("kind", "experts"),
    [("qwen3_moe", {"moe_intermediate_size": 32, "num_experts": 4}), ("gpt_oss", {})],
)
def test_lora_on_experts_merges_and_loads(tmp_path, kind, experts):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    options = sizes | heads | (experts or {"num_local_experts": 4})
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"gate_up_proj": 3}}
    model = with_lora(streamed(base), target_parameters=stacks, **patterns)
    model.save_pretrained(tmp_path / "adapter")
    check_routes(base, tmp_path / "adapter", expected := logits(model))
    merged = model.merge_and_unload()
    assert relative_error(logits(merged), expected) < 1e-5
    assert relative_error(merged.eval()(input_ids=IDS).logits, expected) < 0.02


@pytest.mark.parametrize("route", ["peft", "a second adapter", "transformers"])
def test_a_base_without_a_format_refuses_an_adapter_of_another_rounding(folder, tmp_path, route):
    def loaded(base, name):
        if route == "transformers":
            base.load_adapter(str(tmp_path / name))
            return base
        if route == "peft":
            return peft.PeftModel.from_pretrained(base, tmp_path / name)
        wrapped = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        wrapped.load_adapter(tmp_path / name, "second")
        wrapped.set_adapter("second")
        return wrapped

    trained = {format: with_lora(streamed(folder, format=format)) for format in ("q4", "int8")}
    for format, model in trained.items():
        model.save_pretrained(tmp_path / format)
    base = tt.from_pretrained(folder, context=32)
    with pytest.raises(tt.FormatError, match=r"trained over a base in q4.*tt\.from_pretrained"):
        loaded(base, "q4")
    assert route == "a second adapter" or not any("lora" in name for name in base.state_dict())
    for format, name in ("auto", "int8"), ("q4", "q4"):
        model = loaded(tt.from_pretrained(folder, format=format, context=32), name)
        assert relative_error(logits(model), logits(trained[name])) < 1e-5
    named = loaded(tt.from_pretrained(folder, format="int8", context=32), "q4")
    assert relative_error(logits(named), logits(trained["q4"])) > 1e-4
