"""A checkpoint of the trainer that is killed over another run's is never a mix of the two."""

import pytest
import torch
import transformers
from kills import left_by_kills
from tuning_subjects import TOKENS, streamed, trainable, with_lora

import torch_tiers as tt
from torch_tiers.integrations.huggingface.trainer import Trainer

DATA = [{"input_ids": ids, "labels": ids} for ids in TOKENS]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda folder: streamed(folder, "fp32"), id="weights"),
        pytest.param(
            lambda folder: with_lora(streamed(folder)), id="adapter", marks=pytest.mark.slow
        ),
    ],
)
def test_each_kill_resumes_as_one_run_or_is_refused(make, tiny_lm, tmp_path):
    def trainer(output, seed):
        options = {"max_steps": 2, "per_device_train_batch_size": 1, "use_cpu": True}
        options |= {"save_steps": 1, "disable_tqdm": True, "seed": seed}
        data = DATA[seed : seed + 1] * 2
        return Trainer(model, transformers.TrainingArguments(output, **options), train_dataset=data)

    def resumed(checkpoint):
        try:
            trainer(tmp_path / "resumed", 0).train(str(checkpoint))
        except tt.StorageError:
            return None
        return torch.cat([each.flatten() for each in trainable(model)])

    model, output = make(tiny_lm), tmp_path / "run"
    trainer(output, 1).train()
    states = left_by_kills(trainer(output, 2).train, output / "checkpoint-1")
    old, *between, new = map(resumed, states)
    assert not torch.equal(old, new) and sum(each is None for each in between) > 5
    for each in between:
        assert each is None or torch.equal(each, old) or torch.equal(each, new)
