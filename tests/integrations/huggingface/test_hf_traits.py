"""A model keeps its tokenizer, template, end tokens and adapter on each way in and out."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from kills import left_by_kills
from mock_hub import serving
from servers import TEMPLATE, byte_tokenizer, generated, reply_of_command, save_tiny
from twins import relative_error

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.integrations.huggingface.convert import convert
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.traits import resolve_traits

OWN_TEMPLATE = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"
IDS = torch.arange(5, 17)[None]
plain = transformers.AutoModelForCausalLM.from_pretrained
tokenizer_in = transformers.AutoTokenizer.from_pretrained


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base")


def load(folder, format="fp32"):
    return tt.from_pretrained(folder, format=format, context=32, optimize=False, progress=False)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def save_adapter(base, folder):
    torch.manual_seed(1)
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=16)
    peft.get_peft_model(plain(base), settings).save_pretrained(folder)
    return folder


def own_tokenizer():
    tokenizer = byte_tokenizer(OWN_TEMPLATE)
    tokenizer.eos_token = "<|im_start|>"
    return tokenizer


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def run(capsys, *arguments):
    capsys.readouterr()
    status = main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert status == 0, err
    return out


@pytest.mark.parametrize("save", [tt.save, lambda model, out: model.save_pretrained(out)])
@pytest.mark.parametrize("format", ["fp32", "q4"])
def test_a_tokenizer_that_was_saved_first_stays(base, tmp_path, save, format):
    out, tokenizer = tmp_path / "out", byte_tokenizer(None, special=["<new>"])
    tokenizer.save_pretrained(out)
    write(base, {"preprocessor_config.json": "{}"})
    write(out, {"preprocessor_config.json": '{"size": 7}'})
    before, model = files_of(out), load(base, format)
    for _ in range(2):
        save(model, out)
        assert files_of(out).items() >= before.items()
        assert tt.load_tokenizer(out).chat_template is None


@pytest.mark.parametrize("lists_added_tokens", [False, True])
def test_a_tokenizer_that_is_saved_last_is_the_one_that_loads(base, tmp_path, lists_added_tokens):
    described = {"content": "<|im_end|>", "lstrip": False, "rstrip": False, "normalized": False}
    write(base, {"special_tokens_map.json": json.dumps({"pad_token": described})})
    if lists_added_tokens:
        edit_json(base / "tokenizer_config.json", added_tokens_decoder={"2": described})
    model, out, tokenizer = load(base), tmp_path / "out", own_tokenizer()
    model.save_pretrained(out)
    assert tokenizer_in(out).special_tokens_map == tokenizer_in(base).special_tokens_map
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(out)
    for _ in range(2):
        assert tokenizer_in(out).special_tokens_map == tokenizer.special_tokens_map
        assert tokenizer_in(out).chat_template == OWN_TEMPLATE
        model.save_pretrained(out)


def test_a_template_that_was_saved_alone_gets_the_models_tokenizer(base, tmp_path):
    write(tmp_path / "out", {"chat_template.jinja": OWN_TEMPLATE})
    load(base).save_pretrained(tmp_path / "out")
    found = tokenizer_in(tmp_path / "out")
    assert (found.chat_template, found.vocab) == (OWN_TEMPLATE, byte_tokenizer().vocab)


def test_a_save_replaces_the_tokenizer_that_an_earlier_save_brought(base, tmp_path):
    other = save_tiny(tmp_path / "other")
    (other / "chat_template.jinja").unlink()
    byte_tokenizer(None, special=["<new>"]).save_pretrained(other)
    for folder in base, other:
        tt.save(load(folder, "q4"), tmp_path / "out")
    found = tt.load_tokenizer(tmp_path / "out")
    assert found.chat_template is None and "<new>" in found.vocab


def test_a_model_with_more_tokens_is_saved_only_with_the_tokenizer_that_is_given(base, tmp_path):
    model, tokenizer, out = load(base), own_tokenizer(), tmp_path / "out"
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(out)
    assert not (out / "tokenizer.json").exists()
    with pytest.raises(tt.FormatError, match="tokenizer=tokenizer"):
        tt.save(model, tmp_path / "out.gguf")
    byte_tokenizer({"default": TEMPLATE, "tool_use": TEMPLATE}).save_pretrained(out)
    for target in out, tmp_path / "out.gguf":
        tt.save(model, target, tokenizer=tokenizer)
        found = tt.load_tokenizer(target)
        assert (found.chat_template, found.eos_token) == (OWN_TEMPLATE, "<done>")
        assert set(load(target, None).generation_config.eos_token_id) == {2, len(tokenizer) - 1}


UNRELATED = dict.fromkeys(
    [
        *("README.md", "train.py", "train_config.json", "token_counts.json", "ranker.model"),
        *("mine.safetensors", "old.gguf", "checkpoint-5/config.json", "1_Notes/a.txt"),
    ],
    "{}",
)


@pytest.mark.parametrize("format", ["fp32", "q4"])
def test_overwriting_leaves_nothing_of_the_old_model_and_all_else(base, tmp_path, capsys, format):
    (base / "chat_template.jinja").unlink()
    out = save_tiny(tmp_path / "out", "qwen2")
    save_adapter(out, out)
    plain(base).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    shutil.copytree(tmp_path / "shards", out, dirs_exist_ok=True)
    edit_json(out / "config.json", auto_map={"AutoModel": "modeling_old.Old"})
    old = "pytorch_model.bin", "vocab.json", "added_tokens.json", "hf_quant_config.json", "parts.py"
    old += "additional_chat_templates/tool_use.jinja", "1_Pooling/config.json", "tiers.safetensors"
    write(out, dict.fromkeys(old, "{}") | UNRELATED)
    write(
        out, {"modeling_old.py": "from .parts import X", "modules.json": '[{"path": "1_Pooling"}]'}
    )
    run(capsys, "convert", base, out, "--format", format, "--overwrite")
    run(capsys, "convert", base, tmp_path / "fresh", "--format", format)
    assert files_of(out) == files_of(tmp_path / "fresh") | dict.fromkeys(UNRELATED, b"{}")


def test_convert_does_not_replace_a_tokenizer_or_an_adapter_unasked(base, tmp_path, capsys):
    own_tokenizer().save_pretrained(save_adapter(base, tmp_path / "lora"))
    before = files_of(tmp_path / "lora")
    assert main(["convert", str(base), str(tmp_path / "lora")]) == 1
    assert "adapter_model.safetensors" in capsys.readouterr().err
    assert files_of(tmp_path / "lora") == before


def test_a_folder_with_an_adapter_gives_what_transformers_loads(base, tmp_path):
    bare = logits(plain(base))
    alone = save_adapter(base, tmp_path / "lora")
    both = save_adapter(base, shutil.copytree(base, tmp_path / "both"))
    expected = logits(plain(both))
    assert (expected - bare).abs().max() > 0.5
    for folder in alone, both:
        torch.testing.assert_close(logits(load(folder)), expected, rtol=0, atol=1e-4)
        convert(folder, tmp_path / "merged", format="fp32")
        torch.testing.assert_close(logits(plain(tmp_path / "merged")), expected, rtol=0, atol=1e-4)
        assert tt.load_tokenizer(folder).chat_template == TEMPLATE
    convert(both, both, format="fp32")
    torch.testing.assert_close(logits(plain(both)), expected, rtol=0, atol=1e-4)


def test_an_adapter_on_the_hub_brings_its_base_and_its_tokenizer(base, tmp_path, monkeypatch):
    own_tokenizer().save_pretrained(folder := save_adapter(base, tmp_path / "lora"))
    expected = logits(plain(folder))
    with serving(folder, tmp_path / "hub", monkeypatch):
        torch.testing.assert_close(logits(load("us/model")), expected, rtol=0, atol=1e-4)
        assert tt.load_tokenizer("us/model").chat_template == OWN_TEMPLATE


def test_a_fine_tune_is_evaluated_against_itself_in_floats(base, tmp_path):
    folder = save_adapter(base, tmp_path / "lora")
    convert(base, tmp_path / "packed", adapter=folder, format="int8")
    for source in folder, tmp_path / "packed":
        quality = tt.evaluate(source, IDS[0].tolist(), format="int8", context=16, progress=False)
        loss = plain(folder)(IDS, labels=IDS).loss.exp().item()
        assert quality.original_perplexity == pytest.approx(loss, rel=1e-3) and quality.kl < 0.01


def test_what_lies_beside_an_adapter_goes_before_the_bases(base, tmp_path):
    folder, merged = save_adapter(base, tmp_path / "lora"), tmp_path / "merged"
    write(base, {"additional_chat_templates/tool_use.jinja": TEMPLATE})
    write(folder, {"chat_template.jinja": OWN_TEMPLATE, "preprocessor_config.json": '{"size": 7}'})
    settings = transformers.GenerationConfig(do_sample=True, top_k=7, eos_token_id=[9])
    settings.save_pretrained(folder)
    convert(base, merged, adapter=folder, format="fp32")
    assert (merged / "preprocessor_config.json").read_text() == '{"size": 7}'
    for found in tokenizer_in(merged), tt.load_tokenizer(folder):
        assert (found.chat_template, found.vocab) == (OWN_TEMPLATE, byte_tokenizer().vocab)
    for model in plain(merged), load(folder):
        assert (model.generation_config.top_k, model.generation_config.eos_token_id) == (7, [9])


def test_a_fine_tunes_end_token_is_found_without_loading_its_tokenizer(base, tmp_path, monkeypatch):
    own_tokenizer().save_pretrained(folder := save_adapter(base, tmp_path / "lora"))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    assert resolve_traits(Source.open(base), folder).end_tokens == (1, 2)


@pytest.mark.parametrize(
    "named_by", ["tokenizer_config", "special_tokens_map", "generation_config"]
)
def test_any_end_token_ends_an_answer_and_is_no_part_of_it(base, capsys, named_by):
    tokenizer, chat = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ids = generated(plain(base), prompt, 12, eos_token_id=None)
    count = next(n for n in range(3, 12) if ids[n] not in ids[:n] + prompt)
    token = tokenizer.convert_ids_to_tokens(ids[count])
    if named_by == "generation_config":
        edit_json(base / "generation_config.json", eos_token_id=[0, ids[count]])
    else:
        write(base, {"special_tokens_map.json": "{}"} if named_by == "special_tokens_map" else {})
        edit_json(base / f"{named_by}.json", eos_token=token)
    arguments = "run", base, "--format", "fp32", "-q", "-p", "Hi", "--max-new-tokens", 12
    answer, expected = json.loads(run(capsys, *arguments, "--json")), tokenizer.decode(ids[:count])
    assert (answer["text"], answer["tokens"], answer["stopped_by"]) == (
        expected,
        count + 1,
        "model",
    )
    assert run(capsys, *arguments) == expected + "\n"
    [choice] = reply_of_command(base, chat, "--format", "fp32").choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def what_loads(folder, load_model):
    try:
        model = load_model(folder)
    except (OSError, ValueError, tt.TiersError):
        return "refused"
    template = tokenizer_in(folder).chat_template
    return (
        logits(model).flatten()[:8].round(decimals=3).tolist(),
        template,
        model.config.rms_norm_eps,
    )


@pytest.mark.parametrize(
    ("way", "old_format", "format"),
    [
        pytest.param("save", "fp32", "fp32", marks=pytest.mark.slow),
        ("convert", "adapter", "fp32"),
        pytest.param("save", "q4", "fp32", marks=pytest.mark.slow),
        pytest.param("save", "fp32", "q4", marks=pytest.mark.slow),
        pytest.param("save", "q4", "q4", marks=pytest.mark.slow),
        pytest.param("convert", "q4", "fp32", marks=pytest.mark.slow),
        pytest.param("convert", "adapter", "q4", marks=pytest.mark.slow),
    ],
)
def test_a_killed_overwrite_loads_as_the_old_or_the_new_or_is_refused(
    base, tmp_path, way, old_format, format
):
    old = save_tiny(tmp_path / "old", rms_norm_eps=0.1, num_hidden_layers=1)
    own_tokenizer().save_pretrained(old)
    convert(old, out := tmp_path / "out", format=old_format.replace("adapter", "fp32"))
    if old_format == "adapter":
        save_adapter(old, out)
        edit_json(out / "adapter_config.json", base_model_name_or_path=str(base))
    (base / "chat_template.jinja").unlink()
    model = load(base, format)
    actions = {
        "save": lambda: model.save_pretrained(out),
        "convert": lambda: convert(base, out, format=format),
    }
    states = left_by_kills(actions[way], out)
    # Ours completes the save, so transformers goes first.
    for load_model in plain, lambda folder: load(folder, None):
        first, *between, last = (what_loads(state, load_model) for state in states)
        assert len(between) > 8 and [x for x in between if x not in (first, last, "refused")] == []
    assert (first[1:], last[1:]) == ((OWN_TEMPLATE, 0.1), (None, 1e-6))


def test_a_reward_models_adapter_merges_and_runs(base, tmp_path, capsys):
    load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    folder, merged, tokenizer = tmp_path / "lora", tmp_path / "merged", byte_tokenizer()
    tokenizer.pad_token = "<|im_end|>"
    model = load_classifier(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    options = {"target_modules": ["v_proj"], "init_lora_weights": False, "task_type": "SEQ_CLS"}
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = tokenizer(["Hi", "Hello"], padding=True, return_tensors="pt")
    expected = model(**inputs).logits
    run(capsys, "convert", base, merged, "--adapter", folder, "--format", "fp32")
    for opened in load_classifier(merged), load(folder):
        torch.testing.assert_close(opened(**inputs).logits, expected, rtol=0, atol=1e-4)
    found = json.loads(run(capsys, "run", base, "--adapter", folder, "-p", "Hi", "--json"))
    assert found == {"logits": {"LABEL_0": pytest.approx(expected[0].item(), abs=1e-4)}}


@pytest.mark.parametrize(
    "options",
    [{"format": "q4"}, {"format": {"*mlp*": "q4", "*attn*": "int8"}}, {"format": "fp32"}],
    ids=str,
)
def test_an_adapter_runs_over_the_base_that_it_was_trained_on(base, tmp_path, options):
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tt.from_pretrained(base, context=32, **options), settings).eval()
    model.save_pretrained(folder := tmp_path / "lora")
    (folder / "README.md").unlink()
    found = tt.from_pretrained(folder, context=32, optimize=False)
    torch.testing.assert_close(logits(found), logits(model), rtol=0, atol=0.03)
    assert tt.plan(folder, context=32).weight_bytes == tt.plan(base, **options).weight_bytes
    assert tt.report(load(folder, "int8")).format == "int8"


def test_an_adapter_runs_over_the_calibrated_base_that_it_was_trained_on(base, tmp_path):
    model = tt.from_pretrained(base, format="q4", context=32, calibration=[IDS[0].tolist()] * 4)
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "lora")
    rounded = logits(load(base, "q4"))
    found = logits(tt.from_pretrained(tmp_path / "lora", context=32))
    torch.testing.assert_close(found, logits(model.eval()), rtol=0, atol=1e-5)
    assert torch.equal(logits(load(base, "q4")), rounded)


@pytest.mark.parametrize("options", [{}, {"calibration": [IDS[0].tolist()] * 4}])
def test_transformers_loader_too_puts_an_adapter_over_that_base(base, tmp_path, options):
    model = tt.from_pretrained(base, format="q4", context=32, **options)
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(folder := tmp_path / "lora")
    for kind in transformers.AutoModelForCausalLM, type(model):
        found = kind.from_pretrained(folder, quantization_config=tt.TiersConfig(context=32))
        torch.testing.assert_close(logits(found), logits(model.eval()), rtol=0, atol=1e-5)


def test_a_save_that_would_lose_an_adapter_or_add_it_twice_is_refused(base, tmp_path):
    folder = save_adapter(base, tmp_path / "lora")
    with pytest.raises(tt.TiersError, match="loaded with an adapter"):
        tt.save(load(folder), tmp_path / "out")
    for format in "q4", "fp32", None:
        merged = peft.PeftModel.from_pretrained(load(base, format), folder).merge_and_unload()
        with pytest.raises(tt.StorageError, match="holds an adapter"):
            merged.save_pretrained(folder)
        with pytest.raises(tt.StorageError, match="holds an adapter"):
            tt.save(tt.quantize(merged, "int8"), folder)
    expected = logits(plain(folder))
    load(base).save_pretrained(folder)
    torch.testing.assert_close(logits(load(folder)), expected, rtol=0, atol=1e-4)


def test_an_adapter_that_is_saved_again_keeps_its_tokenizer(base, tmp_path):
    own_tokenizer().save_pretrained(folder := save_adapter(base, tmp_path / "lora"))
    byte_tokenizer("mine").save_pretrained(tmp_path / "mine")
    model = load(folder)
    for name, template in {"again": OWN_TEMPLATE, "lora": OWN_TEMPLATE, "mine": "mine"}.items():
        model.save_pretrained(tmp_path / name)
        assert tt.load_tokenizer(tmp_path / name).chat_template == template
    assert tokenizer_in(tmp_path / "again").eos_token == "<|im_start|>"


@pytest.mark.parametrize(
    "settings",
    [
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        peft.LoKrConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]),
        peft.AdaLoraConfig(target_modules=["v_proj"], total_step=1),
        peft.VeraConfig(target_modules=["v_proj"], r=4),
    ],
    ids=lambda settings: settings.peft_type.value,
)
def test_other_kinds_of_adapter_load_unless_they_do_not_fit(base, tmp_path, settings):
    model = peft.get_peft_model(plain(base), settings).eval()
    for tensor in (each for each in model.parameters() if each.requires_grad):
        tensor.data += torch.randn_like(tensor) / 4
    model.save_pretrained(folder := tmp_path / "adapter")
    assert relative_error(logits(plain(base)), logits(model)) > 0.001
    assert relative_error(logits(tt.from_pretrained(folder, context=32)), logits(model)) < 1e-5
    other = save_tiny(tmp_path / "other", num_hidden_layers=1)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(other))
    with pytest.raises(tt.FormatError, match=r"layers\.1"):
        load(folder)


def test_an_adapters_folder_trains_on_and_saves_as_an_adapter(base, tmp_path):
    model = tt.from_pretrained(save_adapter(base, tmp_path / "lora"), context=32, training=True)
    trained = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    assert len(trained) == 4 and all("lora_" in name for name in trained)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "again")
    found = logits(plain(tmp_path / "again"))
    torch.testing.assert_close(found, logits(model.eval()), rtol=0, atol=1e-4)


def test_new_weights_never_lie_beside_an_earlier_runs_trainer_state(base, tmp_path):
    model, out = load(base), save_tiny(tmp_path / "checkpoint-5", num_hidden_layers=1)
    write(out, {"trainer_state.json": "{}"})
    old = files_of(out).items()
    *_, last = states = left_by_kills(lambda: model.save_pretrained(out), out)
    resumable = [state for state in states if (state / "trainer_state.json").exists()]
    assert last not in resumable and all(files_of(state).items() >= old for state in resumable)


@pytest.mark.parametrize("stored", ["packed", "base.gguf"])
def test_an_adapter_over_a_quantized_file_keeps_its_answers_and_template(base, tmp_path, stored):
    convert(base, tmp_path / stored, format="q4")
    model, folder = load(tmp_path / stored, "auto"), tmp_path / "lora"
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(folder)
    own_tokenizer().save_pretrained(folder)
    torch.testing.assert_close(logits(load(folder, "auto")), logits(model.eval()))
    for target in tmp_path / "merged", tmp_path / "merged.gguf":
        convert(folder, target)
        found, merged = tt.load_tokenizer(target), load(target, "auto")
        assert (found.chat_template, found.eos_token_id) == (OWN_TEMPLATE, 1)
        assert set(merged.generation_config.eos_token_id) == {1, 2}
        assert relative_error(logits(merged), logits(model)) < 0.05
