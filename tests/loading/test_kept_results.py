"""What a second start takes from the first, and all that must make it work things out again."""

import collections
import json
import os

import pytest
import torch
import transformers
from tiny_models import build_tiny
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from twins import relative_error

import torch_tiers as tt
from torch_tiers.checkpoints.state_dicts import file_versions
from torch_tiers.engine.prefill import chunk_probe
from torch_tiers.fusion import fingerprint, probe
from torch_tiers.integrations.huggingface.load import chunk_pass
from torch_tiers.loading import cache_entries, file_digests
from torch_tiers.storage import clear_entries, list_entries

IDS = torch.arange(3, 15)[None]
PROBES_AND_PLAN = {"check", "_probe", "_dry_run"}


@pytest.fixture
def folder(tmp_path):
    build_tiny("llama")[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def start(folder, monkeypatch):
    """Loads as a new process would. It gives the model, and the names of the work that was done."""
    done = collections.Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: done.update([name]) or real(*a, **k))

    count(probe, "check"), count(chunk_probe, "_probe"), count(chunk_pass, "_dry_run")
    count(file_digests, "_digest")

    def load(**options):
        done.clear()
        monkeypatch.setattr(chunk_probe, "_verdicts", {})
        model = tt.from_pretrained(folder, **{"format": "int8", "context": 512} | options)
        return model, set(done)

    return load


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def fused(model):
    return tt.report(model).notes["fusion"]["fused_blocks"]


def test_a_second_start_probes_and_measures_nothing_and_is_the_same(start, folder, own_cache):
    measured = tt.plan(folder, context=512, ram="1GiB", disk=0)
    (first, work), (second, again) = start(), start()
    assert work == PROBES_AND_PLAN | {"_digest"} and not again
    assert torch.equal(logits(first), logits(second)) and fused(first) == fused(second) > 0
    assert tt.report(first).notes["context"] == tt.report(second).notes["context"]
    kept = tt.plan(folder, context=512, ram="1GiB")
    for name in "activation_bytes", "kv_cache_bytes", "least_ram_bytes":
        assert getattr(kept, name) == getattr(measured, name)
    clear_entries(own_cache, "model")
    assert not list(own_cache.iterdir())


def test_other_software_or_settings_are_worked_out_again(start, monkeypatch):
    start()
    assert start(context=640)[1] == {"_dry_run"}
    assert start(rms_norm_eps=0.1)[1] == PROBES_AND_PLAN
    for owner, name, value in [
        (fingerprint, "_package", lambda: "another release"),
        (fingerprint.library, "kernel_name", lambda: "other"),
        (fingerprint.transformers, "__version__", transformers.__version__ + ".post1"),
        (torch, "__version__", type(torch.__version__)(torch.__version__ + ".1")),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert start()[1] == PROBES_AND_PLAN


@pytest.mark.parametrize("is_the_users", [True, False])
def test_a_patch_after_the_first_start_is_not_fused_over(start, monkeypatch, is_the_users):
    before = logits(start()[0])
    # A function of the library itself is nobody's own code, and only a new probe sees it.
    other = (lambda x: x.flip(-1)) if is_the_users else modeling_cohere.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", other)
    model, work = start()
    assert not fused(model) if is_the_users else work >= PROBES_AND_PLAN
    expected = logits(start(optimize=False)[0])
    assert relative_error(logits(model), expected) < relative_error(before, expected) / 4


def test_damaged_results_are_worked_out_again(start, own_cache):
    start()
    (path,) = own_cache.glob("*.json")
    whole = path.read_text()
    for text in whole[:-9], whole.replace('"kv_bytes": ', '"kv_bytes": 1'), "[]", "":
        path.write_text(text)
        assert start()[1] >= PROBES_AND_PLAN
    assert not start()[1]


def test_only_a_change_of_the_weights_converts_again(start, folder, own_cache):
    before, weights = logits(start()[0]), folder / "model.safetensors"
    weights.chmod(0o640)
    os.utime(weights, (1, 1))
    assert start()[1] == {"_digest"}
    config = json.loads((folder / "config.json").read_text()) | {"use_cache": False}
    (folder / "config.json").write_text(json.dumps(config))
    start(pad_token_id=5, max_position_embeddings=999, attention_dropout=0.1)
    assert len(list_entries(own_cache)) == 1
    data = weights.read_bytes()
    middle = len(data) // 8 * 4
    weights.write_bytes(data[:middle] + bytes(4096) + data[middle + 4096 :])
    assert not torch.equal(logits(start()[0]), before) and len(list_entries(own_cache)) == 2


def test_an_entry_that_is_named_by_the_files_times_is_still_used(start, own_cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache_entries, "file_digests", lambda files, **_: file_versions(files))
        patch.setattr("torch_tiers.loading.loader.LazyTensor", type(None))
        start()
    assert not tt.report(start()[0]).notes["cache"]["written"]
