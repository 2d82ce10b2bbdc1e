"""What a token costs on the GPU runner, and what makes it decline."""

import dataclasses

import pytest
import torch
from runner_subjects import TOKENS, Passes, error, load, plain_logits, python_calls

import torch_tiers as tt
from torch_tiers.engine.runners.gpu import coverage
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.kernels import gpu
from torch_tiers.kernels.decoder import Buffer, Code, Op, Span

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
ROW = Span(Buffer.ROW, 0, 1, 8)


def generated_note(model, plain):
    """The tokens are transformers' own, whichever runner makes them."""
    ids = torch.tensor([TOKENS[:5]])
    found = model.generate(ids.to(model.device), max_new_tokens=3)
    assert found.cpu().equal(plain.generate(ids, max_new_tokens=3))
    return tt.report(model).notes["engine"]


@pytest.mark.parametrize("kv_format", [None, "q4"])
def test_a_token_is_ten_launches_a_layer_in_one_graph(machine, kv_format, tmp_path):
    settings = {"head_dim": 32, "num_hidden_layers": 3}
    model, _ = load("llama", tmp_path, torch.bfloat16, settings=settings, kv_format=kv_format)
    passes = Passes(model)
    passes.feed(sequence := passes.sequence(TOKENS[:70]), TOKENS[70:72])
    before = machine.launches, machine.graph_launches, machine.waits
    calls = python_calls(lambda: passes.feed(sequence, TOKENS[72:73]))
    after = machine.launches, machine.graph_launches, machine.waits
    assert [b - a for a, b in zip(before, after, strict=True)] == [0, 1, 1]
    assert calls.total() <= 60, calls
    assert len(passes.runners.native._bound().lowering.body) == 10 * 3 + 1


def test_a_streamed_token_is_a_graph_for_each_slot_that_it_fills(machine, tmp_path):
    settings = {"intermediate_size": 512, "num_hidden_layers": 1}
    model, plain = load("llama", tmp_path, settings=settings, policy=tt.OffloadToRam(0))
    passes = Passes(model)
    passes.feed(sequence := passes.sequence(), TOKENS[:2])
    before = machine.graph_launches, machine.waits, tt.report(model).bytes_sent
    logits = passes.feed(sequence, TOKENS[2:3])
    after = machine.graph_launches, machine.waits, tt.report(model).bytes_sent
    graphs, waits, sent_bytes = (b - a for a, b in zip(before, after, strict=True))
    chunks = passes.runners.native._bound().lowering.loads.chunks
    assert error(logits, plain_logits(plain, TOKENS[:3], 1)) < 1e-4
    assert 0 < graphs <= chunks[-1][1].load + 2 < len(chunks)
    assert waits == 2  # For the embedding in RAM, and for the logits.
    assert sent_bytes == sum(fetch.nbytes for fetch, _ in chunks)


def test_trees_are_wider_while_weights_cross_the_bus(machine, tmp_path):
    found = []
    for policy in tt.KeepOnGpu(), tt.OffloadToRam(0):
        model, _ = load("llama", tmp_path, settings={"num_hidden_layers": 1}, policy=policy)
        found.append(Passes(model).runners.native.most_scored_rows)
    assert found == [64, 256]


def test_a_token_beyond_the_embedding_is_an_error(rig, tmp_path):
    passes = Passes(load("llama", tmp_path, settings={"num_hidden_layers": 1})[0])
    for token in -1, 160:
        with pytest.raises(IndexError, match="which has 160 rows"):
            passes.feed(passes.sequence(), [token])


def test_a_tree_with_other_bits_at_first_use_turns_the_drafts_off(rig, tmp_path, monkeypatch):
    model, plain = load("llama", tmp_path, settings={"num_hidden_layers": 1}, speculate=True)
    launches = gpu.program_kernels(rig.device).Launches
    right = launches.attend

    def off_by_a_little(self, queries, cache):
        return right(self, queries._replace(scale=queries.scale + 1e-5 * self.rows), cache)

    monkeypatch.setattr(launches, "attend", off_by_a_little)
    note = generated_note(model, plain)
    assert note["runner"] == "triton" and "only to rounding" in note["not_drafting"]


def test_wrong_logits_at_first_use_leave_the_model_to_its_own_code(rig, tmp_path, monkeypatch):
    model, plain = load("llama", tmp_path)
    launches = gpu.program_kernels(rig.device).Launches
    right = launches.attend
    wrong = lambda self, queries, cache: right(self, queries._replace(window=1), cache)  # noqa: E731
    monkeypatch.setattr(launches, "attend", wrong)
    note = generated_note(model, plain)
    assert note["runner"] == "module" and "logits differed from the model's" in note["reason"]


def test_a_capture_that_fails_leaves_the_launches_single(machine, rig, tmp_path, monkeypatch):
    model, plain = load("llama", tmp_path)
    monkeypatch.setattr(rig.backend.CUDAGraph, "capture_begin", lambda *_, **__: 1 / 0)
    note = generated_note(model, plain)
    assert note["runner"] == "triton" and "ZeroDivisionError" in note["no_graphs"]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("falcon-h1", {}, "the GPU has no kernel for"),
        ("deepseek_v3", {"kv_format": "int8"}, "a latent has a kv_format"),
        ("llama", {"policy": tt.Hybrid(0.5)}, "the CPU multiplies a part"),
        ("llama", {"optimize": False}, "no block is fused"),
        ("llama", {"format": None}, "in fp32"),
    ],
)
def test_what_it_does_not_cover_is_in_the_report(machine, name, options, reason, tmp_path):
    model, _ = load(name, tmp_path, **options)
    model.generate(torch.tensor([TOKENS[:5]], device=model.device), max_new_tokens=2)
    note = tt.report(model).notes["engine"]
    assert note["runner"] == "module" and reason in note["reason"]


def test_an_op_with_a_field_or_a_kind_that_it_does_not_know_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Later(Op):
        novelty: int = 0

    coverage.check_op(Later(Code.ADD, ROW, ROW, ROW))
    for op in (
        Later(Code.ADD, ROW, ROW, ROW, novelty=1),
        Op(Code.ACTIVATE, ROW, ROW, kind=99),
        Op(Code.ACTIVATE, ROW, ROW, limit=7.0),
        Op(Code.ATTEND, ROW.part(0, 4), ROW),
        Op(Code.SCAN, ROW, ROW),
    ):
        with pytest.raises(NotFusable, match="the GPU has no kernel for"):
            coverage.check_op(op)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_interpreted_products_give_the_same_logits(machine, rows, tmp_path, monkeypatch):
    settings = {"num_hidden_layers": 1, "hidden_size": 32, "attention_bias": True}
    model, plain = load("qwen3_moe", tmp_path, settings=settings | {"num_attention_heads": 2})
    passes = Passes(model)
    monkeypatch.setattr("simulated_triton.interprets_products", True)
    logits = passes.feed(passes.sequence(), TOKENS[:rows], rows)
    assert error(logits, plain_logits(plain, TOKENS[:rows], rows)) < 1e-4
