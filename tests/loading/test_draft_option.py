"""`speculate=` and `draft=`: two models in one budget, and the same answers."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers
from servers import byte_tokenizer, save_tiny

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.cli import main
from torch_tiers.engine.drafting import KEY
from torch_tiers.integrations.huggingface import loader
from torch_tiers.loading.load_plan import PROCESS_OVERHEAD_BYTES
from torch_tiers.tiers.module import hooks

IDS = torch.tensor([[5, 9, 40, 7, 5, 9]])
OPTIONS = {"format": "int8", "context": 64, "gpu": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def load(source, **options):
    return tt.from_pretrained(source, **OPTIONS | options)


def answer(model):
    return model.generate(IDS, max_new_tokens=16, do_sample=False, eos_token_id=None).tolist()


def budget_of(model):
    return hooks.store_of(model).split.budget


def test_the_options_change_no_token_no_weight_and_no_saved_folder(source, tmp_path):
    plain = load(source, speculate=False)
    config = tt.TiersConfig(**OPTIONS, draft=source)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    expected = answer(plain)
    assert tt.report(plain).notes["engine"]["passes"] == 16
    for model in load(source, draft=source), theirs:
        assert answer(model) == expected
        assert tt.report(vars(model)[KEY].draft).format == "q4"
        assert not tt.report(model).notes["cache"]["written"]
    for model in plain, theirs:
        tt.save(model, folder := tmp_path / str(id(model)))
        assert KEY not in vars(load(folder))


def test_a_copy_shares_the_draft_and_a_pickle_has_none(source):
    model = load(source, draft=source)
    draft = weakref.ref(vars(model)[KEY].draft)
    assert vars(copy.deepcopy(model))[KEY].draft is draft()
    assert KEY not in vars(pickle.loads(pickle.dumps(model)))
    assert not vars(pickle.loads(pickle.dumps(load(source, speculate=False))))[KEY].is_on
    tt.materialize(model)
    gc.collect()
    assert draft() is None


def test_a_stored_config_names_no_draft(source):
    stored = tt.TiersConfig(draft=source).to_dict()
    assert "draft" not in stored
    assert tt.TiersConfig.from_dict(stored | {"draft": source}).draft is None
    assert not tt.TiersConfig.from_dict(tt.TiersConfig(speculate=False).to_dict()).speculate


@pytest.mark.parametrize("disk", [0, 8 * MiB])
def test_both_models_are_in_the_one_budget(source, disk):
    limits = {"ram": "128MiB", "disk": disk}
    alone, both = (tt.plan(source, **OPTIONS, **limits, draft=name) for name in (None, source))
    assert both.fits and (both.ram_budget_bytes, both.disk_budget_bytes) == (128 * MiB, disk)
    assert both.least_ram_bytes - alone.least_ram_bytes == both.draft_bytes > 0
    model = load(source, **limits, draft=source)
    own, drafts = budget_of(model), budget_of(vars(model)[KEY].draft)
    assert own.ram_bytes + drafts.ram_bytes - PROCESS_OVERHEAD_BYTES == 128 * MiB
    assert own.disk_bytes + drafts.disk_bytes == disk and both.file_bytes <= disk
    assert tt.report(vars(model)[KEY].draft).disk_bytes == 0


@pytest.mark.parametrize("ram", ["4MiB", "50MiB"])
def test_an_error_names_the_users_budget_and_one_that_fits(source, ram):
    with pytest.raises(tt.BudgetError, match=f'ram="{ram}" is too small .* its draft') as caught:
        load(source, ram=ram, draft=source)
    assert tt.plan(source, **OPTIONS, ram=ram, draft=source).problem == str(caught.value)
    assert tt.plan(source, **OPTIONS, ram=caught.value.needed_bytes, draft=source).fits


def test_a_wrong_draft_is_refused_before_any_weights_load(source, tmp_path):
    byte_tokenizer(special=["<more>"]).save_pretrained(other := save_tiny(tmp_path / "other"))
    wrong = {
        "another vocabulary": {"draft": other},
        "speculate=False": {"draft": source, "speculate": False},
        "assistant_model": {"draft": torch.nn.Identity()},
    }
    for words, options in wrong.items():
        with pytest.raises(tt.TiersError, match=words):
            load(source, offload_folder=tmp_path / "cache", **options)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_failed_load_drops_the_draft(source, monkeypatch):
    drafts, finish = [], loader.LoadRequest.finish

    def fail_after_the_draft(request, model, *rest):
        if drafts:
            raise OSError("No space left")
        drafts.append(weakref.ref(model))
        finish(request, model, *rest)

    monkeypatch.setattr(loader.LoadRequest, "finish", fail_after_the_draft)
    with pytest.raises(OSError, match="No space") as caught:
        load(source, draft=source)
    gc.collect()
    assert caught.traceback and drafts[0]() is None


def test_the_command_line_takes_both_and_counts_tokens_a_pass(source, capsys):
    def printed(*arguments):
        assert main([*map(str, arguments), "--json", "--format", "q4", "--gpu", "0"]) == 0
        return json.loads(capsys.readouterr().out)

    run = "run", source, "-p", "ab " * 9, "--max-new-tokens", "24"
    plain, drafted = printed(*run, "--no-speculate"), printed(*run, "--draft", source)
    assert plain["text"] == drafted["text"]
    assert plain["tokens_per_pass"] == 1 <= drafted["tokens_per_pass"]
    assert printed("plan", source, "--draft", source)["draft_bytes"] > 0
    with pytest.raises(SystemExit):
        printed(*run, "--no-speculate", "--draft", source)
    assert "not allowed with" in capsys.readouterr().err
