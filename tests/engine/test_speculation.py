"""Guesses save passes, and change no token, no logit and no cache."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from answers import Answer, answer, finish, living_sequences, load, scheduler_of, tokens
from decoders import FAMILIES, in_steps, pair, undrafted
from test_generate import DETAILS, MIXTURES, engine, padded, theirs

import torch_tiers as tt
from torch_tiers.engine.drafters import Drafter, Node
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.engine.speculation import speculation, trees
from torch_tiers.engine.speculation.acceptance import Acceptance
from torch_tiers.engine.speculation.costs import WIDTHS, Costs
from torch_tiers.engine.speculation.speculation import Speculation

PROMPT = torch.tensor([tokens(7, 0)])


@pytest.fixture(autouse=True)
def wide_trees(monkeypatch):
    monkeypatch.setattr(
        speculation, "_FIRST_COSTS", dict.fromkeys(speculation._FIRST_COSTS, (16, 0.02))
    )


def count(model, what):
    return sum(each[what] for each in engine(model).get("drafters", {}).values())


def drafting(model, batch=4, draft=None):
    return scheduler_of(model, batch, Speculation.of(Engine.of(model), draft))


@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_every_fused_family_has_the_same_bits_with_guesses(family):
    model, _ = pair(family, "q4", torch.bfloat16, **MIXTURES.get(family, {}))
    options = {"max_new_tokens": 24, "eos_token_id": None, **DETAILS}
    expected = theirs(model, PROMPT, **options)
    for _ in range(2):  # The second time, it knows what comes.
        ours = model.generate(PROMPT, **options)
        assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))
    assert count(model, "drafted") > count(model, "accepted") > 8
    after = (in_steps(model, PROMPT[:, :2], 1, cache=each.cache) for each in (ours, expected))
    assert torch.equal(*after)


@pytest.mark.parametrize("more", [{}, {"top_k": 3, "repetition_penalty": 1.05}])
def test_guesses_leave_sampled_tokens_and_the_random_stream_as_they_are(more):
    model, _ = pair()
    options = {"max_new_tokens": 40, "do_sample": True, "temperature": 0.02, "eos_token_id": None}
    for seed in range(4):
        results = []
        for generate in model.generate, lambda *args, **kwargs: theirs(model, *args, **kwargs):
            torch.manual_seed(seed)
            results.append((generate(PROMPT, **options, **more).tolist(), torch.rand(1).item()))
        assert results[0] == results[1]
    assert count(model, "accepted") > 0


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3.5"])
def test_the_samples_of_a_greedy_batch_are_guessed_and_end_each_by_itself(family):
    (model, _), (ids, mask) = pair(family), padded(3, 30, 11)
    options = {"attention_mask": mask, "max_new_tokens": 20, "pad_token_id": 0}
    end = theirs(model, ids, eos_token_id=None, **options)[1, -9].item()
    first = model.generate(ids, eos_token_id=end, **options)
    second = model.generate(ids, eos_token_id=end, **options)
    expected = undrafted(model).generate(ids, eos_token_id=end, **options)
    assert first.tolist() == second.tolist() == expected.tolist()
    assert count(model, "accepted") > 0


@pytest.mark.parametrize("kv_format", [None, "int8"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5"])
def test_streamed_requests_are_guessed_together_over_reused_caches(name, kv_format, tmp_path):
    options = {"kv_format": kv_format, "context": 256, "offload_folder": tmp_path}
    config = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    config |= {"layer_types": ["linear_attention", "full_attention"] * 4} if "3.5" in name else {}
    folder = (plain := load(tmp_path, name, config, **options)).name_or_path
    plan = tt.plan(folder, format="int8", **options)
    ram = plan.least_ram_bytes + plan.weight_bytes // 3
    scheduler = drafting(model := load(tmp_path, name, config, ram=ram, **options))
    alone, prompts = Scheduler(Engine.of(plain), 1), [tokens(n, n) for n in (5, 50, 61)]
    for _ in range(2):
        asked = [Answer(scheduler, prompt, 20) for prompt in prompts]
        finish(scheduler)
        assert [each.tokens for each in asked] == [answer(alone, x, 20).tokens for x in prompts]
        prompts = [each.prompt + each.tokens[:5] for each in asked]
    assert count(model, "accepted") > 0 < engine(model)["reused_tokens"]
    assert tt.report(model).disk_bytes > 0


def test_the_least_budget_has_no_room_for_guesses_and_says_so(tmp_path):
    options = {"format": "int8", "context": 64}
    ram = tt.plan(load(tmp_path).name_or_path, **options).least_ram_bytes
    answer(drafting(model := load(tmp_path, ram=ram, **options)), tokens(20, 0), 12)
    assert "no room" in engine(model)["not_drafting"]


def test_what_one_owner_teaches_is_never_guessed_for_another():
    scheduler = drafting(model := pair()[0])

    def passes(owner):
        before = engine(model)["passes"]
        answer(scheduler, tokens(7, 0), 30, owner=owner)
        return engine(model)["passes"] - before

    first, again, other = map(passes, "aab")
    assert again < first == other


def test_a_change_between_two_tokens_of_one_pass_holds_from_the_next():
    def run(model):
        def change(ids, scores):
            if ids.shape[1] == 19:
                model.model.norm.weight.data.neg_()
            return scores

        model.generate(PROMPT, max_new_tokens=24, eos_token_id=None)
        return model.generate(
            PROMPT, max_new_tokens=24, eos_token_id=None, logits_processor=[change]
        )

    torch.manual_seed(0)
    ours = run(model := pair()[0])
    torch.manual_seed(0)
    assert torch.equal(ours, run(undrafted(pair()[0])))
    assert count(model, "accepted") > 10


def test_nothing_is_guessed_unasked_where_results_agree_only_to_rounding(tmp_path):
    scheduler = drafting(model := load(tmp_path, "bloom", format="fp32"))
    for _ in range(2):
        answer(scheduler, tokens(7, 0), 12)
    assert count(model, "drafted") == 0 and "rounding" in engine(model)["not_drafting"]


@pytest.mark.parametrize("option", ["assistant_model", "prompt_lookup_num_tokens"])
def test_transformers_ways_of_drafting_run_on_the_engine(option):
    model, draft = pair()
    options = {"max_new_tokens": 30, "eos_token_id": None}
    ids = theirs(model, PROMPT, **options)
    expected = theirs(model, ids, **options)
    given = tt.optimize(draft) if option == "assistant_model" else 4
    assert torch.equal(undrafted(model).generate(ids, **options, **{option: given}), expected)
    assert engine(model)["runner"] == "native" and count(model, "drafted") > 0
    assert option != "assistant_model" or engine(model)["passes"] < 15


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_guessed_answer_and_its_cache_die_without_the_collector(has_draft, do_sample):
    model, draft = pair()
    options = {"max_new_tokens": 24, "eos_token_id": None, "return_dict_in_generate": True}
    options |= {"assistant_model": tt.optimize(draft)} if has_draft else {}
    options |= {"do_sample": True, "temperature": 0.02} if do_sample else {}
    model.generate(PROMPT, **options)
    gc.collect()
    gc.disable()
    try:
        before = living_sequences()
        cache = weakref.ref(model.generate(PROMPT, **options).cache)
        assert cache() is None and living_sequences() == before
    finally:
        gc.enable()
    assert count(model, "accepted") > 0


@pytest.mark.parametrize(("free_rows", "slope"), [(1, 0.8), (16, 0.01)])
def test_the_cost_of_rows_is_learnt_though_the_machines_speed_drifts(free_rows, slope):
    costs, choices, speed = Costs(4, 0.1), random.Random(0), 1.0
    for _ in range(600):
        rows, speed = choices.choice(WIDTHS[:8]), speed * choices.uniform(0.97, 1.035)
        costs.add(rows, (1 + slope * max(rows - free_rows, 0)) / speed)
    expected = [1 + slope * max(rows - free_rows, 0) for rows in WIDTHS[:8]]
    assert costs.relative()[:8] == pytest.approx(expected, rel=0.25)


class Guesser(Drafter):
    """A small model, whose look takes a tenth of a pass, and who always says token 1."""

    name, seconds = "guesser", 0.1

    def __init__(self, behind_s=0.0):
        self.behind_s, self.looks = behind_s, 0

    def seconds_behind(self, sequence):
        return self.behind_s

    def can_look_past(self, node):
        return True

    def look_past(self, nodes):
        self.looks += 1
        for node in nodes:
            node.guesses[self.name] = {1: 0.8}


def grown(drafters, acceptance, tokens_left=100, times=None):
    root = Node(Sequence([5, 6], 2 + tokens_left), 6)
    tree = trees.Tree(root, drafters, acceptance, tokens_left, False, lambda _: True, times)
    trees.grow([tree], [1 + 0.01 * rows for rows in WIDTHS], 1.0, 64)
    return tree


def test_a_small_model_that_is_never_right_is_seldom_asked_until_it_is_right_again():
    drafter, acceptance = Guesser(), Acceptance()

    def looks(passes, token):
        before = drafter.looks
        for _ in range(passes):
            acceptance.add(grown([drafter], acceptance).root.guesses, token)
        return drafter.looks - before

    looks(30, 2)
    assert 0 < looks(200, 2) * drafter.seconds < 0.01 * 200
    assert looks(40, 1) > 20


@pytest.mark.parametrize(("tokens_left", "is_asked"), [(10, False), (100, True)])
def test_a_small_model_catches_up_only_if_enough_tokens_are_to_come(tokens_left, is_asked):
    grown([drafter := Guesser(behind_s=20.0)], Acceptance(), tokens_left)
    assert bool(drafter.looks) == is_asked


def test_every_root_is_run_though_fewer_rows_seem_to_pay_better():
    roots = [Node(Sequence([5, 6], 9), 6) for _ in range(2)]
    planted = [trees.Tree(root, [], Acceptance(), 4, False, lambda _: True) for root in roots]
    trees.grow(planted, [1.0] + [5.0] * (len(WIDTHS) - 1), 1.0, 64)
    assert [tree.nodes for tree in planted] == [[root] for root in roots]


@pytest.mark.parametrize(("guessed", "rows"), [(1, 8), (8, 16)])
def test_a_batch_is_not_slowed_for_the_guesses_of_one_sequence(guessed, rows):
    class Sure(Drafter):
        name = "sure"

        def guess(self, node):
            return {1: 0.9}

    planted = [
        trees.Tree(root, [Sure()] * (index < guessed), Acceptance(), 9, False, lambda _: True)
        for index, root in enumerate(Node(Sequence([5, 6], 20), 6) for _ in range(8))
    ]
    trees.grow(planted, [max(1, 0.05 * width + 0.6) for width in WIDTHS], 1.0, 16)
    assert sum(len(tree.nodes) for tree in planted) == rows


def test_coming_draws_weigh_a_small_models_guesses_and_not_a_tables():
    class Table(Drafter):
        name = "table"

        def guess(self, node):
            return {2: 0.1, 3: 0.05}

    def slow_but_for_3(tokens):
        return np.array([0.01 if token == 3 else 9.0 for token in tokens])

    root = grown([Table(), Guesser()], Acceptance(), times=itertools.repeat(slow_but_for_3)).root
    assert root.guesses["guesser"][1] < 0.2
    assert [token for _, token in root.ranked if token != 1] == [2, 3]


def test_a_drafter_is_believed_as_far_as_it_has_been_right():
    acceptance = Acceptance()
    guesses = {"boaster": {1: 0.9}, "modest": {2: 0.1}}
    for step in range(100):
        acceptance.add(guesses, 2 if step % 2 else 3)
    chances = acceptance.chances(guesses)
    assert chances[1] < 0.1 and chances[2] == pytest.approx(0.5, abs=0.2)
