"""Seeded random sequences of our calls and torch's on random modules, beside a plain twin."""

import copy
import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D
from twins import relative_error, to_disk, values

import torch_tiers as tt


class Stack(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, outputs, inputs) / inputs**0.5)

    def forward(self, x):
        return F.linear(x, self.weight[1]) + x @ self.weight[2].T


class Filter(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.mT).mT


LAYERS = [
    lambda inputs, outputs: nn.Linear(inputs, outputs),
    lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False),
    lambda inputs, outputs: Conv1D(outputs, inputs),
    lambda inputs, outputs: Stack(outputs, inputs),
    lambda inputs, outputs: Filter(inputs, outputs, 3, padding=1),
]


def random_module(rng):
    widths = [rng.choice([7, 33, 64, 100, 400]) for _ in range(rng.randint(2, 4))]
    table, head = nn.Embedding(50, widths[0]), nn.Linear(widths[0], 50)
    if rng.random() < 0.5:
        head.weight = table.weight
    body = [
        nn.Sequential(rng.choice(LAYERS)(a, b), nn.LayerNorm(b), nn.Tanh())
        for a, b in zip(widths, widths[1:] + widths[:1], strict=True)
    ]
    return nn.Sequential(table, *body, head)


class Pair:
    """Each method is a step. Those that round must stay near the twin, which then follows."""

    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        self.rng, self.folder = random.Random(seed), folder
        self.ours = random_module(self.rng)
        self.twin = copy.deepcopy(self.ours)
        self.copies = []

    def follow(self, limit):
        with torch.no_grad():
            for ours, theirs in self.parameters():
                assert relative_error(values(ours), theirs) <= limit
                theirs.copy_(values(ours))

    def parameters(self):
        return list(zip(self.ours.parameters(), self.twin.parameters(), strict=True))

    def part(self):
        return self.rng.choice([self.ours, self.ours, self.rng.choice(self.ours[1:-1])])

    def step_quantize(self):
        tt.quantize(self.part(), self.rng.choice(["int8", "q4", "q4_min", "bf16", "fp16"]))
        self.follow(0.15)

    def step_offload(self):
        to_disk(self.part(), policy=tt.OffloadToDisk(self.rng.choice([0, 0.001, 1])))

    def step_materialize(self):
        tt.materialize(self.part())

    def step_cast(self):
        dtype = self.rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
        self.ours.to(dtype), self.twin.to(dtype)
        self.follow(0.01)

    def step_copy(self):
        self.copies.append((self.ours, copy.deepcopy(self.twin)))
        self.ours = copy.deepcopy(self.ours)

    def step_save_and_load(self):
        tt.save(self.ours, self.folder)
        target = self.rng.choice([self.ours, copy.deepcopy(self.twin).to("meta")])
        self.ours = tt.load(target, self.folder, policy=tt.OffloadToDisk(self.rng.choice([0, 1])))

    def step_torch_save(self):
        torch.save(self.ours.state_dict(), file := io.BytesIO())
        file.seek(0)
        self.ours.load_state_dict(torch.load(file))

    def step_write(self):
        ours, theirs = self.rng.choice(self.parameters())
        rows, new = slice(self.rng.randrange(len(theirs)), None), torch.randn_like(theirs)
        write = self.rng.choice(
            [lambda w: w[rows].neg_(), lambda w: w.copy_(new), lambda w: w.add_(new)]
        )
        with torch.no_grad():
            write(ours), write(theirs)
        self.follow(0.15 if isinstance(ours, tt.QuantizedTensor) else 0)

    def check(self, ours, twin):
        assert list(ours.state_dict()) == list(twin.state_dict())
        for mine, theirs in zip(ours.parameters(), twin.parameters(), strict=True):
            assert mine.dtype == theirs.dtype and torch.equal(values(mine), theirs)
        ids = torch.randint(50, (2, self.rng.choice([1, 3, 20])))
        with self.rng.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])():
            assert relative_error(ours(ids), twin(ids)) < 0.1


STEPS = [name for name in vars(Pair) if name.startswith("step_")]
SEEDS = [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 600))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:.*lost in rounding")
def test_any_sequence_matches_the_plain_twin(seed, tmp_path):
    pair = Pair(seed, tmp_path)
    for name in pair.rng.choices(STEPS, k=16):
        print(name)
        getattr(pair, name)()
        pair.check(pair.ours, pair.twin)
    for ours, twin in pair.copies:
        pair.check(ours, twin)
