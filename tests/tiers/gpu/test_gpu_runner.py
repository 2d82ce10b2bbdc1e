"""The runner that takes a model's programs through Triton, against transformers on the CPU."""

import copy

import pytest
import torch
from runner_subjects import TOKENS, Passes, error, load, plain_logits
from transformers.cache_utils import LinearAttentionLayer

import torch_tiers as tt
from torch_tiers.engine.sequence import Rows

pytest.importorskip("triton")
SLOW = pytest.mark.slow
OTHERS = "qwen3 gemma2 phi3 olmo2 cohere gpt2 gpt_neox granite qwen2_moe gpt_oss"
# The sizes of a real model's heads, in pages of 64 tokens.
REAL_HEADS = {"head_dim": 128, "sliding_window": 300}


@pytest.mark.parametrize("name", ["llama", *(pytest.param(n, marks=SLOW) for n in OTHERS.split())])
def test_a_prompt_of_the_models_own_goes_on_with_transformers_logits(rig, name, tmp_path):
    model, plain = load(name, tmp_path)
    passes = Passes(model)
    logits = passes.feed(passes.sequence(TOKENS[:63]), TOKENS[63:66])
    assert error(logits, plain_logits(plain, TOKENS[:66], 3)) < 1e-4
    assert passes.scheduler.engine.note["no_graphs"] is None


@SLOW
@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.bfloat16, "q4"), (torch.float16, "q4_k"), (torch.bfloat16, None)]
)
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_a_tree(rig, dtype, format, tmp_path):
    model, plain = load(
        "mistral", tmp_path, dtype, format, REAL_HEADS | {"initializer_range": 0.05}
    )
    passes, prompt, path = Passes(model), TOKENS[:126], TOKENS[126:131]
    alone = passes.feed(passes.sequence(prompt), path)
    assert error(alone, plain_logits(plain, prompt + path, 5)) < 0.1
    sequence, other = passes.sequence(prompt), passes.sequence()
    tokens = [path[0], 5, path[1], 6, path[2], path[3]]
    tree = Rows(sequence, tokens, 6, [-1, 0, 0, 1, 2, 4])
    together = passes.run(Rows(other, TOKENS[200:202]), tree)
    assert together[[1, 3, 5, 6]].equal(alone[:4])
    assert error(together[:1], plain_logits(plain, TOKENS[200:202], 1)) < 0.1
    passes.accept(tree, 5)
    assert passes.feed(sequence, path[4:]).equal(alone[4:])


@SLOW
@pytest.mark.parametrize(("kv_format", "width"), [("fp16", 48), ("int8", 96), ("q4", 128)])
def test_packed_pages_are_those_of_plain_torch(rig, kv_format, width, tmp_path):
    def enlarge_a_bias(plain):
        plain.model.layers[0].self_attn.k_proj.bias.data[3] = 40

    settings = {"head_dim": width, "num_hidden_layers": 1}
    model, _ = load("qwen2", tmp_path, settings=settings, kv_format=kv_format, edit=enlarge_a_bias)
    passes = Passes(model)
    ours, theirs = passes.sequence(TOKENS[:30]), passes.sequence(TOKENS[:30])
    tree = Rows(ours, [TOKENS[30], 5, *TOKENS[31:33]], 4, [-1, 0, 0, 2])
    logits = passes.run(tree)[[0, 2, 3]]
    passes.accept(tree, 3)
    passes.runners.settle(ours)
    with torch.no_grad():
        wanted = passes.runners.module.run([Rows(theirs, TOKENS[30:33], 3)])
    assert error(logits, wanted) < 3e-3
    (own,), (other,) = ours.cache.layers, theirs.cache.layers
    assert 3 in own.sequence.shape.layout.exact
    for found, expected in (own.keys, other.keys), (own.values, other.values):
        assert error(found.cpu().flatten(1), expected.cpu().flatten(1)) < 3e-3


@SLOW
def test_a_delta_net_has_the_same_bits_alone_in_a_prompt_and_in_a_tree(rig, tmp_path):
    if not hasattr(LinearAttentionLayer(), "cumulative_length_linear"):
        pytest.skip("no delta net is fused on transformers 5.17")
    model, plain = load("qwen3_5", tmp_path)
    passes, prompt, path = Passes(model), TOKENS[:9], TOKENS[9:14]
    alone = passes.feed(first := passes.sequence(prompt), path)
    assert error(alone, plain_logits(plain, prompt + path, 5)) < 2e-4
    sequence, other, parents = passes.sequence(prompt), passes.sequence(prompt), [-1, 0, 0, 2]
    start = Rows(sequence, [path[0], 5], 2, parents[:2], tree_rows=4)
    assert passes.run(Rows(other, path[:2], 2), start)[:3].equal(alone[[0, 1, 0]])
    assert passes.run(Rows(sequence, path[1:3], 2, parents, 2, 4)).equal(alone[1:3])
    passes.accept(Rows(sequence, [path[0], 5, *path[1:3]], 4, parents), 3)
    assert passes.run(Rows(sequence, path[3:4]), Rows(other, path[2:3])).equal(alone[[3, 2]])
    passes.runners.settle(first)
    with torch.no_grad():
        last = passes.runners.module.run([Rows(first, [7])])
    assert error(last, plain_logits(plain, [*prompt, *path, 7], 1)) < 2e-4


@SLOW
def test_adapters_count_as_they_are_switched(rig, tmp_path):
    peft = pytest.importorskip("peft")
    model, plain = load("llama", tmp_path)
    bare = plain_logits(plain, TOKENS[:3], 3)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    ours, theirs = (peft.get_peft_model(m, copy.deepcopy(config)).eval() for m in (model, plain))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))
    passes = Passes(model)
    logits = passes.feed(passes.sequence(), TOKENS[:3])
    assert error(logits, plain_logits(plain, TOKENS[:3], 3)) < 1e-4 < error(logits, bare)
    with ours.disable_adapter():
        assert passes.runners.has_changed()
        passes = Passes(model)
        assert error(passes.feed(passes.sequence(), TOKENS[:1]), bare[:1]) < 1e-4


@SLOW
def test_streamed_weights_give_the_bits_of_resident_ones(rig, tmp_path):
    found = []
    for policy in tt.KeepOnGpu(), tt.OffloadToRam(0):
        model, _ = load("llama", tmp_path, policy=policy)
        passes = Passes(model)
        sent_bytes = tt.report(model).bytes_sent
        found.append(passes.feed(passes.sequence(), TOKENS[:3]))
    assert found[0].equal(found[1]) and tt.report(model).bytes_sent > sent_bytes


@SLOW
def test_a_streamed_tree_of_hundreds_of_rows_has_the_bits_of_single_ones(rig, tmp_path):
    settings = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, _ = load("llama", tmp_path, torch.float16, settings=settings, policy=tt.OffloadToRam(0))
    passes, prompt, path = Passes(model), TOKENS[:5], TOKENS[5:9]
    alone = passes.feed(passes.sequence(prompt), path)
    tokens, parents = [path[0], *[5] * 127, *path[1:3]], [-1, *[0] * 128, 128]
    tree = Rows(sequence := passes.sequence(prompt), tokens, 130, parents)
    assert passes.run(tree)[[0, 128, 129]].equal(alone[:3])
    passes.accept(tree, 129)
    assert passes.feed(sequence, path[3:]).equal(alone[3:])


@SLOW
def test_weights_that_leave_between_two_tokens_are_followed(rig, tmp_path):
    model, plain = load("llama", tmp_path)
    passes = Passes(model)
    passes.feed(sequence := passes.sequence(), TOKENS[:3])
    used_bytes, held_bytes = rig.used_bytes, passes.scheduler.room.store.ledger[0]
    with pytest.warns(tt.TiersWarning, match="ran out of memory"):
        assert passes.scheduler.room.store.recover()
    assert rig.used_bytes <= used_bytes - held_bytes
    assert error(passes.feed(sequence, TOKENS[3:6]), plain_logits(plain, TOKENS[:6], 3)) < 1e-4


@SLOW
@pytest.mark.parametrize("is_sampled", [False, True])
def test_generate_gives_the_tokens_of_transformers_loop(rig, is_sampled, tmp_path):
    model, _ = load("llama", tmp_path, speculate=True)
    ids = torch.tensor([TOKENS[:4] * 20], device=rig.device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6 * is_sampled, "do_sample": is_sampled}
    options |= {"output_scores": is_sampled, "return_dict_in_generate": True}
    torch.manual_seed(0)
    ours = model.generate(ids, **options)
    assert tt.report(model).notes["engine"]["runner"] == "triton"
    torch.manual_seed(0)
    theirs = type(model).generate(model, ids, **options)
    assert ours.sequences.device == ids.device and ours.sequences.equal(theirs.sequences)
    assert all(each.device == ids.device for each in ours.scores or ())
    keys = (each.past_key_values.layers[1].keys.cpu().flatten(1) for each in (ours, theirs))
    assert error(*keys) < 1e-4


@SLOW
def test_a_padded_batch_and_its_next_turn_give_transformers_tokens(rig, tmp_path):
    model, plain = load("llama", tmp_path, settings={"num_hidden_layers": 1}, prompt_cache=True)
    ids = torch.tensor([TOKENS[:70], [0] * 3 + TOKENS[100:167]])
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    for _ in range(2):
        ours = model.generate(
            ids.to(rig.device), attention_mask=(ids > 0).to(rig.device), **options
        )
        ids = plain.generate(ids, attention_mask=ids > 0, **options).sequences
        assert ours.sequences.cpu().equal(ids)
        assert ours.past_key_values.get_seq_length() == ids.shape[1] - 1
    note = tt.report(model).notes["engine"]
    assert note["runner"] == "triton" and note["reused_tokens"] >= 137


@SLOW
def test_a_long_prompt_joins_running_sequences(rig, tmp_path):
    model, plain = load("llama", tmp_path)
    passes = Passes(model)
    running, long = passes.sequence(TOKENS[:5]), passes.sequence()
    logits = passes.run(Rows(long, TOKENS[:70]), Rows(running, TOKENS[5:6]))
    wanted = torch.cat([plain_logits(plain, TOKENS[:length], 1) for length in (70, 6)])
    assert error(logits, wanted) < 1e-4
