"""A KV cache in pages on a GPU, which give way to RAM and to disk."""

import pytest
import torch
import transformers
from gpu_subjects import assert_close
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.tiers.plan import chunking

IDS = torch.randint(3, 100, (1, 900), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A token takes 32 KiB of the cache."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"num_key_value_heads": 2, "head_dim": 128, "num_hidden_layers": 16}
    build_tiny("llama", **sizes)[0].save_pretrained(folder)
    return folder


def last_logits(model, tokens):
    with torch.no_grad():
        output = model(IDS[:, :tokens].to(model.device), logits_to_keep=1)
    return output.logits.cpu(), tt.report(model).kv_cache_bytes


def test_a_cache_on_all_three_tiers_gives_the_same_bits(rig, wide, monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_TOKENS", 128)
    options = {"format": None, "context": 900}
    plan = tt.plan(wide, gpu="1GiB", **options)
    budgets = {"gpu": plan.least_gpu_bytes, "ram": plan.least_ram_bytes + 16 * MiB}
    expected, _ = last_logits(tt.from_pretrained(wide, gpu="1GiB", **options), 900)
    rig.watch()
    actual, held = last_logits(tt.from_pretrained(wide, **budgets, **options), 900)
    assert all(held.values())
    assert rig.peak_bytes <= budgets["gpu"]
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("kv_format", "tolerance"), [("int8", 0.01), ("q4", 0.15)])
def test_a_rounded_cache_stays_near_the_plain_model(rig, kv_format, tolerance, tmp_path):
    build_tiny("llama", head_dim=32)[0].save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format=None, gpu="256MiB", kv_format=kv_format)
    (actual, held), expected = last_logits(model, 70), last_logits(plain, 70)[0]
    assert held["gpu"] and not torch.equal(actual, expected)
    assert_close(actual, expected, tolerance)
