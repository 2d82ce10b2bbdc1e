"""Every type of causal language model, and each vision wrapper, against plain transformers."""

import inspect

import pytest
import torch
from causal_models import CLASSES, FIRST_TOKEN, LAST_TOKEN, NOT_BUILT, build
from twins import values

import torch_tiers as tt
from torch_tiers.tiers.plan import chunking

TOKENS, PADDING, PICKS = 150, 70, 128
STREAMED = {"ram": "1GiB", "policy": tt.OffloadToDisk(0), "batch": 2, "context": 160}
STREAMED |= {"dtype": torch.float32, "progress": False}
# fmt: off
QUICK = {
    "bamba", "bloom", "cohere2", "deepseek_v3", "ernie4_5", "exaone", "falcon", "gemma2",
    "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "gpt2", "gpt_neox", "gpt_oss", "gptj",
    "granite", "jamba", "lfm2", "llama", "llama4_text", "mamba2", "ministral3", "mistral",
    "mixtral", "nemotron_h", "olmo2", "opt", "phi3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_moe",
    "sarvam_moe", "smollm3", "starcoder2",
    "glm4v wrapper", "mistral3 wrapper", "qwen2_5_vl wrapper", "qwen3_vl wrapper",
}
# Their prompts go whole, and the report says why. Those of all others must go in chunks.
WHOLE = {
    # Chunks change their results.
    "bamba", "doge", "falcon_mamba", "jamba", "kolibri1_1", "mamba", "moshi", "recurrent_gemma",
    "zamba", "zamba2", "paligemma wrapper", "unlimited_ocr wrapper", "git",
    # They have a cache of their own kind, or go on from it one token at a time.
    "cpmant", "deepseek_v4", "megatron-bert", "minimax", "openai-gpt", "prophetnet", "reformer",
    "rembert", "roc_bert", "rwkv", "xlm", "xlnet", "xlstm", "evolla wrapper",
    "granite4_vision wrapper",
    # No twin or no dry run stands for them.
    "big_bird", "blt", "jetmoe", "phi4_multimodal", "chameleon wrapper", "kosmos-2.5 wrapper",
}
# fmt: on


def answers(model, ids):
    """Logits of the end of a padded prompt, of the tokens that follow, and of a plain prompt."""
    mask = torch.ones_like(ids)
    mask[1, :PADDING] = 0
    takes = inspect.signature(model.forward).parameters
    kept = {"logits_to_keep": TOKENS - PADDING} if "logits_to_keep" in takes else {}
    wanted = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    wanted["prefix_allowed_tokens_fn"] = lambda *_: [FIRST_TOKEN]  # So that no tie parts two runs.
    first = model(input_ids=ids, attention_mask=mask, **kept).logits[:, PADDING - TOKENS :]
    steps = model.generate(input_ids=ids, attention_mask=mask, **wanted).logits
    last = model(input_ids=ids).logits
    return {"padded": first, "generated": torch.stack(steps, 1), "after other calls": last}


def error(actual, expected, share):
    """The most that `share` of the tokens differ by in any answer, of their logits' length."""
    errors = []
    for name, logits in expected.items():
        assert actual[name].shape == logits.shape
        # Some models bar tokens with the least float.
        ours, theirs = (each.clamp(min=-1e3) for each in (actual[name], logits))
        lengths = theirs.where(theirs > -1e3, 0).norm(dim=-1)
        errors.append(((ours - theirs).norm(dim=-1) / lengths).quantile(share))
    return float(torch.stack(errors).max())


def case(name):
    marks = [] if name in QUICK else [pytest.mark.slow]
    return pytest.param(name, marks=marks, id=name.replace(" ", "_"))


@pytest.mark.parametrize("name", [case(name) for name in CLASSES if name not in NOT_BUILT])
@torch.no_grad()
def test_a_model_answers_as_in_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_TOKENS", 128)
    plain = build(name)
    if getattr(plain.config.get_text_config(), "index_topk", None):
        # Rounding swaps a pick at a near tie. Among few picks, that would hide any other error.
        plain = build(name, index_topk=PICKS)
    plain.save_pretrained(tmp_path)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(FIRST_TOKEN, LAST_TOKEN, (2, TOKENS), generator=generator)
    expected = answers(plain, ids)

    model = tt.from_pretrained(tmp_path, format=None, **STREAMED)
    assert type(model) is type(plain)
    assert error(answers(model, ids), expected, 1.0) < 1e-3
    report = tt.report(model)
    assert report.bytes_read > 0
    note = report.notes["context"]
    if name in WHOLE:
        assert note["prompts_go_whole"]
    else:
        assert note.get("chunked_prompts", 0) >= 3 and not note["whole_prompts"], note

    # Only packed weights fuse. Their products round the inputs, by about 1%.
    model = tt.from_pretrained(tmp_path, format="int8", **STREAMED)
    plain.load_state_dict({key: values(each) for key, each in model.state_dict().items()})
    fused = answers(model, ids)
    fused_error = error(fused, answers(plain, ids), 0.5)
    assert fused_error < 0.25
    if fused_error > 0.05:
        # Routers, sparse attention and recurrences magnify that, and do so unfused too.
        unfused = tt.from_pretrained(tmp_path, format="int8", optimize=False, **STREAMED)
        assert error(fused, answers(unfused, ids), 0.5) < 0.02
    fusion = tt.report(model).notes.get("fusion", {})
    assert fusion.get("fused_calls") or not fusion.get("fused_blocks") or fusion["ordinary_calls"]


@pytest.mark.slow
def test_each_type_is_compared_or_named_with_a_reason(capsys):
    assert {*QUICK, *WHOLE, *NOT_BUILT} <= CLASSES.keys() and len(QUICK) == 40
    with capsys.disabled():
        print(f"\n{len(CLASSES) - len(NOT_BUILT)} of {len(CLASSES)} types are compared. Not built:")
        for name, reason in NOT_BUILT.items():
            print(f"  {name}: {reason}")
