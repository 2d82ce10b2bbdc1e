"""Each architecture comes back from its file as the model that it was."""

import pytest
from gguf_subjects import SUBJECTS, distance, exported, logits

import torch_tiers as tt


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_model_comes_back_from_its_file(name, tmp_path):
    model, path = exported(tmp_path, name)
    loaded = tt.from_pretrained(path, format=None, optimize=False)
    assert distance(logits(loaded), logits(model)) < 1e-4
