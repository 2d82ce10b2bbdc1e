"""Guesses change nothing at the borders either: of angles, of runners and of calls."""

import signal

import pytest
import torch
from decoders import in_steps, pair, undrafted
from test_generate import DETAILS, engine, padded
from test_speculation import PROMPT, count, wide_trees  # noqa: F401
from transformers import DynamicCache

import torch_tiers as tt
from torch_tiers.engine.drafting import KEY, Drafting
from torch_tiers.engine.runners.native import NativeRunner

OPTIONS = {"max_new_tokens": 24, "eos_token_id": None, **DETAILS}


def assert_same_with_guesses(model, **options):
    guessed = [model.generate(PROMPT, **OPTIONS | options) for _ in range(3)]
    assert count(model, "accepted") > 0
    expected = undrafted(model).generate(PROMPT, **OPTIONS | options)
    for each in guessed:
        assert torch.equal(torch.stack(each.logits), torch.stack(expected.logits))
    # One step each, since transformers' dynamic angles remember the longest sequence so far.
    after = (in_steps(model, PROMPT[:, :1], 1, cache=x.cache) for x in (guessed[-1], expected))
    assert torch.equal(*after)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_token_that_stands_for_a_picture_is_never_guessed(is_written):
    torch.manual_seed(0)
    model, ordinary = pair()
    plain = ordinary.generate(PROMPT, **OPTIONS)
    written = plain.sequences[0].tolist()
    seconds = [row[0].topk(2).indices[1].item() for row in plain.logits]
    unwritten = next(token for token in seconds if token not in written)
    model.config.image_token_id = written[14] if is_written else unwritten
    assert_same_with_guesses(model)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_wide_tree_before_the_usual_length_has_the_short_angles(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
        rope |= {"original_max_position_embeddings": 20}
    longest = 80 if kind == "longrope" else 20
    torch.manual_seed(0)
    assert_same_with_guesses(pair(rope_parameters=rope, max_position_embeddings=longest)[0])


def test_guesses_stop_at_the_end_of_a_table_of_positions():
    assert_same_with_guesses(pair("gpt2", max_position_embeddings=32)[0])


@pytest.mark.parametrize("family", ["mistral", "qwen3.5"])
def test_an_end_token_may_lie_within_an_accepted_path(family):
    model, _ = pair(family)
    end = model.generate(PROMPT, **OPTIONS).sequences[0, 20].item()
    assert_same_with_guesses(model, eos_token_id=end, min_new_tokens=9)


def test_nothing_is_guessed_where_each_token_must_show_in_the_users_cache():
    model, _ = pair()
    for _ in range(2):
        cache = DynamicCache(config=model.config)
        model.generate(PROMPT, **OPTIONS, cache=cache, logits_processor=[lambda ids, x: x])
    assert count(model, "drafted") == 0 and engine(model)["passes"] == 48


def test_ctrl_c_while_a_path_is_accepted_leaves_the_users_cache_whole(monkeypatch):
    model, _ = pair("qwen3.5")
    ids = model.generate(PROMPT, **OPTIONS).sequences
    accept, cache = NativeRunner.accept, DynamicCache(config=model.config)

    def interrupted(self, trees):
        accept(self, trees)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(NativeRunner, "accept", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPT, **OPTIONS, cache=cache)
    new_tokens = cache.get_seq_length() + 1 - PROMPT.shape[1]
    expected = undrafted(model).generate(PROMPT, **OPTIONS | {"max_new_tokens": new_tokens})
    after = (in_steps(model, ids[:, :2], 1, cache=each) for each in (cache, expected.cache))
    assert torch.equal(*after)


def test_a_draft_with_a_shorter_context_serves_a_batch():
    (model, draft), (ids, mask) = pair("gemma2"), padded(1, 30, 11)
    options = {"attention_mask": mask, "max_new_tokens": 20, "pad_token_id": 0}
    expected = undrafted(model).generate(ids, **options)
    draft.config.max_position_embeddings, draft.config.image_token_id = 36, expected[0, -9].item()
    vars(model)[KEY] = Drafting(draft=tt.optimize(draft))
    assert torch.equal(model.generate(ids, **options), expected)
    assert engine(model)["drafters"]["draft_model"]["accepted"] > 0
