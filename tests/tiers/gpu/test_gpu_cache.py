"""A KV cache that is quantized, or larger than the GPU's budget."""

import pytest
import torch
from gpu_subjects import assert_close, store_of
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.tiers.plan.placement import Tier

IDS = torch.randint(3, 100, (1, 1024), generator=torch.Generator().manual_seed(0))
# A token takes 16 KiB of the cache.
WIDE = {"num_key_value_heads": 8, "num_attention_heads": 8, "head_dim": 128}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    plain, folder = (
        build_tiny("llama", max_position_embeddings=2048, **WIDE)[0],
        tmp_path_factory.mktemp("wide"),
    )
    plain.save_pretrained(folder)
    return folder, plain


@torch.no_grad()
def last_logits(model, length):
    """Those of a prompt's last token and of the next, and the cache."""
    ids = IDS[:, :length].to(model.device)
    first = model(ids[:, :-1], logits_to_keep=1)
    second = model(ids[:, -1:], past_key_values=first.past_key_values)
    return torch.cat([first.logits, second.logits], 1), second.past_key_values


@pytest.mark.parametrize("kv_format", ["int8", "q4"])
def test_a_quantized_cache_is_small_and_gives_what_it_gives_on_the_cpu(rig, wide, kv_format):
    options = {"format": None, "kv_format": kv_format, "context": 256, "ram": "1GiB"}
    expected, _ = last_logits(tt.from_pretrained(wide[0], gpu=0, **options), 128)
    model = tt.from_pretrained(wide[0], gpu="256MiB", **options)
    logits, _cache = last_logits(model, 128)
    assert_close(logits, expected, 0.01)
    # As floats these tokens take 2 MiB.
    assert 0 < store_of(model).pages.ledger[Tier.GPU] < 1.1 * MiB


def test_a_cache_that_passes_the_gpu_spills_to_ram_and_changes_nothing(rig, wide):
    folder, plain = wide
    options = {"format": None, "context": 1024, "ram": "1GiB"}
    gpu_bytes = tt.plan(folder, gpu="1GiB", **options).least_gpu_bytes
    model = tt.from_pretrained(folder, gpu=gpu_bytes, **options)
    logits, _cache = last_logits(model, 1024)
    assert_close(logits, last_logits(plain, 1024)[0])
    assert store_of(model).pages.ledger[Tier.RAM] and rig.peak_bytes <= gpu_bytes
