"""Each answer is what transformers writes for that prompt alone, and no token is computed twice."""

import errno
import gc
import math
import weakref

import pytest
import torch
import transformers
from answers import END, Answer, answer, finish, load, scheduler_of, tokens
from decoders import pair
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.runners import native
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.sequence import Sequence
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.kernels.decoder import Batch
from torch_tiers.memory import heap
from torch_tiers.storage import Extent

WIDE = {
    "hidden_size": 256,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
}


def note(model):
    return Engine.of(model).note


def check(model, *answers):
    for each in answers:
        assert (each.tokens, each.ends) == (each.expected(model), [None])


@pytest.mark.parametrize("format", ["int8", "fp32"])
def test_requests_that_wait_together_share_each_pass(format, tmp_path):
    scheduler = scheduler_of(model := load(tmp_path, format=format))
    answers = [Answer(scheduler, tokens(5 + 7 * seed, seed), 6) for seed in range(4)]
    finish(scheduler)
    assert (note(model)["passes"], note(model)["computed_tokens"]) == (6, 62 + 4 * 5)
    assert note(model)["runner"] == ("native" if format == "int8" else "module")
    check(model, *answers)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "lfm2", "bloom", "rwkv", "qwen3.5"])
def test_the_module_runner_takes_any_decoder_and_stacks_next_tokens_where_it_can(name, tmp_path):
    scheduler, shapes = scheduler_of(model := load(tmp_path, name, format="fp32")), []
    answers = [Answer(scheduler, tokens(9 + 30 * seed, seed), 6) for seed in range(3)]
    with model.register_forward_pre_hook(
        lambda _, __, given: shapes.append(len(given["input_ids"])), with_kwargs=True
    ):
        finish(scheduler)
    check(model, *answers)
    assert max(shapes) == (1 if name in ("bloom", "rwkv") else 3)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_request_that_joins_and_leaves_costs_the_running_one_nothing(family):
    scheduler = scheduler_of(model := pair(family)[0])
    running = Answer(scheduler, tokens(90, 0), 30)
    with scheduler.working():
        for _ in range(4):
            scheduler.advance()
        short = Answer(scheduler, tokens(5, 1), 3)
        while scheduler.running:
            scheduler.advance()
    assert note(model)["computed_tokens"] == 90 + 29 + 5 + 2
    check(model, running, short)


@pytest.mark.parametrize("kv_format", [None, "int8"])
def test_requests_with_one_start_compute_it_once_unless_their_owners_differ(kv_format, tmp_path):
    scheduler = scheduler_of(model := load(tmp_path, kv_format=kv_format))
    answers = [
        Answer(scheduler, tokens(70, 0) + [150 + seed] * 4, 5, owner=owner)
        for seed, owner in enumerate("aaba")
    ]
    finish(scheduler)
    assert [each.sequence.reused for each in answers] == [0, 70, 0, 70]
    check(model, *answers)


CHATS = {
    "llama": ("llama", WIDE, "int8"),
    "window": ("gemma2", WIDE | {"sliding_window": 100}, "int8"),
    "delta net": ("qwen3.5", WIDE, "int8"),
    "ordinary convolution": ("lfm2", {"max_position_embeddings": 8192}, "fp32"),
}


@pytest.mark.parametrize("kind", CHATS)
def test_chats_in_turn_reuse_what_they_computed_though_answers_are_rewritten(kind, tmp_path):
    name, config, format = CHATS[kind]
    options = {"format": format, "context": 1024, "offload_folder": tmp_path}
    folder = load(tmp_path, name, config, **options).name_or_path
    least_bytes = tt.plan(folder, **options).least_ram_bytes
    scheduler = scheduler_of(model := load(tmp_path, name, config, ram=least_bytes, **options))
    chats, opening = [[*tokens(500, seed), END] for seed in range(3)], [1, 9, 9]
    for turn in range(3):
        for chat in chats:
            asked = answer(scheduler, chat + opening, 12)
            assert asked.sequence.reused >= (len(chat) - 3 - 5 - 21 if turn else 0)
            chat += [*opening, *asked.tokens[-4:], END, *tokens(20, turn), END]
            answer(scheduler, tokens(30, len(chat)), 2)
    check(model, asked)
    assert kind != "llama" or tt.report(model).bytes_written > 0


def test_a_hang_up_during_a_prompt_takes_effect_within_one_block(monkeypatch):
    scheduler, layers = scheduler_of(model := pair(num_hidden_layers=6)[0]), []
    staying, leaving = (Answer(scheduler, tokens(count, count), 3) for count in (20, 400))

    def execute(binding, passes, *rest):
        layers.append(passes[0].layer)
        if passes[0].layer == 1:
            leaving.sequence.cancel()
        rows = Batch.from_address(passes[0].batch).sequence_count
        assert passes[0].layer < 2 or rows == 1
        real(binding, passes, *rest)

    real = native.execute
    monkeypatch.setattr(native, "execute", execute)
    finish(scheduler)
    assert (leaving.tokens, leaving.ends) == ([], [None]) and layers[:6] == [*range(6)]
    monkeypatch.undo()
    check(model, staying, answer(scheduler, leaving.prompt, 3))


def test_a_streamed_prompt_reads_the_weights_once_for_many_chunks(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 24}
    config, options = sizes | {"max_position_embeddings": 8192}, {"context": 1600}
    folder = load(tmp_path, config=config, **options).name_or_path
    plan = tt.plan(folder, format="int8", **options)
    model = load(tmp_path, config=config, ram=plan.least_ram_bytes + 20 * 2**20, **options)
    ids = torch.tensor([tokens(1500, 0)])
    first = model.generate(ids, max_new_tokens=1)
    report = tt.report(model)
    assert plan.weight_bytes / 3 < report.bytes_read < 1.2 * plan.weight_bytes
    assert report.notes["context"]["chunk_tokens"] < 1000
    assert first[0, -1] == model(ids, logits_to_keep=1).logits.argmax()


def test_each_request_samples_as_generate_does_with_its_seed(tmp_path):
    scheduler = scheduler_of(model := load(tmp_path))
    settings = [
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 2.0, "top_k": 0, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 0, "min_p": 0.2, "repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
    ]
    answers = [
        Answer(scheduler, tokens(9 + i, i), 8, seed=i, **each) for i, each in enumerate(settings)
    ]
    finish(scheduler)
    check(model, *answers)


def test_presence_and_frequency_penalties_count_the_answers_tokens():
    engine, ids = Engine.of(model := pair()[0]), torch.tensor([[2, 2, 0, 0, 0, 1]])

    def choose(**penalty):
        sampler = engine.sampler([2, 2], Sampling(**penalty))
        return sampler.choose(torch.tensor([[3.0, 2.0, 0.5]]), 6, lambda: ids)

    assert (choose(frequency_penalty=0.6), choose(presence_penalty=0.6)) == ([1], [0])
    assert engine.model is model


@pytest.mark.parametrize("name", ["llama", "phi3"])
@pytest.mark.parametrize("format", ["int8", "fp32"])
def test_a_long_rotation_changes_neither_a_short_neighbour_nor_a_short_prefix(
    name, format, tmp_path
):
    width = build_tiny(name)[0].model.rotary_emb.inv_freq.numel()
    rope = {"rope_type": "longrope", "short_factor": [1.0] * width, "long_factor": [5.0] * width}
    switch = {"original_max_position_embeddings": 48}
    config = {"rope_parameters": rope | switch | {"factor": 4.0}} | switch
    scheduler = scheduler_of(model := load(tmp_path, name, config, format=format))
    answers = []
    for lengths in (36, 90), (100, 38, 46):
        answers += [Answer(scheduler, tokens(100, 0)[:length], 6) for length in lengths]
        finish(scheduler)
    check(model, *answers)
    assert answers[3].sequence.reused >= 36


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5"])
@pytest.mark.parametrize("format", ["int8", "fp32"])
def test_a_draft_changes_no_answer_over_any_cache(name, format, tmp_path):
    model, draft = load(tmp_path, name, format=format), load(tmp_path, name, format="q4")
    draft.resize_token_embeddings(300)
    scheduler = scheduler_of(model, speculation=Speculation.of(Engine.of(model), draft))
    first = answer(scheduler, tokens(20, 0), 24)
    second = answer(scheduler, first.prompt + first.tokens + [7, 8], 24, temperature=0.3)
    assert second.sequence.reused == 43
    assert note(model)["passes"] < 44 or (format, name != "llama") == ("fp32", True)
    check(model, first, second)


@pytest.mark.parametrize("format", ["int8", "fp32"])
def test_a_scored_text_frees_its_cache_without_the_collector(format, tmp_path):
    scheduler = scheduler_of(load(tmp_path, format=format))
    gc.disable()
    try:
        sequence = Sequence(tokens(140, 0), 140, owner=None)
        assert [len(scheduler.score(sequence, count)) for count in (130, 10)] == [130, 10]
        cache = weakref.ref(sequence.cache)
        # The runner knows its last pass.
        scheduler.score(sequence := Sequence(tokens(8, 1), 8, owner=None), 8)
        assert cache() is None
    finally:
        gc.enable()


def test_a_failure_ends_only_the_request_that_causes_it(tmp_path):
    scheduler = scheduler_of(model := load(tmp_path, format="fp32"))
    good, bad = Answer(scheduler, tokens(9, 0), 6), Answer(scheduler, [200, *tokens(5, 1)], 6)

    def fail(_, args):
        if 200 in args[0]:
            raise tt.StorageError("The read failed.")

    with model.get_input_embeddings().register_forward_pre_hook(fail):
        finish(scheduler)
    assert [type(each) for each in bad.ends] == [tt.StorageError]
    check(model, good, answer(scheduler, bad.prompt, 6))


@pytest.mark.parametrize("operation", ["write", "read"])
def test_a_disk_that_fails_for_prefixes_costs_only_their_reuse(operation, tmp_path, monkeypatch):
    options = {"context": 1024, "offload_folder": tmp_path}
    folder = load(tmp_path, config=WIDE, **options).name_or_path
    least_bytes = tt.plan(folder, format="int8", **options).least_ram_bytes
    scheduler = scheduler_of(
        model := load(tmp_path, config=WIDE, ram=least_bytes + 12 * 2**20, **options)
    )

    def fail(*_, **__):
        raise tt.StorageError(errno.errorcode[errno.ENOSPC])

    if operation == "write":
        monkeypatch.setattr(Extent, "write", fail)
    answers = [answer(scheduler, tokens(200, seed), 2) for seed in range(24)]
    if operation == "read":
        assert tt.report(model).bytes_written > 0
        real, broken = (
            Extent.read,
            {page.disk.extent for page in scheduler.room.space._sealed if page.disk},
        )
        monkeypatch.setattr(
            Extent, "read", lambda self, *a, **k: (fail if self in broken else real)(self, *a, **k)
        )
    again = answer(scheduler, answers[0].prompt, 2)
    monkeypatch.undo()
    check(model, again, answers[-1])
    assert again.sequence.reused == 0


def test_ctrl_c_ends_what_runs_and_the_next_request_works(monkeypatch):
    scheduler = scheduler_of(model := pair("qwen3.5")[0])
    stopped = Answer(scheduler, tokens(300, 0), 5)

    def execute(binding, passes, *rest):
        if passes[0].layer == 1:
            raise KeyboardInterrupt
        real(binding, passes, *rest)

    real = native.execute
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "execute", execute)
        finish(scheduler)
    assert [type(each) for each in stopped.ends] == [KeyboardInterrupt]
    check(model, answer(scheduler, stopped.prompt, 5))


def test_generate_batch_gives_each_prompt_its_own_answer_under_transformers_names(tmp_path):
    model, prompts = load(tmp_path), [tokens(3 + 17 * seed % 150, seed) for seed in range(70)]
    config = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=list(range(40, 60)))
    scored = transformers.ContinuousBatchingConfig(return_logprobs=True)
    results = model.generate_batch(prompts, config, scored, record_timestamps=True)
    assert (
        list(results) == [f"req_{index}" for index in range(70)] and model.generate_batch([]) == {}
    )
    for prompt, result in list(zip(prompts, results.values(), strict=True))[::7]:
        alone = type(model).generate(model, torch.tensor([prompt]), config)[0]
        assert (
            result.is_finished() and result.prompt_ids + result.generated_tokens == alone.tolist()
        )
        expected = model(alone[None, :-1]).logits[0, -1].log_softmax(0)[alone[-1]]
        assert math.isclose(result.logprobs[-1], expected, abs_tol=1e-5)
        assert len(result.timestamps) == len(result.generated_tokens)
    with pytest.raises(tt.TiersError, match="0 to 258"):
        model.generate_batch([[1, 999]])


def test_generate_batch_keeps_its_logits_out_of_the_heap_only_while_it_runs(tmp_path, monkeypatch):
    model, thresholds = load(tmp_path), []
    monkeypatch.setattr(heap, "_tight_owners", set())
    monkeypatch.setattr(heap.system, "bypass_heap_from", thresholds.append)
    model.generate_batch([tokens(5, 0)], max_new_tokens=2)
    assert min(thresholds) == heap.TIGHT_THRESHOLD_BYTES < thresholds[-1]


def test_a_draft_that_fails_in_a_guess_starts_again_with_its_request(monkeypatch):
    (model, _), (small, _) = pair(), pair()
    scheduler = scheduler_of(model, speculation=Speculation.of(Engine.of(model), small))
    (draft,) = scheduler.speculation.models
    first, real, steps = answer(scheduler, tokens(9, 0), 2), draft._scheduler.runners.run, []

    def run(parts):
        if parts[0].parents:
            monkeypatch.setattr(draft._scheduler.runners, "run", real)
            raise tt.StorageError("The read failed.")
        return real(parts)

    def count():
        steps.append(None)
        if len(steps) > 1000:
            pytest.fail("The draft waits for logits that never come.")

    monkeypatch.setattr(draft._scheduler.runners, "run", run)
    monkeypatch.setattr(
        draft._scheduler, "_compose", lambda f=draft._scheduler._compose: count() or f()
    )
    check(model, answer(scheduler, first.prompt, 8))
