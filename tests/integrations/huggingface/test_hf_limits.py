import json

import pytest
import torch
import transformers
from tiny_models import recipe
from twins import run_python

import torch_tiers as tt
from torch_tiers.loading.config_sizes import check_sizes

HUGE = 1 << 24
ABSURD = [
    ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000.*4,096"),
    ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
    ({"num_hidden_layers": -1}, "num_hidden_layers=-1"),
    ({"vocab_size": 10**12}, "vocab_size=1000000000000.*16,777,216"),
    ({"hidden_size": 10**10}, "hidden_size=10000000000"),
    ({"num_experts": 10**8}, "num_experts=100000000"),
    ({"num_experts": 4096, "num_hidden_layers": 4096}, "16,777,216 experts in all"),
    ({"hidden_size": HUGE, "vocab_size": HUGE}, r"[\d,]+ weights"),
]


def write_config(folder, **changes):
    class_name, settings = recipe("qwen3_moe")
    named = {"model_type": "qwen3_moe", "architectures": [class_name], "dtype": "float32"}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings | named | changes))
    return folder


@pytest.mark.parametrize("call", [tt.plan, tt.from_pretrained])
@pytest.mark.parametrize(("changes", "words"), ABSURD)
def test_a_size_past_its_limit_is_refused(call, changes, words, tmp_path):
    with pytest.raises(tt.StorageError, match=words):
        call(write_config(tmp_path, **changes))


def test_overrides_config_objects_and_inner_configs_are_checked_too(tmp_path):
    with pytest.raises(tt.StorageError, match="num_hidden_layers"):
        tt.plan(write_config(tmp_path), num_hidden_layers=10**9)
    with pytest.raises(tt.StorageError, match="num_hidden_layers"):
        tt.plan(tmp_path, config=transformers.LlamaConfig(num_hidden_layers=10**9, dtype="float32"))
    with pytest.raises(tt.StorageError, match="depth"):
        tt.plan(write_config(tmp_path, vision_config={"depth": 10**9}))


def test_a_context_beyond_any_machine_is_planned_without_allocating_it(tmp_path):
    plan = tt.plan(write_config(tmp_path), context=10**10, ram="1GiB")
    assert not plan.fits
    assert plan.kv_cache_bytes > 10**10


def test_the_work_of_a_plan_grows_no_faster_than_its_layers(tmp_path, monkeypatch):
    walk, walks = torch.nn.Module.parameters, []
    monkeypatch.setattr(torch.nn.Module, "parameters", lambda *a: walks.append(1) or walk(*a))
    tt.plan(write_config(tmp_path, num_hidden_layers=40), format="q4", context=16)
    assert 0 < len(walks) < 20 * 40


@pytest.mark.slow
def test_the_refusals_need_neither_4_gib_nor_30_seconds(tmp_path):
    folders = [str(write_config(tmp_path / str(n), **c)) for n, (c, _) in enumerate(ABSURD)]
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        import pytest, torch_tiers as tt
        for folder in {folders}:
            pytest.raises(tt.StorageError, tt.plan, folder)
    """
    run_python(script)


@pytest.mark.slow
def test_every_default_config_of_transformers_is_within_the_limits():

    checked = 0
    for kind in transformers.CONFIG_MAPPING.values():
        fields = getattr(kind, "__dataclass_fields__", {}).values()
        check_sizes({field.name: field.default for field in fields}, kind.__name__)
        checked += bool(fields)
    assert checked > 300
