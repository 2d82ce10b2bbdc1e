"""`generate` on the engine gives what transformers' own loop gives over the same model."""

import copy
import gc
import signal
import sys
import weakref

import peft
import pytest
import torch
import transformers
from decoders import FAMILIES, VOCAB, error, floats, in_steps, pair, tokens, undrafted
from servers import byte_tokenizer
from torch import nn
from transformers.models.llama import modeling_llama

import torch_tiers as tt
from torch_tiers.engine.runners.page_table import PageTable

DETAILS = {"return_dict_in_generate": True, "output_logits": True}
MIXTURES = {
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 6.0, "embedding_multiplier": 12.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
}


def theirs(model, *args, **options):
    return type(model).generate(model, *args, **options)


def engine(model):
    return tt.report(model).notes["engine"]


def padded(*lengths):
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return tokens(len(lengths), max(lengths)) * mask, mask


@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_every_fused_family_runs_natively_with_the_bits_of_its_forward(family):
    model, _ = pair(family, "q4", torch.bfloat16, **MIXTURES.get(family, {}))
    ids = tokens(1, 5)
    ours = undrafted(model).generate(ids, max_new_tokens=12, **DETAILS)
    assert engine(model) | {"computed_tokens": 0} == {
        **{"runner": "native", "reason": None, "passes": 12},
        **{"computed_tokens": 0, "reused_tokens": 0},
    }
    expected = theirs(model, ids, max_new_tokens=12, **DETAILS)
    assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))
    more = tokens(1, 2)
    after = (in_steps(model, more, 1, cache=each.cache) for each in (ours, expected))
    assert torch.equal(*after)


@pytest.mark.parametrize("family", ["llama", "gemma4", "gpt2", "qwen3.5"])
def test_a_sample_has_the_same_bits_alone_and_in_a_padded_batch(family):
    model, _ = pair(family, "q4")
    ids, mask = padded(3, 150, 70, 700)
    batch = model.generate(ids, attention_mask=mask, max_new_tokens=4, **DETAILS)
    assert engine(model)["computed_tokens"] == mask.sum() + 4 * 3
    for row in range(4):
        own = ids[row, None, -mask[row].sum() :]
        alone = theirs(model, own, max_new_tokens=4, **DETAILS)
        assert torch.equal(torch.stack(batch.logits)[:, row], torch.cat(alone.logits))
    mask = nn.functional.pad(mask, (0, 4), value=1)
    going_on = {"attention_mask": mask, "max_new_tokens": 1, **DETAILS}
    cached = model.generate(batch.sequences, cache=batch.cache, **going_on).logits[0]
    assert error(cached, model.generate(batch.sequences, **going_on).logits[0]) < 0.03


SETTINGS = [
    {},
    {"do_sample": True},
    {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"do_sample": True, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.3},
    {"do_sample": True, "typical_p": 0.5, "num_return_sequences": 3},
    {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]]},
    {"eos_token_id": list(range(20, 60)), "min_new_tokens": 3},
    {"eos_token_id": list(range(20, 60)), "do_sample": True, "min_length": 14},
    {"prefix_allowed_tokens_fn": lambda row, ids: [row + 3, int(ids[-1]) % 50 + 5]},
    {"stopping_criteria": [lambda ids, _: ids[:, -1] % 5 == 0]},
    {"logits_processor": [lambda ids, scores: scores.roll(int(ids[0, -1]), 1)]},
    {"stop_strings": ["a", "b", "c", "d", "e", "f"], "tokenizer": byte_tokenizer()},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each))
@pytest.mark.parametrize("is_detailed", [False, True])
def test_its_arguments_mean_the_same_and_a_seed_draws_the_same(settings, is_detailed):
    (model, _), ids = pair(dtype=torch.bfloat16), tokens(3, 9)
    options = settings | {"max_new_tokens": 14}
    options |= DETAILS | {"output_scores": True} if is_detailed else {}
    results = []
    for generate in model.generate, lambda *args, **kwargs: theirs(model, *args, **kwargs):
        torch.manual_seed(3)
        results.append((generate(ids, **options), torch.rand(1)))
    (ours, our_draw), (expected, draw) = results
    assert engine(model)["runner"] == "native" and our_draw == draw
    if is_detailed:
        for name in "scores", "logits":
            assert torch.equal(torch.stack(ours[name]), torch.stack(expected[name]))
        ours, expected = ours.sequences, expected.sequences
    assert torch.equal(ours, expected)


def test_an_end_token_that_no_token_has_bans_none():
    (model, _), ids = pair(), tokens(1, 4)
    model.lm_head.bias = nn.Parameter(100.0 * (torch.arange(VOCAB) == VOCAB - 1))
    ours = model.generate(ids, eos_token_id=[-1, VOCAB], min_new_tokens=2, max_new_tokens=2)
    assert ours[0, 4:].tolist() == [VOCAB - 1] * 2 and engine(model)["runner"] == "native"


class Streamer(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_is_told_the_same():
    (model, _), ids, ours, expected = pair(), tokens(), Streamer(), Streamer()
    model.generate(ids, max_new_tokens=4, streamer=ours)
    theirs(model, ids, max_new_tokens=4, streamer=expected)
    assert ours == expected and len(ours) == 6


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_a_callers_cache_is_filled_token_by_token_and_gone_on_from(family):
    (model, _), ids = pair(family), tokens(1, 20)
    cache, seen = transformers.DynamicCache(config=model.config), []

    def look(ids, _):
        seen.append(ids.shape[1] - int(cache.get_seq_length()))
        return False

    first = model.generate(ids, cache=cache, max_new_tokens=5, stopping_criteria=[look])
    ids = torch.cat([first, tokens(1, 4)], 1)
    second = model.generate(ids, cache=cache, max_new_tokens=70)
    assert seen == [1] * 5 and cache.get_seq_length() == second.shape[1] - 1
    assert engine(model)["runner"] == "native"
    assert torch.equal(second, model.generate(ids, max_new_tokens=70))


def test_ctrl_c_while_tokens_are_committed_leaves_the_layers_of_a_cache_in_step(monkeypatch):
    (model, _), real = pair(), PageTable.commit

    def commit(table, count):
        step = table._steps[1]
        step.commit = lambda n, own=step.commit: signal.raise_signal(signal.SIGINT) or own(n)
        real(table, count)

    monkeypatch.setattr(PageTable, "commit", commit)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        model.generate(tokens(1, 5), cache=cache, max_new_tokens=3)
    assert [layer.get_seq_length() for layer in cache.layers] == [7, 7]


@pytest.mark.parametrize("draft", ["assistant_model", "prompt_lookup_num_tokens"])
def test_a_draft_over_a_cache_that_holds_the_start_changes_no_token(draft):
    (model, ordinary), ids = pair(), tokens(1, 12).repeat(1, 2)
    cache = model(ids[:, :9]).cache
    options = {draft: ordinary if draft == "assistant_model" else 3, "max_new_tokens": 9}
    assert torch.equal(
        model.generate(ids, cache=cache, **options), model.generate(ids, max_new_tokens=9)
    )


def swap_mlps(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


CHANGES = {
    "weight": lambda m: m.model.layers[1].mlp.up_proj.weight.data.neg_(),
    "format": lambda m: tt.quantize(m.model.layers[1], "q4"),
    "norm": lambda m: setattr(m.model.layers[1].input_layernorm.weight, "data", torch.randn(128)),
    "bias": lambda m: setattr(
        m.model.layers[1].mlp.down_proj, "bias", nn.Parameter(torch.randn(128))
    ),
    "setting": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 1.0),
    "module": lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.GELU()),
    "last norm": lambda m: setattr(m.model, "norm", nn.Tanh()),
    "head": lambda m: setattr(m, "lm_head", nn.Linear(128, VOCAB)),
    "embedding": lambda m: m.model.embed_tokens.weight.data.neg_(),
    "frequencies": lambda m: setattr(m.model.rotary_emb, "inv_freq", torch.rand(16)),
    "fewer blocks": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "swapped halves": swap_mlps,
    "patched block": lambda m: setattr(m.model.layers[1], "forward", lambda x, **_: x),
    "hook": lambda m: m.model.layers[1].mlp.register_forward_hook(lambda _, __, out: -out),
    "embedding hook": lambda m: m.model.embed_tokens.register_forward_hook(lambda _, __, out: -out),
    "class": lambda m: setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
    "function": lambda m: setattr(modeling_llama, "rotate_half", lambda x: x),
}


def logits_around(change, generate, model, ids, monkeypatch):
    """Of six tokens, with the change made after the third."""

    def criterion(so_far, _):
        if so_far.shape[1] == ids.shape[1] + 3:
            torch.manual_seed(1)
            change(model)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama.LlamaMLP, "forward", modeling_llama.LlamaMLP.forward)
        patch.setattr(modeling_llama, "rotate_half", modeling_llama.rotate_half)
        options = {"max_new_tokens": 6, "stopping_criteria": [criterion], **DETAILS}
        return torch.stack(generate(model, ids, **options).logits)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_holds_from_the_next_token(change, monkeypatch):
    (model, _), ids = pair(), tokens(1, 6)
    unchanged = torch.stack(model.generate(ids, max_new_tokens=6, **DETAILS).logits)
    expected = logits_around(CHANGES[change], theirs, copy.deepcopy(model), ids, monkeypatch)
    ours = logits_around(
        CHANGES[change], lambda m, *a, **k: m.generate(*a, **k), model, ids, monkeypatch
    )
    assert torch.equal(ours[:3], unchanged[:3]) and not torch.equal(ours[3], unchanged[3])
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("change", ["disable_adapter_layers", "merge_adapter"])
def test_an_adapter_that_is_switched_holds_from_the_next_token(change, monkeypatch):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    model, ids = peft.get_peft_model(pair()[0], config).eval(), tokens(1, 6)

    def switch(model):
        getattr(model.base_model, change)()

    plain = lambda m, *a, **k: theirs(m.base_model.model, *a, **k)  # noqa: E731
    expected = logits_around(switch, plain, copy.deepcopy(model), ids, monkeypatch)
    ours = logits_around(switch, lambda m, *a, **k: m.generate(*a, **k), model, ids, monkeypatch)
    assert engine(model)["runner"] == "native"
    assert error(ours, expected) < 1e-5


def test_a_learnt_prompt_is_not_left_out():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model, ids = peft.get_peft_model(pair()[0], config).eval(), tokens(1, 6)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, **DETAILS}
    first = model.generate(input_ids=ids, **options).logits[0]
    assert torch.equal(first, model(input_ids=ids).logits[:, -1])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beams"),
        ({"output_hidden_states": True}, "hidden_states are wanted"),
        ({"cache_implementation": "static"}, "no DynamicCache"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding"),
    ],
)
def test_the_report_says_why_a_call_stays_with_transformers(options, reason):
    (model, _), ids = pair(), tokens(1, 4)
    options = options | {"max_new_tokens": 3, "return_dict_in_generate": True}
    assert torch.equal(model.generate(ids, **options)[0], theirs(model, ids, **options)[0])
    assert engine(model)["runner"] == "module" and reason in engine(model)["reason"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma3", {"use_bidirectional_attention": True}), ("mistral", {"attention_chunk_size": 4})],
)
def test_whatever_a_config_does_to_the_mask_is_done(family, settings):
    (model, _), ids = pair(family, **settings), tokens(1, 20)
    ours = model.generate(ids, max_new_tokens=3, **DETAILS).logits
    assert torch.equal(
        torch.stack(ours), torch.stack(theirs(model, ids, max_new_tokens=3, **DETAILS).logits)
    )


@pytest.mark.parametrize("extra", ["inputs_embeds", "token_type_ids", "position_ids"])
def test_other_inputs_count_for_as_long_as_they_do_in_transformers(extra):
    (model, _), ids = pair("gpt2"), tokens(1, 7)
    given = {"inputs_embeds": torch.randn(1, 7, 128), "token_type_ids": torch.full((1, 7), 9)}
    options = {extra: given.get(extra, torch.arange(40, 47)[None]), "max_new_tokens": 6, **DETAILS}
    ours, expected = model.generate(ids, **options), theirs(model, ids, **options)
    assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))
    assert engine(model)["runner"] == ("module" if extra == "token_type_ids" else "native")


def longrope(family):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [5.0] * 16}
    switch = {"original_max_position_embeddings": 32}
    rope |= switch | {"factor": 4.0, "partial_rotary_factor": 1.0}
    return pair(family, rope_parameters=rope, partial_rotary_factor=1.0, **switch)[0]


@pytest.mark.parametrize("kind", ["phi3", "llama", "dynamic"])
def test_each_sample_is_rotated_by_its_own_length(kind):
    dynamic = {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 32,
    }
    model = pair(**dynamic)[0] if kind == "dynamic" else longrope(kind)
    ids, mask = padded(5, 28, 200, 60)
    batch = model.generate(ids, attention_mask=mask, max_new_tokens=9)
    assert engine(model)["runner"] == "native"
    for row in range(4):
        model(ids[:1, -1:])  # transformers' dynamic rotation remembers its longest call.
        alone = theirs(model, ids[row, None, -mask[row].sum() :], max_new_tokens=9)
        assert batch[row, -9:].tolist() == alone[0, -9:].tolist()


def test_samples_of_one_prompt_compute_it_once():
    (model, _), ids = pair(), tokens(1, 100)
    model.generate(ids, max_new_tokens=1, do_sample=True, num_return_sequences=4)
    assert (engine(model)["computed_tokens"], engine(model)["reused_tokens"]) == (103, 297)


def test_a_token_enters_few_files():
    model, files = undrafted(pair()[0]), []

    class Tracer(Streamer):
        def put(self, _):
            files.append(set())

    def note(frame, event, _):
        if event == "call" and files and "test_generate" not in frame.f_code.co_filename:
            files[-1].add(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        model.generate(
            tokens(1, 5), max_new_tokens=20, min_new_tokens=20, eos_token_id=2, streamer=Tracer()
        )
    finally:
        sys.setprofile(None)
    entered = files[10] - {"<string>"}  # A dataclass's generated methods are in no file.
    assert 5 < len(entered) <= 15, sorted(entered)


def test_a_model_that_has_generated_is_freed_at_once():
    model = tt.optimize(tt.quantize(floats(), "int8"))
    model.generate(tokens(), max_new_tokens=2)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight._weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
