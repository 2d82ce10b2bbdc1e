"""Each answer of a batch is what `generate` writes for that prompt alone."""

import random
import threading

import pytest
import torch
from servers import byte_tokenizer, generated, save_tiny
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.chat.text import AnswerText
from torch_tiers.serving.engine import Engine
from torch_tiers.serving.job import End, Job
from torch_tiers.serving.sampling import Sampler, Sampling

TOKENIZER = byte_tokenizer()


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 150), k=count)


def load(folder, name="llama", **options):
    return tt.from_pretrained(save_tiny(folder, name), **{"format": "fp32"} | options)


class Run:
    """An engine on this thread, with the shape of each pass that gave logits."""

    def __init__(self, model, batch=4, context=128, draft=None):
        self.model, self.engine = model, Engine(model, batch=batch, context=context, draft=draft)
        self.engine.end_tokens, self.stop = set(), threading.Event()
        self.jobs, self.ends, self.passes, self.widths = [], [], [], []

    def note(self, _, args, kwargs):
        self.passes.append(tuple(kwargs["input_ids"].shape))
        if (mask := kwargs.get("attention_mask")) is not None:
            self.widths.append(mask.shape[-1])
        self.before_pass(len(self.passes))

    def before_pass(self, number):
        pass

    def submit(self, prompt, count, then=None, sampling=None, seed=0):
        def send(event):
            if isinstance(event, End):
                self.ends.append(event.reason)
                if then:
                    then(job)
                if all(each.is_over for each in self.jobs):
                    self.stop.set()

        sampler = Sampler(sampling or Sampling(), seed)
        self.jobs.append(job := Job(prompt, count, sampler, AnswerText(TOKENIZER, ()), send))
        self.engine.submit(job)
        return job

    def finish(self):
        with self.model.register_forward_pre_hook(self.note, with_kwargs=True):
            self.engine.run(self.stop)

    def check(self):
        self.finish()
        for job in self.jobs:
            assert job.answer == generated(
                self.model, job.prompt, job.max_tokens, eos_token_id=None
            )


def test_requests_that_wait_together_share_each_pass(tmp_path):
    run = Run(load(tmp_path))
    for seed in range(4):
        run.submit(tokens(5 + 7 * seed, seed), 6)
    run.check()
    assert run.passes == [(4, 26)] + [(4, 1)] * 5


@pytest.mark.parametrize("kv_format", [None, "int8"])
def test_a_late_request_joins_without_the_others_being_computed_again(kv_format, tmp_path):
    run, shared = Run(load(tmp_path, format="int8", kv_format=kv_format)), tokens(70, 0)
    run.submit(shared + tokens(5, 1), 12)
    run.before_pass = lambda number: number == 3 and run.submit(shared + tokens(4, 2), 9)
    run.check()
    assert run.passes == [(1, 75), (1, 1), (1, 1), (2, 4)] + [(2, 1)] * 8
    assert [job.reused_tokens for job in run.jobs] == [0, 70]
    assert tt.report(run.model).notes["fusion"]["ordinary_calls"] == {}


def test_a_second_turn_computes_only_its_new_tokens(tmp_path):
    run = Run(load(tmp_path))
    run.submit(tokens(90, 0), 3, lambda job: run.submit(job.prompt + job.answer + [7, 8], 2))
    run.check()
    assert run.passes == [(1, 90), (1, 1), (1, 1), (1, 3), (1, 1)]


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_keys_of_a_long_rotation_are_not_mixed_with_those_of_a_short_one(name, tmp_path):
    width = build_tiny(name)[0].model.rotary_emb.inv_freq.numel()
    rope = {"rope_type": "longrope", "short_factor": [1.0] * width, "long_factor": [5.0] * width}
    switch = {"original_max_position_embeddings": 32}
    folder = save_tiny(tmp_path, name, rope_parameters=rope | switch | {"factor": 4.0}, **switch)
    run, lengths = Run(tt.from_pretrained(folder, format="fp32")), [20, 24, 50, 60, 20]

    def submit(_=None):
        if lengths:
            run.submit(tokens(60, 0)[: lengths.pop(0)], 4, submit)

    submit()
    run.check()
    assert [job.reused_tokens for job in run.jobs][::2] == [0, 0, 0] and run.jobs[1].reused_tokens


def test_a_long_prompt_is_not_padded_into_a_batch_of_short_ones(tmp_path):
    run = Run(load(tmp_path), context=256)
    for seed, length in enumerate((4, 4, 4, 240)):
        run.submit(tokens(length, seed), 3)
    run.check()
    assert run.passes[0] == (3, 4) and (1, 240) in run.passes


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "lfm2", "bloom"])
def test_any_traffic_stays_within_batch_and_context_and_gets_the_same_tokens(name, tmp_path):
    run, choices = Run(load(tmp_path, name), batch=3, context=48), random.Random(1)

    def submit(_=None):
        if len(run.jobs) < 10:
            start = choices.choice([[], *(job.prompt + job.answer for job in run.jobs)])
            prompt = start[: choices.randrange(5, 36)] + tokens(
                choices.randrange(1, 9), len(run.jobs)
            )
            run.submit(prompt, choices.choice([2, 5, min(24, 48 - len(prompt))]), submit)

    submit()
    run.before_pass = lambda number: number in (1, 2, 9) and submit()
    run.check()
    assert max(batch for batch, _ in run.passes) == 3 and max(run.widths) <= 48
    assert name != "llama" or sum(job.reused_tokens for job in run.jobs) > 20


def test_each_row_samples_as_generate_does_with_its_seed(tmp_path):
    run = Run(load(tmp_path))
    settings = [
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 2.0, "top_k": 0, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 0, "min_p": 0.2, "repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
    ]
    for seed, each in enumerate(settings):
        run.submit(tokens(9 + seed, seed), 8, sampling=Sampling(**each), seed=seed)
    run.finish()
    for seed, (job, each) in enumerate(zip(run.jobs, settings, strict=True)):
        torch.manual_seed(seed)
        options = each | {"do_sample": "temperature" in each, "eos_token_id": None}
        assert job.answer == generated(run.model, job.prompt, 8, **options)


def test_presence_and_frequency_penalties_count_the_answers_tokens():
    logits, answer = torch.tensor([3.0, 2.0, 0.5]), [0, 0, 0, 1]
    assert Sampler(Sampling(frequency_penalty=0.6), 0).choose(logits, [], answer) == 1
    assert Sampler(Sampling(presence_penalty=0.6), 0).choose(logits, [], answer) == 0


def test_a_draft_changes_no_answer_and_saves_passes(tmp_path):
    run = Run(load(tmp_path), draft=load(tmp_path))
    run.submit(tokens(20, 0), 12, lambda job: run.submit(job.prompt + job.answer + [7, 8], 12))
    run.check()
    assert len(run.passes) < 20


def test_a_cancelled_job_stops_at_once_and_a_failed_pass_costs_only_its_batch(tmp_path):
    run = Run(load(tmp_path), batch=1)
    jobs = [run.submit(tokens(5, seed), 9) for seed in range(4)]
    run.engine.cancel(jobs[1])

    def before_pass(number):
        if number == 2:
            run.engine.cancel(jobs[0])
        if number == 4:
            raise tt.StorageError("The disk is full.")

    run.before_pass = before_pass
    run.finish()
    assert [len(job.answer) for job in jobs] == [1, 0, 1, 9] and run.ends == ["failed", "length"]


def test_a_model_that_reads_padding_is_not_batched():
    with pytest.warns(tt.TiersWarning, match="one request at a time"):
        assert Engine(build_tiny("rwkv")[0], batch=4, context=32).batch == 1
