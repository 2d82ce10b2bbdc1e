import gc
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from tuning_subjects import TOKENS, loss_of, plain, streamed, train, trainable, with_lora

import torch_tiers as tt
from torch_tiers.integrations.huggingface.trainer import Trainer
from torch_tiers.quant.tensor import WeightTensor
from torch_tiers.tiers.runtime.read_queue import ReadQueue

DATA = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
# An `eps` this large keeps the rounding of a gradient near zero from deciding its sign.
SETTINGS = {"lr": 1e-3, "eps": 1e-4}


def gradients(model):
    loss_of(model, TOKENS[:2]).backward()
    return torch.cat([w.grad.flatten().float() for w in model.parameters() if w.requires_grad])


def relative(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def packed(model):
    return [weight for weight in model.parameters() if isinstance(weight, tt.QuantizedTensor)]


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    ("format", "dtype", "tolerance"),
    [("fp32", "float32", 1e-5), ("q4", "float32", 0.03), ("q4", "bfloat16", 0.05)],
)
def test_adapters_get_the_gradients_of_the_dequantized_model(
    tiny_lm, use_dora, format, dtype, tolerance
):
    model, twin = streamed(tiny_lm, format, dtype=dtype), plain(tiny_lm)
    twin.load_state_dict(model.state_dict())
    found, expected = (gradients(with_lora(each, use_dora=use_dora)) for each in (model, twin))
    assert relative(found, expected) < tolerance


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_placement_and_checkpointing_change_no_bit_of_the_gradients(tiny_lm, dtype):
    resident = tt.from_pretrained(tiny_lm, format="q4", dtype=dtype, training=True)
    tt.checkpoint(resident, tt.NoCheckpoint())
    model = tt.checkpoint(streamed(tiny_lm, dtype=dtype), tt.RecomputeAll())
    assert torch.equal(gradients(with_lora(model)), gradients(with_lora(resident)))


@pytest.mark.parametrize("format", ["q4", "fp32"])
@pytest.mark.parametrize("strategy", [tt.NoCheckpoint(), tt.RecomputeAll()])
def test_backward_fetches_frozen_weights_again_and_keeps_none(tiny_lm, format, strategy):
    model = with_lora(tt.checkpoint(streamed(tiny_lm, format), strategy))
    store = model.get_input_embeddings().weight._weight.blob.store
    loss = loss_of(model, TOKENS[:1])
    tt.empty_cache()
    assert store.pool.stats().live_bytes == 0
    before = tt.report(model).bytes_read
    loss.backward(retain_graph=True)
    tt.empty_cache()
    assert store.pool.stats().live_bytes == 0
    assert tt.report(model).bytes_read > before


def test_autograd_saves_nothing_as_large_as_a_weight(tiny_lm):
    model, sizes = with_lora(tt.checkpoint(streamed(tiny_lm), tt.NoCheckpoint())), []

    def note(tensor):
        sizes.append(0 if isinstance(tensor, WeightTensor) else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of(model, TOKENS[:1, :4])
    assert 0 < max(sizes) < 64 * 64


@pytest.mark.parametrize("strategy", [tt.NoCheckpoint(), tt.RecomputeAll()])
def test_every_read_of_a_backward_pass_is_started_ahead(tiny_lm, strategy, monkeypatch):
    model, ahead = with_lora(tt.checkpoint(streamed(tiny_lm), strategy)), []
    for _ in range(2):
        gradients(model)
    loss, take = loss_of(model, TOKENS[:2]), ReadQueue.take

    def watched(self, lane, read, upcoming):
        ahead.append(read.key in self._ahead[lane])
        return take(self, lane, read, upcoming)

    monkeypatch.setattr(ReadQueue, "take", watched)
    loss.backward()
    assert len(ahead) >= 2 * 7
    assert all(ahead)


def test_prepare_model_for_kbit_training_leaves_the_weights_packed(tiny_lm):
    model = streamed(tiny_lm, dtype="bfloat16")
    before = tt.report(model).weight_bytes, len(packed(model))
    model = peft.prepare_model_for_kbit_training(model)
    norm_bytes = sum(w.numel() * 2 for w in model.parameters() if w.ndim == 1)
    assert (tt.report(model).weight_bytes - norm_bytes, len(packed(model))) == before
    assert gradients(with_lora(model)).norm() > 0


def test_a_trained_model_gives_back_its_memory_and_files(tiny_lm):
    model = streamed(tiny_lm, "fp32")
    optimizer = tt.AdamW(model.parameters())
    train(model, optimizer, TOKENS[:2, None])
    store = weakref.ref(model.lm_head.weight._weight.blob.store)
    del model, optimizer
    gc.collect()
    assert store() is None


@pytest.mark.parametrize("format", ["fp32", None])
def test_every_weight_trains_as_in_memory(tiny_lm, format):
    model, twin, batches = streamed(tiny_lm, format), plain(tiny_lm), TOKENS[:5, None]
    torch.testing.assert_close(
        train(model, tt.AdamW(model.parameters(), **SETTINGS), batches),
        train(twin, torch.optim.AdamW(twin.parameters(), **SETTINGS), batches),
    )


def test_training_does_not_change_the_converted_weights_of_the_next_load(tiny_lm):
    model = streamed(tiny_lm, "fp32")
    train(model, tt.AdamW(model.parameters()), TOKENS[:1, None])
    assert all(map(torch.equal, trainable(streamed(tiny_lm, "fp32")), trainable(plain(tiny_lm))))


def run_trainer(cls, model, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"use_cpu": True, "disable_tqdm": True, "report_to": [], **options},
    )
    trainer = cls(model, arguments, train_dataset=DATA, eval_dataset=DATA[:2])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert trainer.evaluate()["eval_loss"] > 0
    return trainable(model)


MODELS = {
    "lora": lambda folder: with_lora(streamed(folder), lora_dropout=0.1),
    "dora": lambda folder: with_lora(streamed(folder), use_dora=True),
    "every weight": lambda folder: streamed(folder, "fp32"),
    "bf16": lambda folder: streamed(folder, "bf16", dtype="bfloat16"),
    "fp32 under bf16": lambda folder: streamed(folder, "fp32", dtype="bfloat16"),
    "norms": streamed,
}


@pytest.mark.parametrize(
    ("cls", "kind"),
    [
        *((transformers.Trainer, kind) for kind in ("lora", "dora", "every weight")),
        *((Trainer, kind) for kind in ("lora", "every weight", "bf16", "fp32 under bf16", "norms")),
    ],
)
@pytest.mark.slow
def test_a_resumed_trainer_ends_with_the_same_weights(tiny_lm, tmp_path, cls, kind):
    make = MODELS[kind]
    steady = run_trainer(cls, make(tiny_lm), tmp_path / "steady")
    resumed = run_trainer(cls, make(tiny_lm), tmp_path / "again", tmp_path / "steady/checkpoint-2")
    assert all(map(torch.equal, resumed, steady))
    assert not all(map(torch.equal, trainable(make(tiny_lm)), steady))


@pytest.mark.parametrize(
    "options", [{}, {"gradient_checkpointing": True}, {"load_best_model_at_end": True}]
)
def test_our_trainer_gives_the_weights_of_transformers_in_memory(tiny_lm, tmp_path, options):
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_grad_norm": 0.1, **options}
    torch.testing.assert_close(
        run_trainer(Trainer, streamed(tiny_lm, "fp32"), tmp_path / "ours", **options),
        run_trainer(transformers.Trainer, plain(tiny_lm), tmp_path / "theirs", **options),
    )
    assert (tmp_path / "ours/checkpoint-2/optimizer.safetensors").exists()


@pytest.mark.parametrize("kind", ["lora", "every weight"])
def test_accelerator_trains_as_a_plain_loop_does(tiny_lm, kind):
    make = with_lora if kind == "lora" else lambda model: model
    model, twin = make(streamed(tiny_lm, "fp32")), make(plain(tiny_lm))
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, tt.AdamW(model.parameters(), **SETTINGS))
    for ids in TOKENS[:4, None]:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, ids))
            if kind != "lora":
                assert isinstance(model.lm_head.weight.grad, WeightTensor)
            optimizer.step()
            optimizer.zero_grad()
    expected = train(twin, torch.optim.AdamW(twin.parameters(), **SETTINGS), TOKENS[:4].split(2))
    torch.testing.assert_close(trainable(model), expected)
