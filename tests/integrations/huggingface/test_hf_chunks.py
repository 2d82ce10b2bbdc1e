"""A prompt goes in chunks only where that gives plain transformers' result for all of it."""

import functools

import peft
import pytest
import torch
import transformers
from causal_models import FIRST_TOKEN, LAST_TOKEN, build
from transformers.models.llama import modeling_llama

import torch_tiers as tt
from torch_tiers.engine.prefill import chunk_probe, chunks
from torch_tiers.tiers.plan import chunking

TOKENS = 300
PATCHES = 4  # On a side of the picture. Each four become one token.


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_TOKENS", 128)
    with torch.no_grad():
        yield


def pair(folder, name="llama", **settings):
    plain = build(name, **settings)
    plain.save_pretrained(folder)
    return tt.from_pretrained(folder, format=None, context=TOKENS, progress=False), plain


def prompt(length=TOKENS):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(FIRST_TOKEN, LAST_TOKEN, (1, length), generator=generator)


def note(model):
    return tt.report(model).notes["context"]


def assert_same(model, plain, **inputs):
    inputs = {"input_ids": prompt()} | inputs
    ours, theirs = model(**inputs).logits, plain(**inputs).logits
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["gemma4_text", "gemma4"])
def test_layers_that_share_keys_keep_the_rows_that_are_asked_for(name, tmp_path):
    model, plain = pair(tmp_path, name)
    for rows in 0, 1, 100, 200, 400, torch.tensor([3, 150, 299]):
        assert_same(model, plain, logits_to_keep=rows)
    assert (note(model)["chunked_prompts"], note(model)["whole_prompts"]) == (6, {})


def with_picture(config):
    vision, ids = config.vision_config, prompt()
    ids[0, 126 : 126 + PATCHES**2 // 4] = config.image_token_id  # Across the end of a chunk.
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(PATCHES**2, width, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, PATCHES, PATCHES]]),
        "mm_token_type_ids": (ids == config.image_token_id).long(),
    }


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "glm4v"])
def test_a_picture_goes_in_chunks_and_leaves_the_next_text_alone(kind, tmp_path):
    model, plain = pair(tmp_path, f"{kind} wrapper")
    picture = with_picture(plain.config)
    assert_same(model, plain, **picture)
    assert_same(model, plain)
    ours, theirs = (each(**picture).cache for each in (model, plain))
    torch.testing.assert_close(
        model(prompt(), cache=ours).logits, plain(prompt(), cache=theirs).logits, rtol=0, atol=2e-4
    )
    for inputs in picture, {"input_ids": prompt()}:
        assert torch.equal(*(each.generate(**inputs, max_new_tokens=3) for each in (model, plain)))
    assert (note(model)["chunked_prompts"], note(model)["whole_prompts"]) == (6, {})


def test_tokens_that_see_each_other_across_a_cut_go_whole(tmp_path):
    model, plain = pair(tmp_path, "gemma3")
    marks = torch.zeros(1, TOKENS, dtype=torch.long)
    assert_same(model, plain, token_type_ids=marks)
    marks[0, 120:140] = 1
    assert_same(model, plain, token_type_ids=marks)
    assert (note(model)["chunked_prompts"], sum(note(model)["whole_prompts"].values())) == (1, 1)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", DYNAMIC | {"max_position_embeddings": 200}),
        ("llama4_text", {"floor_scale": 150, "attention_chunk_size": 170, "attn_scale": 1.0}),
    ],
)
def test_what_begins_only_past_a_length_holds_in_chunks(name, settings, tmp_path):
    model, plain = pair(tmp_path, name, **settings)
    assert_same(model, plain)
    assert note(model)["chunked_prompts"] == 1


def test_the_probe_sees_what_begins_only_past_a_length(monkeypatch):
    monkeypatch.setattr(chunks, "rotate_by_whole_length", lambda _: None)
    monkeypatch.setattr(chunk_probe, "_verdicts", {})
    stack = build("llama", **DYNAMIC, max_position_embeddings=100_000).model
    assert "chunks change" in chunk_probe.why_unproved(stack, {})


def test_a_latents_rotated_part_may_be_any_share_of_a_head():
    config = transformers.Mistral4Config(qk_nope_head_dim=128, qk_rope_head_dim=64)
    with torch.device("meta"):
        assert chunk_probe.why_unproved(transformers.Mistral4Model(config), {}) is None


def test_a_model_that_chunks_would_change_is_planned_whole(tmp_path):
    model, plain = pair(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    assert_same(model, plain)
    assert "chunks change" in note(model)["prompts_go_whole"]


def steer_the_last_token(model, _):
    def hook(module, args, output):
        output[:, -1] += 1

    model.model.layers[0].register_forward_hook(hook)


class Centred(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True))


def subclass(model, _):
    model.model.layers[0].mlp.__class__ = Centred


def patch_one_module(model, _):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x, run=mlp.forward: run(x.flip(1))


def patch_a_function(_, monkeypatch):
    rotate = modeling_llama.rotate_half
    late = functools.wraps(rotate)(lambda x: rotate(x) * (max(x.shape) < 200))
    monkeypatch.setattr(modeling_llama, "rotate_half", late)


def switch_off_causality(model, _):
    model.model.layers[0].self_attn.is_causal = False


def change_the_config(model, _):
    model.config.is_causal = False


@pytest.mark.parametrize(
    "change",
    [
        *(steer_the_last_token, subclass, patch_one_module, patch_a_function),
        *(switch_off_causality, change_the_config),
    ],
)
def test_a_change_after_the_first_call_has_prompts_go_whole(change, tmp_path, monkeypatch):
    model, plain = pair(tmp_path)
    assert_same(model, plain)
    for each in model, plain:
        change(each, monkeypatch)
    assert_same(model, plain)
    assert (note(model)["chunked_prompts"], sum(note(model)["whole_prompts"].values())) == (1, 1)


def test_an_adapter_and_hooks_around_the_stack_go_in_chunks(tmp_path):
    model, plain = pair(tmp_path)
    seen = []
    model.model.register_forward_hook(lambda *call: seen.append(call[2][0].shape[1]))
    for each in model, plain:
        torch.manual_seed(0)
        options = {"init_lora_weights": False, "modules_to_save": ["norm"]}
        peft.get_peft_model(each, peft.LoraConfig(target_modules="all-linear", **options)).eval()
    assert_same(model, plain)
    assert (note(model)["chunked_prompts"], seen) == (1, [TOKENS])


def test_the_probe_of_a_large_model_runs_once_and_draws_no_random_number(monkeypatch):
    config = transformers.MixtralConfig()
    with torch.device("meta"):
        stack = transformers.MixtralModel(config)
    monkeypatch.setattr(chunk_probe, "_verdicts", {})
    state = torch.get_rng_state()
    assert chunk_probe.why_unproved(stack, {}) is None
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.delattr(chunk_probe, "_probe")
    assert chunk_probe.why_unproved(stack, {}) is None


def test_a_trusted_repositorys_own_class_is_loaded_and_probed(tmp_path):
    plain = build("llama")
    plain.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    plain.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import torch, transformers\n"
        "class Stack(transformers.LlamaModel):\n"
        "    def forward(self, input_ids=None, cache=None, position_ids=None, **kwargs):\n"
        "        positions = torch.arange(input_ids.shape[1])[None]\n"
        "        return super().forward(input_ids, cache=cache, position_ids=positions, **kwargs)\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model = Stack(config)\n"
    )
    model = tt.from_pretrained(tmp_path, format=None, context=TOKENS, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert_same(model, plain)
    assert "chunks change" in note(model)["prompts_go_whole"]


def test_a_loaded_model_is_not_probed_again(tmp_path, monkeypatch):
    build("qwen2").save_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format="int8", context=TOKENS, progress=False)
    monkeypatch.delattr(chunk_probe, "_probe")
    model.generate(prompt(), max_new_tokens=2)
    assert note(model)["chunked_prompts"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *("gemma3n_text", "gemma4", "llama4_text", "qwen3_5", "qwen2_5_vl", "deepseek_v3"),
        *("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "glm5_next", "inkling2_loop_text"),
    ],
)
def test_a_model_of_its_published_size_is_proved(kind):
    with torch.device("meta"):
        stack = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    assert chunk_probe.why_unproved(stack, {}) is None
