"""A small tied model, and a training loop to compare optimizers in."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_tiers as tt

VOCAB, WIDTH = 700, 200


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(4))
        )
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.05)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))).float(), ids.roll(1))


def plain(dtype=torch.float32):
    torch.manual_seed(0)
    return Tied().to(dtype)


def batch(index):
    return torch.randint(VOCAB, (32,), generator=torch.Generator().manual_seed(index))


def train(net, optimizer, steps=range(3), calls=1, before_step=lambda net: None):
    for step in steps:
        for call in range(calls):
            net(batch(step * calls + call)).backward()
        before_step(net)
        optimizer.step()
        optimizer.zero_grad()
    return values(net)


def values(net):
    return {name: torch.empty(p.shape).copy_(p.detach()) for name, p in net.named_parameters()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


# An `eps` this large keeps the rounding of a gradient near zero from deciding its sign.
SETTINGS = {"lr": 1e-3, "eps": 1e-4}


def reference(net, **options):
    return torch.optim.AdamW(net.parameters(), **SETTINGS | options)


def ours(net, **options):
    return tt.AdamW(net.parameters(), **SETTINGS | options)
