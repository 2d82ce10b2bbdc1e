"""What `save_pretrained` and `convert` write when no weight is packed."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.integrations.huggingface.convert import convert
from torch_tiers.integrations.huggingface.source.repository import Repository

UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))


@pytest.fixture
def folder(tmp_path):
    build_tiny("llama")[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load(folder, format="fp32", **options):
    return tt.from_pretrained(folder, format=format, context=32, **options)


def stored(folder):
    return load_file(folder / "model.safetensors")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_weights_stored_wider_than_they_compute_are_saved_as_they_are(folder, tmp_path):
    load(folder, dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert_same(stored(tmp_path / "saved")[UP], stored(folder)[UP])


def test_a_model_that_was_cast_is_opened_in_its_new_dtype(folder, tmp_path):
    load(folder, "bf16", dtype=torch.bfloat16).float().save_pretrained(tmp_path / "saved")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert opened.dtype == torch.float32
    assert_same(opened.state_dict(), {n: w.bfloat16().float() for n, w in stored(folder).items()})


def test_floats_saved_over_a_packed_model_leave_none_of_its_weights(folder, tmp_path):
    tt.save(load(folder, "q4"), tmp_path / "saved")
    load(folder).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved" / "tiers.safetensors").exists()
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(opened.state_dict(), stored(folder))


def test_another_modules_weights_in_the_folder_stay(folder):
    other, before = torch.nn.Linear(4, 4), copy.deepcopy(stored(folder))
    tt.save(other, folder)
    load(folder).save_pretrained(folder)
    assert_same(tt.load(torch.nn.Linear(4, 4), folder).state_dict(), other.state_dict())
    assert_same(stored(folder), before)


def test_weights_are_saved_although_the_tokenizer_cannot_be_fetched(folder, tmp_path, monkeypatch):
    def fail(self, name):
        raise OSError("The hub is gone")

    model = load(folder)
    monkeypatch.setattr(Repository, "_find", fail)
    with pytest.warns(tt.TiersWarning, match="tokenizer is not saved"):
        model.save_pretrained(tmp_path / "saved")
    assert_same(stored(tmp_path / "saved"), stored(folder))


@pytest.mark.parametrize(
    "options", [{"format": "bf16", "skip": ["down_proj"]}, {"format": {"up_proj": "bf16"}}], ids=str
)
def test_a_float_conversion_changes_only_what_it_is_asked_to(folder, tmp_path, options):
    convert(folder, tmp_path / "saved", **options)
    before, after = stored(folder), stored(tmp_path / "saved")
    torch.testing.assert_close(
        [after[UP], after[DOWN]], [before[UP].bfloat16(), before[DOWN]], rtol=0, atol=0
    )
