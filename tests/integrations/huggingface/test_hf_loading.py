import copy
import gc
import json
import pickle
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny_models import build_tiny
from torch import nn
from twins import relative_error, run_python

import torch_tiers as tt
from torch_tiers.storage import list_entries
from torch_tiers.storage.cache import results_path

IDS = torch.arange(3, 15)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


@pytest.fixture
def folder(tmp_path):
    build_tiny("llama", tie_word_embeddings=True, **WIDE)[0].save_pretrained(
        tmp_path / "my model é"
    )
    return tmp_path / "my model é"


def load(folder, **options):
    return tt.from_pretrained(folder, **{"format": "q4", "context": 32, **options})


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def test_the_second_load_uses_the_cache_and_an_edit_converts_again(folder, own_cache):
    first, second = load(folder), load(folder, dtype=torch.bfloat16)
    assert [tt.report(m).notes["cache"]["written"] for m in (first, second)] == [True, False]
    assert second.dtype == torch.bfloat16 and len(list_entries(own_cache)) == 1
    before = logits(first)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    plain.model.layers[0].mlp.up_proj.weight.data.mul_(-3)
    plain.save_pretrained(folder)
    assert not torch.equal(logits(load(folder)), before)
    assert torch.equal(logits(first), before)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:-9] + b"?" + data[-8:]]
)
def test_a_damaged_cache_entry_is_rebuilt(folder, own_cache, damage):
    expected = logits(load(folder))
    path = list_entries(own_cache)[0].path
    path.write_bytes(damage(path.read_bytes()))
    model = load(folder)
    assert tt.report(model).notes["cache"]["written"] and torch.equal(logits(model), expected)


def test_the_least_budget_that_the_error_names_works_and_gives_the_same_bits(folder, own_cache):
    with pytest.raises(tt.BudgetError, match=r'ram="8MiB" is too small .* context=32') as caught:
        load(folder, ram="8MiB")
    assert not list(own_cache.iterdir())
    least = int(re.search(r"at least (\d+) MiB", str(caught.value))[1])
    assert not tt.plan(folder, format="q4", context=32, ram=f"{least - 1}MiB").fits
    streamed = load(folder, ram=f"{least}MiB")
    assert tt.report(streamed).disk_bytes > 0
    assert torch.equal(logits(streamed), logits(load(folder)))


@pytest.mark.parametrize("format", ["q4", "q4_min", "int8", "bf16", "fp32", None, "auto"])
@pytest.mark.parametrize("spare_mib", [0, 3, 200])
def test_the_plan_is_what_the_report_finds(folder, format, spare_mib):
    ram = tt.plan(folder, format=format, context=32).least_ram_bytes + ((1 + spare_mib) << 20)
    plan, report = (
        tt.plan(folder, format=format, context=32, ram=ram),
        tt.report(load(folder, format=format, ram=ram)),
    )
    fields = "format", "weight_bytes", "ram_bytes", "gpu_bytes", "disk_bytes", "formats"
    assert [getattr(plan, name) for name in fields] == [getattr(report, name) for name in fields]
    assert json.loads(json.dumps(plan.to_dict()))["fits"] is True


def test_a_plan_needs_only_the_config(folder):
    (folder / "model.safetensors").unlink()
    plan = tt.plan(folder, format="int8", context=100, batch=2, dtype=torch.float32)
    assert plan.kv_cache_bytes == 2 * 100 * 4 * 2 * 128 * 4
    with pytest.raises(tt.StorageError, match="no weights"):
        load(folder)


def test_auto_says_what_it_chose(folder, capsys):
    assert tt.report(load(folder, format="auto")).format == "int8"
    assert "int8" in capsys.readouterr().err
    least = tt.plan(folder, format="q4", context=32).least_ram_bytes
    assert tt.report(load(folder, format="auto", ram=least + (1 << 20))).format == "iq4_xs"


def test_embeddings_and_the_head_stay_int8_and_tied(folder):
    model = load(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight.format, model.model.layers[0].mlp.up_proj.weight.format) == (
        "int8",
        "q4",
    )


def test_a_cap_on_the_disk_does_without_the_cache_or_says_what_it_needs(folder, own_cache):
    assert torch.equal(
        logits(load(folder, disk=0)), logits(load(folder, offload_folder=folder / "o"))
    )
    assert not list(own_cache.iterdir())
    with pytest.raises(tt.BudgetError, match="disk=0 is too small"):
        load(folder, disk=0, policy=tt.OffloadToDisk(0))


def test_another_head_starts_fresh_and_float(folder):
    model = load(folder, model_class=transformers.AutoModelForSequenceClassification, num_labels=40)
    assert type(model.score.weight) is nn.Parameter and model.score.weight.requires_grad
    assert logits(model).shape == (1, 40)


def test_generation_with_padding_and_beams(folder):
    model = load(folder, format=None, policy=tt.OffloadToDisk(0))
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    for options in ({}, {"num_beams": 3}):
        options |= {"attention_mask": ids != 0, "max_new_tokens": 6, "do_sample": False}
        assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))


def test_two_loads_at_once_leave_torch_as_it_was(folder, own_cache):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda dtype: load(folder, dtype=dtype), [torch.float32] * 2)
    assert torch.equal(logits(first), logits(second)) and len(list_entries(own_cache)) == 1
    assert sorted(tt.report(m).notes["cache"]["written"] for m in (first, second)) == [False, True]
    weight = nn.Linear(4, 4).weight
    assert (weight.device.type, weight.dtype) == ("cpu", torch.float32)


@pytest.mark.slow
def test_two_processes_convert_the_same_model_once(folder, own_cache):
    code = """
        import torch, torch_tiers as tt
        model = tt.from_pretrained(sys.argv[1], format="q4", context=32)
        total = model(torch.arange(3, 15)[None]).logits.sum().item()
        print(tt.report(model).notes["cache"]["written"], total)
    """
    with ThreadPoolExecutor(2) as pool:
        first, second = sorted(
            out.split() for out in pool.map(run_python, [code] * 2, [folder] * 2)
        )
    assert (first[0], second[0], first[1]) == ("False", "True", second[1])


def test_a_conversion_that_is_killed_leaves_nothing_after_the_retry(folder, own_cache):
    code = (
        "import os, sys, torch_tiers as tt\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "tt.from_pretrained(sys.argv[1], format='q4', context=32)"
    )
    assert subprocess.run([sys.executable, "-c", code, folder]).returncode == -9
    assert list(own_cache.iterdir()) and not list_entries(own_cache)
    load(folder)
    kept = {list_entries(own_cache)[0].path, results_path(own_cache, str(folder))}
    assert set(own_cache.iterdir()) == kept


def test_a_packed_folder_is_refused_by_plain_transformers_even_over_float_weights(folder):
    model = load(folder)
    model.save_pretrained(folder)
    code = """
        import transformers
        try:
            transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        except ValueError as error:
            print(error)
    """
    assert "torch_tiers.from_pretrained" in run_python(code, folder)
    assert torch.equal(logits(tt.from_pretrained(folder, context=32)), logits(model))


def test_a_saved_model_streams_from_its_folder_and_can_be_saved_there(folder, tmp_path, own_cache):
    tt.save(load(folder, disk=0), tmp_path / "packed")
    model = load(tmp_path / "packed", policy=tt.OffloadToDisk(0), disk=0)
    expected = logits(model)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(model), expected) and not list(own_cache.iterdir())
    assert torch.equal(logits(load(tmp_path / "packed")), expected)
    assert relative_error(logits(load(tmp_path / "packed", format="fp32")), expected) < 0.03


def test_a_live_model_that_is_quantized_saves_packed(folder, tmp_path):
    model = tt.quantize(transformers.AutoModelForCausalLM.from_pretrained(folder), "q4")
    model.save_pretrained(tmp_path / "packed")
    loaded = tt.from_pretrained(tmp_path / "packed", context=32, optimize=False)
    assert torch.equal(logits(loaded), logits(model))
    tt.materialize(model).save_pretrained(tmp_path / "plain")
    assert (tmp_path / "plain" / "model.safetensors").exists()


def test_a_model_copies_pickles_and_is_freed_at_once(folder, tmp_path):
    load(folder).save_pretrained(tmp_path / "unnamed")
    model = load(tmp_path / "unnamed", policy=tt.OffloadToDisk(0))
    expected = logits(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), expected)
        twin.model.norm.weight.data.zero_()
        twin.save_pretrained(tmp_path / "twin")
        assert not logits(load(tmp_path / "twin")).any()
    del twin
    gc.collect()
    gc.disable()
    try:
        store = weakref.ref(model.lm_head.weight._weight.blob.store)
        del model
        assert store() is None
    finally:
        gc.enable()


def test_tiers_config_keeps_ties_saves_and_can_be_undone(folder, tmp_path):
    config = tt.TiersConfig(format="q4", ram="1GiB", context=32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tt.report(model).weight_bytes == tt.report(load(folder)).weight_bytes
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(load(tmp_path / "packed")), logits(model))
    assert not hasattr(tt.materialize(model).config, "quantization_config")
    with pytest.raises(tt.BudgetError):
        tt.TiersConfig(ram="8")


def test_resizing_the_vocabulary_keeps_the_old_rows(folder):
    model = load(folder, format="int8")
    expected = logits(model)
    model.resize_token_embeddings(200, mean_resizing=False)
    assert logits(model).shape[-1] == 200
    assert relative_error(logits(model)[..., :160], expected) < 0.02


def test_an_example_raises_the_reserve(folder):
    example = {"input_ids": torch.ones(4, 200, dtype=torch.long)}
    small, large = (tt.plan(folder, context=32, example=e) for e in (None, example))
    assert large.kv_cache_bytes == 25 * small.kv_cache_bytes
    assert logits(load(folder, example=example)).isfinite().all()
    with pytest.raises(tt.TiersError, match="batch='2' is not a whole number"):
        tt.plan(folder, batch="2", example=example)


def test_a_config_plans_for_its_example(folder):
    options = {"format": "q4", "context": 32, "training": True}
    options["ram"] = tt.plan(folder, **options).least_ram_bytes + 2**20
    config = tt.TiersConfig(**options, example={"input_ids": torch.ones(256, 200).long()})
    assert "example" not in config.to_json_string()
    with pytest.raises(tt.BudgetError, match="batch=256, context=200"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def test_weights_that_the_config_has_no_place_for_are_named(folder, caplog):
    load(folder)
    assert "no place" not in caplog.text
    load(folder, num_hidden_layers=3)
    assert re.search(r"model\.layers\.3\..* no place", caplog.text)


def test_tiers_config_calibrates_the_weights_that_it_loads(folder):
    other = build_tiny("llama", tie_word_embeddings=True, **WIDE)[0]
    torch.nn.init.normal_(other.model.layers[0].mlp.up_proj.weight, std=0.1)
    other.save_pretrained(folder, variant="v2")
    config = tt.TiersConfig("q4", context=32, calibration=IDS)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, variant="v2", quantization_config=config
    )
    assert torch.equal(logits(model), logits(load(folder, variant="v2", calibration=IDS)))
