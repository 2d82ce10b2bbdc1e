"""The blocks of a prompt share one workspace, which is gone whenever other code needs the room."""

import weakref

import pytest
import torch
from decoders import pair, tokens

from torch_tiers.fusion import workspace


@pytest.fixture
def made(monkeypatch):
    def pages(nbytes):
        found.append(weakref.ref(tensor := original(nbytes)))
        return tensor

    found, original = [], workspace.pages
    monkeypatch.setattr(workspace, "pages", pages)
    return found


@pytest.fixture
def model():
    with torch.no_grad():
        yield pair(intermediate_size=4096)[0]


def test_it_is_gone_before_the_last_norm(model, made, monkeypatch):
    def forward(x):
        alive.extend(each() is not None for each in made)
        return x

    alive = []
    monkeypatch.setattr(model.model.norm, "forward", forward)
    model(tokens(1, 100))
    assert alive == [False]


def test_blocks_with_a_hook_between_them_share_none(model, made):
    ids, alive = tokens(1, 100), []
    expected = model(ids).logits
    model.model.layers[0].register_forward_hook(lambda *_: alive.append(made[-1]() is not None))
    assert torch.equal(model(ids).logits, expected)
    assert alive == [False]
    assert len(made) == 1 + len(model.model.layers)


def test_it_is_gone_after_a_failure(model, made, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch_tiers.fusion.executor.execute", fail)
    with pytest.raises(KeyboardInterrupt):
        model(tokens(1, 100))
    assert [each() for each in made] == [None]
