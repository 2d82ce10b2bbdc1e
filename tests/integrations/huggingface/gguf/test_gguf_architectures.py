"""Each architecture comes back from its file as the model that it was."""

import pytest
from gguf_subjects import SUBJECTS, distance, exported, logits, token_ids

import torch_tiers as tt

# These take long, or have little that another one lacks.
SLOW = {"gemma3n", "qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "glm", "glm4_moe_lite", "nemotron_h"}
SLOW |= {"granite4_dense", "lfm2", "deepseek_v2", "gemma4_moe", "inkling2_loop"}
SLOW |= {"smollm3", "glm4", "granite4_micro", "minimax_m2", "lfm2_moe"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:GGUF cannot hold", "ignore:The GGUF file has only")
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_packed_file_generates_and_is_saved_again(name, tmp_path):
    first = tt.from_pretrained(exported(tmp_path, name, "int8")[1], context=64)
    tt.save(first, tmp_path / "again.gguf")
    again = tt.from_pretrained(tmp_path / "again.gguf", context=64)
    apart = (logits(again) - logits(first)).norm(dim=1) / logits(first).norm(dim=1)
    assert apart.median() < 0.05
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert again.generate(token_ids(9), **options).shape == (1, 12)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SUBJECTS]
)
def test_a_model_comes_back_from_its_file(name, tmp_path):
    model, path = exported(tmp_path, name)
    loaded = tt.from_pretrained(path, format=None, optimize=False)
    assert distance(logits(loaded), logits(model)) < 1e-4
