"""Whatever joins, leaves, is guessed, evicted or restarts, a request's tokens stay the same."""

import contextlib
import itertools
from collections import Counter

import pytest
from answers import END, Answer, answer, load, scheduler_of, tokens
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.tiers.plan.placement import Tier

WIDE = {"hidden_size": 256, "head_dim": 128, "num_key_value_heads": 4}
MODELS = {
    "plain": ("llama", {}),
    "window": ("gemma2", {"sliding_window": 100}),
    "delta net": ("qwen3.5", {}),
}
MOST_TOKENS = 600
picks = st.integers(0, 1000)


class Requests(RuleBasedStateMachine):
    def __init__(self, start, alone, seen):
        super().__init__()
        self.start, self.alone, self.seen = start, alone, seen
        self.texts = [[*tokens(count, count), END] for count in (20, 130, 280)]
        self.asked, self.job = [], contextlib.ExitStack()
        self.begin()

    def begin(self):
        model = self.start()
        self.scheduler = scheduler_of(model, 3, Speculation.of(Engine.of(model)))
        self.model, self.pool = model, self.scheduler.engine.pool
        self.job.enter_context(self.scheduler.working())

    def end(self):
        self.job.close()
        self.pool.archive.wait()
        note = self.scheduler.engine.note
        assert note["runner"] != "module" and not note["unusable_entries"]
        assert note["prefix_not_kept"] is note["prefix_not_read"] is None
        self.seen.update({key: note[key] for key in ("reused_tokens", "loaded_tokens")})

    @rule(
        pick=picks,
        dropped=st.sampled_from([0, 1, 5, 70]),
        added=st.sampled_from([0, 1, 9, 40, 140]),
        count=st.sampled_from([1, 4, 12]),
        sampled=st.booleans(),
        passes=st.sampled_from([0, 1, 3, 16]),
    )
    def join(self, pick, dropped, added, count, sampled, passes):
        """It goes on from an earlier text, whose end its client may have rewritten."""
        text = self.texts[-1 - pick % len(self.texts)][:MOST_TOKENS]
        prompt = text[: max(len(text) - dropped, 1)] + tokens(added, pick) + [END] * (added > 1)
        sampling = {"temperature": 0.7} if sampled else {}
        self.asked.append(Answer(self.scheduler, prompt, count, seed=pick, **sampling))
        self.texts.append(prompt)
        self.advance(passes)

    @rule(passes=st.sampled_from([1, 3, 16]))
    def advance(self, passes):
        for _ in range(passes):
            self.scheduler.advance()

    @rule(pick=picks)
    def cancel(self, pick):
        if live := self.scheduler.running + self.scheduler.waiting:
            live[pick % len(live)].cancel()

    @rule(is_forgotten=st.booleans())
    def evict(self, is_forgotten):
        if is_forgotten:
            self.pool.archive.wait()  # What is reused next must not depend on the disk's speed.
            self.pool.forget_oldest()
        elif not self.scheduler.running:
            self.pool.space.give_way(Tier.RAM, 1 << 40)

    @rule()
    def restart(self):
        for each in self.asked:
            each.sequence.cancel()
        self.scheduler.tidy()
        self.end()
        self.begin()

    @invariant()
    def each_has_the_tokens_that_it_has_alone(self):
        for each in [each for each in self.asked if each.ends]:
            self.asked.remove(each)
            alone = answer(self.alone, each.prompt, each.count, seed=each.seed, **each.sampling)
            length = len(each.tokens) if each.sequence.is_cancelled else each.count
            assert (each.tokens, each.ends, alone.sequence.reused) == (
                alone.tokens[:length],
                [None],
                0,
            )
            self.texts.append(each.prompt + each.tokens)

    def teardown(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.scheduler.advance()
        self.end()
        self.each_has_the_tokens_that_it_has_alone()


@pytest.mark.parametrize(
    ("examples", "steps"), [(3, 8), pytest.param(20, 25, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", MODELS)
def test_a_request_gets_the_tokens_that_it_gets_alone(kind, examples, steps, tmp_path):
    name, config = MODELS[kind]
    options = {"format": "int8", "context": 1024, "offload_folder": tmp_path}
    model = load(tmp_path, name, WIDE | config | {"max_position_embeddings": 1024}, **options)
    options["ram"] = tt.plan(model.name_or_path, **options).least_ram_bytes
    alone, seen, numbers = Scheduler(Engine.of(model), 1), Counter(), itertools.count()

    @seed(0)
    def machine():
        folder = tmp_path / f"prompts-{next(numbers)}"

        def start():
            model = tt.from_pretrained(
                alone.engine.model.name_or_path, prompt_cache=folder, **options
            )
            model.generation_config.eos_token_id = END
            return model

        return Requests(start, alone, seen)

    limits = {"max_examples": examples, "stateful_step_count": steps, "deadline": None}
    quiet = {"database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(machine, settings=settings(**limits, **quiet))
    assert examples < 10 or seen["reused_tokens"] > seen["loaded_tokens"] > 0
