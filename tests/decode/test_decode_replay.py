"""`generate` repeats a recorded step, and nothing but its speed shows that."""

import copy
import multiprocessing
import sys

import pytest
import torch
import transformers
from decoders import FAMILIES, note, pair, tokens
from transformers.models.llama import modeling_llama

import torch_tiers as tt
from torch_tiers.kernels import busy_cores


def logits_of(model, ids, count=12, **options):
    torch.manual_seed(2)
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": True}
    return torch.stack(model.generate(ids, max_new_tokens=count, **options).logits)


def assert_same_without_repeats(model, ids, count=12, **options):
    """Gives how many steps were repeated."""
    with model.register_forward_hook(lambda *_: None):
        expected = logits_of(model, ids, count, **options)
    assert note(model)["replayed_steps"] == 0
    assert torch.equal(logits_of(model, ids, count, **options), expected)
    assert "__call__" not in vars(model)
    return note(model)["replayed_steps"]


@pytest.mark.parametrize("family", list(FAMILIES)[2:])
def test_repeats_give_the_same_bits(family):
    attention = "eager" if family in ("gemma2", "qwen2") else "sdpa"
    fused, _ = pair(family, "q4", torch.bfloat16, attn_implementation=attention)
    assert assert_same_without_repeats(fused, tokens(2, 3)) == 9


def test_a_long_answer_gives_the_same_bits():
    fused, _ = pair("qwen2")
    assert assert_same_without_repeats(fused, tokens(1, 60), 80) > 70


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_streamed_steps_are_repeated_a_panel_at_a_time(family, tmp_path):
    (fused, _), ids = pair(family, hidden_size=512, intermediate_size=2048), tokens(1, 3)
    expected = logits_of(copy.deepcopy(fused), ids, 37)
    tt.offload(fused, ram="16MiB", policy=tt.OffloadToDisk(0), offload_folder=tmp_path)
    # Of the 36 steps, the first three and then each sixteenth are the model's own.
    assert assert_same_without_repeats(fused, ids, 37) == 31
    assert torch.equal(logits_of(fused, ids, 37), expected)
    assert tt.report(fused).bytes_read > 0


def test_a_branch_on_the_position_is_taken_when_it_comes():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    fused, _ = pair(rope_parameters=rope, max_position_embeddings=10)
    assert 0 < assert_same_without_repeats(fused, tokens(1, 3)) < 9


def test_padding_is_followed():
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]])
    assert_same_without_repeats(pair()[0], tokens(2, 3), attention_mask=mask)


def test_a_window_holds_with_a_cache_that_keeps_everything():
    (fused, _), ids = pair("mistral"), tokens(1, 3)
    expected = logits_of(fused, ids)
    assert torch.allclose(
        logits_of(fused, ids, cache=transformers.DynamicCache()), expected, atol=0.1
    )


def test_a_forward_that_counts_tokens_is_not_repeated(monkeypatch):
    def forward(self, **options):
        output = original(self, **options)
        output.logits = output.logits * options["cache"].get_seq_length()
        return output

    original = modeling_llama.LlamaForCausalLM.forward
    forward.__module__, forward.__wrapped__ = original.__module__, original
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", forward)
    assert assert_same_without_repeats(pair()[0], tokens(1, 3)) == 0


def test_a_logits_processor_may_change_the_model():
    def steer(ids, scores):
        if ids.shape[1] == 9:
            fused.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
        return scores

    (fused, _), seen = pair(), []
    logits_of(fused, tokens(1, 3), logits_processor=[steer])
    assert len(seen) == 5


def test_weights_may_leave_memory_in_the_middle_of_an_answer(tmp_path):
    class Evicting(transformers.generation.BaseStreamer):
        count = 0

        def put(self, _):
            self.count += 1
            if self.count == 7:
                tt.offload(fused, ram="8MiB", policy=tt.OffloadToDisk(), offload_folder=tmp_path)

        def end(self):
            pass

    (fused, _), ids = pair(hidden_size=512, intermediate_size=4096), tokens(1, 3)
    expected = logits_of(fused, ids)
    assert torch.equal(logits_of(fused, ids, streamer=Evicting()), expected)
    assert tt.report(fused).bytes_read > 0


def test_experts_may_come_under_another_budget_in_the_middle_of_an_answer(tmp_path):
    def offload_again(ids, _):
        if ids.shape[1] == 9:
            tt.offload(fused, ram="2GiB", offload_folder=tmp_path)
        return torch.tensor([False])

    fused, _ = pair("mixtral", num_local_experts=4, num_experts_per_tok=2)
    tt.offload(fused, ram="1GiB", offload_folder=tmp_path)
    logits_of(fused, tokens(1, 3), stopping_criteria=[offload_again])
    assert note(fused)["replayed_steps"] > 0
    assert tt.report(fused).hit_rate == 1  # Picks are counted in the new handles' memory.


def test_torch_keeps_to_one_thread_only_while_a_core_is_busy(monkeypatch):
    def count(_, scores):
        seen.append(torch.get_num_threads())
        return scores

    set_threads = busy_cores._functions()[1]
    is_busy = iter([False, True, False, True, False])
    functions = (lambda threads: next(is_busy) and threads), set_threads
    monkeypatch.setattr(busy_cores, "_functions", lambda: functions)
    (fused, _), seen = pair(), []
    torch.set_num_threads(2)
    logits_of(fused, tokens(1, 3), 5, logits_processor=[count])
    assert seen == [2, 2, 1, 2, 1]
    assert torch.get_num_threads() == 2


def test_a_forked_child_gives_the_same_answer():
    (fused, _), ids = pair("qwen3.5", hidden_size=512), tokens(1, 3)
    torch.set_num_threads(2)
    expected = logits_of(fused, ids)
    torch.set_num_threads(1)  # torch's own pool does not survive a fork.
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(logits_of(fused, ids), expected)), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
