"""Each architecture comes back from its file as the model that it was."""

import pytest
from gguf_subjects import SUBJECTS, distance, exported, logits

import torch_tiers as tt

# These are deep, or have nothing that another one lacks.
SLOW = {"gemma3n", "qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "glm", "glm4_moe_lite", "nemotron_h"}
SLOW |= {"granite4_dense", "lfm2", "deepseek_v2", "gemma4_moe", "inkling2"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SUBJECTS]
)
def test_a_model_comes_back_from_its_file(name, tmp_path):
    model, path = exported(tmp_path, name)
    loaded = tt.from_pretrained(path, format=None, optimize=False)
    assert distance(logits(loaded), logits(model)) < 1e-4
