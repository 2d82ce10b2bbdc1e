"""Under a `TiersConfig`, a checkpoint that lacks a weight is treated as `from_pretrained` does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import build_tiny

import torch_tiers as tt

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    build_tiny("llama")[0].save_pretrained(tmp_path)
    return tmp_path


def test_a_missing_matrix_is_an_error(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[NAME]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = tt.TiersConfig("int8")
    for kind in transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification:
        with pytest.raises(tt.StorageError, match=f"lacks {NAME}"):
            kind.from_pretrained(folder, quantization_config=config)


def test_a_new_head_starts_afresh_over_the_stored_weights(folder):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(folder, quantization_config=tt.TiersConfig("fp32"))
    assert torch.equal(model.get_parameter(NAME), load_file(folder / "model.safetensors")[NAME])
    assert model.score.weight.std() > 0
