"""Whole tasks with adapters, heads and `Trainer`, over a packed model."""

import copy
import pickle

import pytest
import torch
import transformers
from tuning_subjects import (
    TOKENS,
    VOCAB,
    plain,
    save_llama,
    streamed,
    take_steps,
    trainable,
    with_lora,
)
from twins import relative_error, values

import torch_tiers as tt
from torch_tiers.integrations.huggingface.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = TOKENS[:2, :12]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def over_floats(model):
    """What the model computes, without the kernels' rounding of activations."""
    return logits(tt.materialize(copy.deepcopy(model)))


def test_a_merge_is_the_trained_model_and_unmerging_brings_the_base_back(folder):
    model = with_lora(streamed(folder), target_modules="all-linear", lora_alpha=0.5)
    before, trained, formats = logits(model), over_floats(model), tt.report(model).formats
    for _ in range(2):
        model.merge_adapter()
        assert relative_error(over_floats(model), trained) < 1e-5
        model.unmerge_adapter()
        assert torch.equal(logits(model), before) and tt.report(model).formats == formats


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_model_generates_reports_saves_and_loads(folder, tmp_path, dtype):
    def answer(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return torch.stack(model.generate(IDS[:1], max_new_tokens=4, **options).logits)

    base = tt.from_pretrained(folder, format="q4", ram="2GiB", context=32, dtype=dtype)
    untuned = answer(base)
    model = with_lora(base, lora_alpha=16)
    twin = tt.materialize(copy.deepcopy(model)).merge_and_unload()
    merged = model.merge_and_unload()
    assert (
        relative_error(answer(merged), answer(twin)) < 0.03 < relative_error(untuned, answer(twin))
    )
    wide = "fp32" if dtype == torch.float32 else "bf16"
    assert set(tt.report(merged).formats.values()) == {"q4", "int8", wide}
    merged.save_pretrained(tmp_path)
    opened = tt.from_pretrained(tmp_path, context=32, dtype=dtype)
    for name, weight in twin.state_dict().items():
        assert torch.equal(values(opened.state_dict()[name]), weight), name
    assert relative_error(answer(opened), answer(twin)) < 0.03


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_rewrites_the_base_changes_no_answer(folder, start):
    model = streamed(folder)
    before = over_floats(model)
    assert relative_error(over_floats(with_lora(model, init_lora_weights=start)), before) < 1e-5


TRAININGS = {
    "torch": lambda model, _: take_steps(model, torch.optim.AdamW(model.parameters()), [IDS]),
    "ours": lambda model, _: take_steps(model, tt.AdamW(model.parameters()), [IDS]),
    "Trainer": lambda model, output: transformers.Trainer(
        model,
        transformers.TrainingArguments(output, max_steps=1, use_cpu=True, report_to=[]),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS],
    ).train(),
}


@pytest.mark.parametrize("way", TRAININGS)
def test_training_with_no_format_and_no_adapter_is_refused_before_any_update(folder, tmp_path, way):
    model = tt.from_pretrained(folder, training=True, context=32)
    with pytest.raises(tt.TiersError, match=r'format="fp32".*adapter.*head'):
        TRAININGS[way](model, tmp_path)
    assert all((norm == 1).all() for norm in trainable(model))
    model.requires_grad_(False).model.norm.requires_grad_(True)
    TRAININGS[way](model, tmp_path)
    assert (model.model.norm.weight != 1).any()


def test_an_adapter_trains_with_no_format_also_beside_the_norms(folder):
    model = with_lora(tt.from_pretrained(folder, training=True, context=32))
    norm = model.base_model.model.model.norm.requires_grad_(True)
    TRAININGS["torch"](model, None)
    assert (norm.weight != 1).any()


@pytest.mark.parametrize("added_tokens", [0, 1])
def test_a_float_merge_is_the_model_that_was_trained_over_q4(folder, tmp_path, added_tokens):
    model = streamed(folder)
    model.resize_token_embeddings(VOCAB + added_tokens)
    with_lora(model).save_pretrained(tmp_path / "adapter")
    convert(folder, tmp_path / "merged", format="fp32", adapter=tmp_path / "adapter")
    assert relative_error(logits(plain(tmp_path / "merged")), over_floats(model)) < 1e-5


def test_a_packed_merge_of_floats_keeps_a_small_adapter_and_gives_no_warning(folder, tmp_path):
    model = with_lora(streamed(folder), lora_alpha=0.05)
    model.save_pretrained(tmp_path / "adapter")
    convert(folder, tmp_path / "merged", format="q4", adapter=tmp_path / "adapter")
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    change = layer.get_delta_weight("default").detach()
    merged = tt.from_pretrained(tmp_path / "merged", context=32).model.layers[0].self_attn.q_proj
    moved = merged.weight.dequantize() - layer.weight.dequantize()
    assert moved.norm() > 2 * change.norm()
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.3)


def test_a_saved_head_of_an_inactive_adapter_is_not_rounded(folder, tmp_path):
    trained = with_lora(plain(folder), modules_to_save=["lm_head"])
    trained.save_pretrained(tmp_path)
    model = with_lora(streamed(folder))
    model.load_adapter(tmp_path, "other")
    head = model.base_model.model.lm_head.modules_to_save["other"].weight
    assert torch.equal(head.dequantize(), trained.base_model.model.lm_head.weight)


def test_a_stored_classification_head_trains(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(vocab_size=VOCAB, num_attention_heads=4, **sizes)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    model = with_lora(streamed(tmp_path), task_type="SEQ_CLS", target_modules=["query"])
    head = model.base_model.model.classifier
    model(input_ids=IDS, labels=torch.tensor([0, 1])).loss.backward()
    assert head.original_module.dense.weight.format == "q4"
    assert head.modules_to_save["default"].dense.weight.grad.norm() > 0


def test_func_grad_gives_the_gradients_of_backward(folder):
    model = with_lora(streamed(folder))
    adapters = {name: w for name, w in model.named_parameters() if w.requires_grad}
    inputs = {"input_ids": IDS, "labels": IDS}
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, (), inputs).loss)(
        adapters
    )
    model(**inputs).loss.backward()
    for name, weight in adapters.items():
        assert relative_error(found[name], weight.grad) < 0.03


def test_the_stock_trainer_loads_its_best_weights_and_resumes(tmp_path):
    def run(name, resume=None):
        model = streamed(base, skip=["lm_head"])
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            **{"max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"},
            **{"learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True, "report_to": []},
            # The loss falls, so that the first checkpoint counts as the best.
            **{"load_best_model_at_end": True, "greater_is_better": True},
        )
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train(resume)
        return trainable(model)

    def saved(name):
        return trainable(streamed(tmp_path / name, None))

    base = save_llama(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=False)
    ended, first, last = run("run"), saved("run/checkpoint-1"), saved("run/checkpoint-2")
    assert all(map(torch.equal, ended, first)) and not any(map(torch.equal, ended, last))
    run("again", str(tmp_path / "run/checkpoint-1"))
    assert all(map(torch.equal, saved("again/checkpoint-2"), last))
    tt.save(streamed(base), tmp_path / "run/checkpoint-1")
    assert not list((tmp_path / "run/checkpoint-1").glob("*trained.safetensors"))


def test_the_footprint_is_what_is_stored_until_the_model_is_dequantized(folder):
    twin = plain(folder)
    model = plain(folder, quantization_config=tt.TiersConfig("q4", context=32))
    matrices = sum(w.numel() for name, w in twin.named_parameters() if "_proj" in name)
    spared_bytes = matrices * (32 - 4.5) / 8 + twin.lm_head.weight.numel() * (32 - 8.5) / 8
    assert model.get_memory_footprint() == twin.get_memory_footprint() - spared_bytes
    assert with_lora(streamed(folder)).get_memory_footprint() < twin.get_memory_footprint() / 4
    twin.load_state_dict(model.state_dict())
    assert model.dequantize() is model
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    assert model.get_memory_footprint() == twin.get_memory_footprint()
    assert torch.equal(logits(model), logits(twin))
    assert not hasattr(model.config, "quantization_config") and not model.model_tags
    assert b"torch_tiers" not in pickle.dumps(model)
