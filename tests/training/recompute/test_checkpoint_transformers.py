import pytest
import torch
from training_subjects import (
    LiveBytes,
    assert_identical,
    count_calls,
    gradients,
    language_model,
    tokens,
    with_lora,
)

from torch_tiers._base.notes import read_notes
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.training import (
    Adaptive,
    EveryN,
    NoCheckpoint,
    RecomputeAll,
    checkpoint,
    estimate_checkpointing,
)

IDS = tokens()


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_dropout": 0.2}),
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 8}),
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True}),
    ],
)
def test_a_language_models_layers_are_recomputed_to_identical_gradients(kind, options):
    model = language_model(kind, **options)
    expected = gradients(model, loss_of)
    assert_identical(gradients(checkpoint(model, RecomputeAll()), loss_of), expected)
    note = read_notes(model)["checkpoint"]
    assert (note["blocks"], note["recomputed"]) == (3, 3)


def test_a_kv_cache_is_updated_once():
    def in_two_parts(model):
        cache = model(IDS[:, :16], use_cache=True).past_key_values
        caches.append(cache)
        return model(IDS[:, 16:], cache=cache).logits.square().mean()

    caches, model = [], language_model()
    expected = gradients(model, in_two_parts)
    assert_identical(gradients(checkpoint(model, RecomputeAll()), in_two_parts), expected)
    assert read_notes(model)["checkpoint"]["recomputed"] == 3
    assert_identical(*([layer.keys for layer in cache.layers] for cache in caches))


@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("options", [{"lora_dropout": 0.2}, {"use_dora": True}], ids=str)
def test_adapters_after_a_frozen_embedding_get_their_gradients(adapters_first, options):
    expected = gradients(with_lora(language_model(), **options), loss_of)
    if adapters_first:
        model = checkpoint(with_lora(language_model(), **options), RecomputeAll())
    else:
        model = with_lora(checkpoint(language_model(), RecomputeAll()), **options)
    calls = count_calls([layer.self_attn for layer in model.get_base_model().model.layers])
    found = gradients(model, loss_of)
    assert_identical(found, expected)
    assert all(value.any() for name, value in found.items() if "lora" in name)
    assert calls == [2, 2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("strategy", [RecomputeAll(), Adaptive("1KiB")], ids=repr)
def test_with_transformers_own_checkpointing_no_layer_runs_three_times(strategy, reentrant):
    model = language_model(attention_dropout=0.2)
    expected = gradients(model, loss_of)
    checkpoint(model, strategy).activation_checkpointing_enable({"use_reentrant": reentrant})
    calls = count_calls([layer.self_attn for layer in model.model.layers])
    assert_identical(gradients(model, loss_of), expected)
    assert calls == [2, 2, 2]
    model.activation_checkpointing_disable()
    assert_identical(gradients(model, loss_of), expected)
    assert calls == [4, 4, 4]


def test_estimates_hold_for_adapters_with_the_chunked_loss():
    model = use_chunked_loss(with_lora(language_model(num_hidden_layers=8)))
    strategies = [NoCheckpoint(), EveryN(2), RecomputeAll()]
    estimates = estimate_checkpointing(model, {"input_ids": IDS, "labels": IDS}, strategies)
    for strategy in strategies:
        checkpoint(model, strategy)
        with LiveBytes() as live:
            loss = loss_of(model)
        assert loss.requires_grad
        assert estimates[strategy].kept_bytes == pytest.approx(live.now, rel=0.1)


@pytest.mark.parametrize("option", ["activation_checkpointing", "bf16", "label_smoothing_factor"])
def test_trainer_trains_the_same_adapters(option, tmp_path):
    import transformers

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            optim="sgd",
            learning_rate=0.5,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=2,
            disable_tqdm=True,
            **{option: 0.1 if option == "label_smoothing_factor" else True},
        )
        rows = [{"input_ids": row, "labels": row, "unused": "text"} for row in tokens(8)]
        start = flat(model)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        return flat(model) - start, trainer.evaluate()["eval_loss"]

    def flat(model):
        return torch.cat([w.detach().flatten() for w in model.parameters() if w.requires_grad])

    expected, expected_loss = train(with_lora(language_model()))
    base = checkpoint(language_model(), RecomputeAll())
    found, loss = train(with_lora(use_chunked_loss(base, "16KiB")))
    assert (found - expected).norm() < (2e-2 if option == "bf16" else 1e-4) * expected.norm()
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    notes = read_notes(base)
    assert notes["checkpoint"]["recomputed"] == (0 if option == "activation_checkpointing" else 3)
    # With label smoothing, Trainer keeps the labels and takes the loss itself.
    assert notes["loss"]["chunked"] == (option != "label_smoothing_factor")
