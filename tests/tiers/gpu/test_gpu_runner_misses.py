"""Mixtures whose experts are partly in RAM, on the GPU runner."""

import pytest
import torch
from runner_subjects import TOKENS, Passes, error, load, plain_logits, python_calls

import torch_tiers as tt
from torch_tiers.tiers.plan.rates import Rates

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
SIZES = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


@pytest.fixture
def half_in_ram(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(Rates, "tokens_faster_on_cpu", lambda *_: 8)
    model, plain = load("qwen3_moe", tmp_path, settings=SIZES | {"initializer_range": 0.05})
    store = Passes(model).scheduler.room.store
    store.expect_pass = lambda *_: None
    limit = store.ledger[0] * 6 // 10
    store._governors[0].expect_pass(limit, 0)
    return model, plain


def test_the_cpu_takes_the_misses_and_no_expert_crosses(half_in_ram):
    model, plain = half_in_ram
    passes = Passes(model)
    sequence, before = passes.sequence(), tt.report(model)
    logits = torch.cat([passes.feed(sequence, TOKENS[:3]), passes.feed(sequence, TOKENS[3:6], 3)])
    assert error(logits, plain_logits(plain, TOKENS[:6], 6)) < 0.02
    routed = passes.scheduler.room.store.routed_bytes
    assert routed[0] > 0 < routed[1] and tt.report(model).bytes_sent == before.bytes_sent
    assert not passes.runners.native.is_exact


def test_a_layer_with_misses_takes_one_wait(half_in_ram, machine):
    passes = Passes(half_in_ram[0])
    passes.feed(passes.sequence(), TOKENS[:2])  # So that its experts are known.
    passes.feed(sequence := passes.sequence(), TOKENS[:1])
    waits = machine.waits
    calls = python_calls(lambda: passes.feed(sequence, TOKENS[1:2]))
    assert machine.waits - waits == 2 + 2  # And one each for the embedding and the logits.
    by_layer = "misses.py", "gpu_handle.py", "handle.py", "native.py", "decoder.py", "call.py"
    once = 10  # For the inputs, the embedding in RAM, and the call itself.
    assert sum(map(calls.__getitem__, by_layer)) <= 2 * 20 + once, calls
