"""A row of a tree has the bits that it would have if its ancestors were all the rows."""

import random

import pytest
import torch
from answers import load, tokens
from decoders import pair

from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Rows, Sequence


def check_trees(model, lengths):
    choices, scheduler = random.Random(0), Scheduler(Engine.of(model), len(lengths))
    sequences = scheduler.waiting[:] = [Sequence(tokens(n, n), n + 100) for n in lengths]
    scheduler.logits(sequences)
    for size in 9, 2, 64, 20:
        for sequence in sequences:
            sequence.append(1)
        scheduler.tidy()
        trees = []
        for sequence in sequences:
            parents = [-1, *(choices.randrange(max(row - 6, 0), row) for row in range(1, size))]
            trees.append(Rows(sequence, [1, *range(3, size + 2)], size, parents))
        scheduler.run_pass(trees)
        for tree in trees:
            known = tree.sequence.tokens.tolist()
            for row in size // 2, size - 1:
                path = [tree.tokens[each] for each in tree.path(row)[1:]]
                expected = model(torch.tensor([known + path])).logits[0, -1]
                assert torch.equal(tree.sequence.logits[row], expected.float())
            for token in path:
                tree.sequence.append(token)
    assert Engine.of(model).note["runner"] == "native"


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4", "qwen3.5", "gpt_oss"])
def test_trees_cross_pages_windows_and_recurrences(family):
    settings = {"num_local_experts": 4, "sliding_window": 8} if family == "gpt_oss" else {}
    check_trees(pair(family, "q4", torch.bfloat16, **settings)[0], (58, 121))


@pytest.mark.parametrize("kv_format", ["fp16", "int8", "q4"])
def test_trees_lie_in_pages_of_any_format(kv_format, tmp_path):
    check_trees(load(tmp_path, "qwen2", kv_format=kv_format), (60,))
