"""Finding a model's files, in folders and on a stand-in for the hub."""

import json
import os
import time

import huggingface_hub
import pytest
import transformers
from mock_hub import serving

import torch_tiers as tt
from torch_tiers.errors import FormatError, StorageError, TiersError
from torch_tiers.integrations.huggingface.source import hub_wait
from torch_tiers.integrations.huggingface.source.model_source import Source

CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}


def make(folder, *names, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def index(folder, *shards, name="model.safetensors.index.json"):
    places = {f"w{number}": shard for number, shard in enumerate(shards)}
    (folder / name).write_text(json.dumps({"weight_map": places}))


def names(paths):
    return [path.name for path in paths]


def refusal(call, kind=StorageError):
    with pytest.raises(kind) as caught:
        call()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = make(tmp_path / "served", "model.safetensors", "pytorch_model.bin", "tokenizer.json")
    with serving(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_only_the_files_that_are_asked_for_are_downloaded(hub):
    source = Source.open("us/model")
    assert (source.name, source.config.hidden_size) == ("us/model", 64)
    assert source.generation_config is None
    assert downloaded(hub) == {"config.json"}
    assert names(source.weight_files()) == ["model.safetensors"]
    assert list(source.side_files()) == ["config.json", "tokenizer.json"]
    assert downloaded(hub) == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize("way", ["offline mode", "local_files_only", "no network"])
def test_a_cached_model_opens_without_the_hub(hub, monkeypatch, way):
    online = Source.open("us/model")
    identity = online.identity()
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", way == "offline mode")
    if way == "no network":
        hub.shutdown()
        hub.server_close()
    options = {"local_files_only": way == "local_files_only"}
    source = Source.open("us/model", **options)
    assert source.identity() == identity
    assert list(source.side_files()) == ["config.json"]
    assert source.file("tokenizer.json") is None
    assert "local cache" in refusal(lambda: Source.open("us/other", **options))
    assert hub.requests == []


@pytest.mark.parametrize("faults", [[429], [503], [0, 429], [0, 503], [404] * 99])
def test_a_busy_hub_or_a_mirror_of_files_alone_still_serves_the_model(hub, faults):
    hub.api_faults = iter(faults)
    source = Source.open("us/model")
    assert names(source.weight_files()) == ["model.safetensors"]
    assert list(source.side_files()) == ["config.json", "tokenizer.json"]
    assert Source.open("us/model", local_files_only=True).identity() == source.identity()


def test_a_hub_that_hangs_is_asked_once_for_a_cached_model(hub, monkeypatch):
    files = Source.open("us/model").weight_files()
    monkeypatch.setattr(hub_wait, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(hub_wait, "_silent_until", {})
    hub.is_silent = True  # Until the test is over.
    asked, ask = [], huggingface_hub.HfApi.model_info
    monkeypatch.setattr(
        huggingface_hub.HfApi, "model_info", lambda *a, **k: asked.append(a) or ask(*a, **k)
    )
    for _ in range(2):
        assert Source.open("us/model").weight_files() == files
    assert len(asked) <= 1


def test_a_busy_hub_is_not_asked_for_the_files_of_a_cached_model(hub):
    files = Source.open("us/model").weight_files()
    hub.api_faults, hub.requests[:] = iter([503]), []
    assert Source.open("us/model").weight_files() == files and len(hub.requests) == 1


def test_a_model_whose_weights_are_not_all_cached_waits_for_the_hub(hub, monkeypatch):
    (hub.folder / "model.safetensors").unlink()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index(make(hub.folder, *shards), *shards)
    monkeypatch.setattr(hub_wait, "briefly", None)
    Source.open("us/model").file(shards[0])
    assert names(Source.open("us/model").weight_files()) == shards


def test_the_hubs_refusals_are_explained(hub):
    assert "us/typo is neither a folder nor" in refusal(lambda: Source.open("us/typo"))
    assert "is gated" in refusal(lambda: Source.open("us/gated"))
    assert "'nowhere'" in refusal(lambda: Source.open("us/model", revision="nowhere"))


def test_a_folder_may_be_spelled_in_any_way(tmp_path, monkeypatch):
    folder = make(tmp_path / "my modèles 模型", "model.safetensors")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sources = [Source.open(s) for s in (folder, str(folder), f"~/{folder.name}", "link")]
    sources.append(Source.open(tmp_path, subfolder=folder.name))
    monkeypatch.chdir("/")
    for source in sources:
        assert source.weight_files()[0].samefile(folder / "model.safetensors")


def test_what_is_not_a_model_folder_is_named(tmp_path):
    assert "no folder" in refusal(lambda: Source.open(tmp_path / "absent"))
    assert "no config.json" in refusal(lambda: Source.open(tmp_path))
    assert "None" in refusal(lambda: Source.open(None))
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in refusal(lambda: Source.open(tmp_path))
    assert "is a file" in refusal(lambda: Source.open(tmp_path / "adapter_config.json"))
    assert "no weights" in refusal(Source.open(make(tmp_path)).weight_files)


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "{}", '{"model_type": "novel"}', '{"model_type": "llama", "hidden_size": "x"}'],
)
def test_a_broken_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert "config.json" in refusal(lambda: Source.open(tmp_path))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "model.safetensors"),
        ({"use_safetensors": False}, "pytorch_model.bin"),
        ({"variant": "fp16"}, "model.fp16.safetensors"),
        ({"variant": "old"}, "shard.bin"),
    ],
)
def test_one_kind_of_weights_is_chosen(tmp_path, options, expected):
    make(tmp_path, "model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "shard.bin")
    index(tmp_path, "shard.bin", "shard.bin", name="pytorch_model.bin.index.old.json")
    assert names(Source.open(tmp_path, **options).weight_files()) == [expected]


def test_a_missing_shard_is_named(tmp_path):
    index(make(tmp_path, "a.safetensors"), "a.safetensors", "b.safetensors")
    assert "lacks the shard b.safetensors" in refusal(Source.open(tmp_path).weight_files)


def test_an_index_cannot_leave_its_folder_but_a_link_may(tmp_path):
    outside = make(tmp_path, "blob") / "blob"
    folder = make(tmp_path / "snapshot")
    for name in ("../blob", str(outside), "sub/../../blob"):
        index(folder, name)
        assert "outside its own folder" in refusal(Source.open(folder).weight_files)
    (folder / "a.safetensors").symlink_to("../blob")
    index(folder, "a.safetensors")
    assert Source.open(folder).weight_files() == [folder / "a.safetensors"]


def test_identity_follows_edits_and_nothing_else(tmp_path):
    weights = make(tmp_path, "model.safetensors") / "model.safetensors"
    first = json.loads(json.dumps(Source.open(tmp_path).identity()))
    (tmp_path / "README.md").write_text("A model.")
    assert Source.open(tmp_path, attn_implementation="eager").identity() == first
    assert Source.open(tmp_path, num_hidden_layers=1).identity() != first
    stat = weights.stat()
    time.sleep(0.02)  # File times advance in ticks.
    weights.write_text("[]")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = Source.open(tmp_path).identity()
    assert second != first
    assert Source.open(make(tmp_path, hidden_size=32)).identity() != second


def test_options_are_sorted_as_transformers_sorts_them(tmp_path):
    source = Source.open(make(tmp_path), num_labels=5, use_cache=False, width=3, weights_only=True)
    assert (source.config.num_labels, source.config.use_cache) == (5, False)
    assert source.model_arguments == {"width": 3}
    given = transformers.GPT2Config()
    source = Source.open(tmp_path, config=given, attn_implementation="eager")
    assert (source.config.model_type, source.config._attn_implementation) == ("gpt2", "eager")
    assert given._attn_implementation is None
    other = make(tmp_path / "other", hidden_size=8)
    for config in (other, other / "config.json"):
        assert Source.open(tmp_path, config=config).config.hidden_size == 8
    assert "ram=" in refusal(lambda: Source.open(tmp_path, device_map="auto"), TiersError)


def test_our_quantization_is_noted_and_an_unknown_one_refused(tmp_path):
    assert not Source.open(make(tmp_path, quantization_config=None)).packed
    source = Source.open(make(tmp_path, quantization_config={"quant_method": "torch_tiers"}))
    assert source.packed and "quantization_config" not in source.config.to_dict()
    make(tmp_path, quantization_config={"quant_method": "aqlm"})
    assert "quantized, by aqlm" in refusal(lambda: Source.open(tmp_path), FormatError)


def test_a_quantized_model_is_planned_before_its_weights_are_downloaded(hub):
    config = transformers.LlamaConfig(num_hidden_layers=1, dtype="float16")
    config.quantization_config = {"quant_method": "awq"}
    config.to_json_file(hub.folder / "config.json")
    assert tt.plan("us/model", dtype="float32").chosen == "7 AWQ weights kept as q4_min"
    assert "model.safetensors" not in downloaded(hub)


def test_side_files_are_everything_but_the_weights_that_a_loader_needs(tmp_path):
    wanted = ["additional_chat_templates/tools.jinja", "chat_template.jinja", "merges.txt"]
    wanted += ["modeling_x.py", "preprocessor_config.json", "special_tokens_map.json"]
    wanted += ["spiece.model", "tokenizer.json", "vocab.txt", "generation_config.json"]
    unwanted = [
        "model.safetensors",
        "model.safetensors.index.json",
        "README.md",
        "onnx/config.json",
    ]
    found = Source.open(make(tmp_path, *wanted, *unwanted)).side_files()
    assert found == {name: tmp_path / name for name in [*wanted, "config.json"]}
