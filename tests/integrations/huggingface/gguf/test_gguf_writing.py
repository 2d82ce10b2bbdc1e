"""Writing GGUF, with `convert` and `save`. The `gguf` package reads what was written."""

import gguf
import peft
import pytest
import torch
import transformers
from gguf_subjects import (
    TEXTS,
    assert_holds_values_of,
    distance,
    exported,
    logits,
    saved,
    stored_types,
    stored_values,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)
from tiny_models import build_tiny
from twins import run_python

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.errors import BudgetError, FormatError, TiersWarning
from torch_tiers.integrations.huggingface.convert import convert


def tuned(folder, model, **options):
    """Saves a LoRA that matters, and gives the model with it merged by peft."""
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config)
    wrapped.save_pretrained(folder, **options)
    return wrapped.merge_and_unload()


def test_a_saved_model_has_its_own_values_in_the_file(qwen, tmp_path):
    model = tt.from_pretrained(qwen / "qwen3", format={"*down_proj": "q3_k", "*": "iq4_nl"})
    tt.save(model, path := tmp_path / "a.gguf")
    assert set(stored_types(path).values()) == {"F32", "Q3_K", "IQ4_NL", "Q8_0"}
    assert_holds_values_of(model, path)


def test_a_file_is_written_back_with_its_codes_and_its_tokenizer(qwen, tmp_path):
    tt.save(tt.from_pretrained(qwen / "q4.gguf"), tmp_path / "a.gguf")
    before, after = gguf.GGUFReader(qwen / "q4.gguf"), gguf.GGUFReader(tmp_path / "a.gguf")
    old, new = ({x.name: x.data.tobytes() for x in file.tensors} for file in (before, after))
    assert old == new
    for key in filter(lambda key: key.startswith("tokenizer."), before.fields):
        assert after.fields[key].contents() == before.fields[key].contents()


def test_convert_picks_types_that_a_row_is_whole_blocks_of(qwen, tmp_path):
    convert(qwen / "qwen3", path := tmp_path / "a.gguf", format="q4_k")
    types = stored_types(path)
    assert types["blk.0.ffn_down.weight"] == "Q4_K"
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[types["blk.0.ffn_up.weight"]]][0] == 32


def test_save_says_when_it_must_widen_a_weight(qwen, tmp_path):
    model = tt.from_pretrained(qwen / "qwen3", format="q4_k")
    with pytest.warns(TiersWarning, match="written in a wider type"):
        tt.save(model, path := tmp_path / "a.gguf")
    assert stored_types(path)["blk.0.ffn_up.weight"] == "Q8_0"
    assert distance(logits(tt.from_pretrained(path)), logits(model)) < 0.05


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss", "gpt2"])
def test_packed_weights_survive_llama_cpps_rearrangements(name, tmp_path):
    saved(tmp_path / name, name)
    model = tt.from_pretrained(tmp_path / name, format="q4", optimize=False)
    convert(tmp_path / name, path := tmp_path / "a.gguf", format="q4")
    assert "Q4_0" in stored_types(path).values()
    assert distance(logits(tt.from_pretrained(path, optimize=False)), logits(model)) < 0.05


def test_bits_sets_the_size_and_calibration_lowers_the_loss(qwen, tmp_path):
    expected = logits(tt.from_pretrained(qwen / "qwen3", format=None))
    errors = []
    for calibration in (None, token_ids(1024)):
        convert(qwen / "qwen3", path := tmp_path / "a.gguf", bits=5, calibration=calibration)
        tensors = gguf.GGUFReader(path).tensors
        assert 4.8 < 8 * sum(x.n_bytes for x in tensors) / sum(x.n_elements for x in tensors) <= 5
        errors.append(distance(logits(tt.from_pretrained(path)), expected))
    assert errors[1] < errors[0]


def test_a_fine_tune_with_new_tokens_goes_out_with_its_own_tokenizer(qwen, tmp_path):
    model = tiny_model("qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen / "qwen3")
    tokenizer.add_tokens([f"<new{n}>" for n in range(27)])
    tokenizer.chat_template = "{{ messages[0].content }}<new26>"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    merged = tuned(tmp_path / "lora", model, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    arguments = [qwen / "qwen3", path := tmp_path / "a.gguf", "--adapter", tmp_path / "lora"]
    assert not main(["convert", *map(str, arguments), "--format", "fp32"])
    assert distance(logits(tt.from_pretrained(path, format=None)), logits(merged)) < 1e-4
    chat = [{"role": "user", "content": TEXTS[0]}]
    ids = tt.load_tokenizer(path).apply_chat_template(chat).input_ids
    assert ids == tokenizer.apply_chat_template(chat).input_ids and ids[-1] == 527


def test_a_calibration_sees_the_adapter_and_leaves_nothing_behind(qwen, tmp_path):
    base = logits(model := tiny_model("qwen3"))
    expected = logits(tuned(tmp_path / "lora", model))
    options = {"adapter": tmp_path / "lora", "calibration": token_ids(512), "format": "q5"}
    convert(qwen / "qwen3", path := tmp_path / "a.gguf", offload_folder=tmp_path / "x", **options)
    assert distance(logits(tt.from_pretrained(path)), expected) < 0.4 * distance(base, expected)
    assert not list((tmp_path / "x").iterdir())


@pytest.mark.parametrize("format", ["auto", "int8"])
def test_an_adapter_trained_over_a_file_goes_out_as_it_was_trained(format, qwen, tmp_path):
    base = tt.from_pretrained(qwen / "q4.gguf", training=True, context=64)
    before, config = logits(base), peft.LoraConfig(target_modules=["q_proj", "up_proj"])
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.03)
    model(token_ids(), labels=token_ids()).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "lora")
    convert(qwen / "q4.gguf", tmp_path / "a.gguf", adapter=tmp_path / "lora", format=format)
    found, expected = logits(tt.from_pretrained(tmp_path / "a.gguf")), logits(model.eval())
    assert distance(found, expected) < 0.2 * distance(before, expected)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_of_a_model_that_also_sees_the_language_model_is_written(name, tmp_path):
    text = tiny_model(name).config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 64, "image_size": 32}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / name)
    tiny_tokenizer(False).save_pretrained(tmp_path / name)
    with pytest.warns(TiersWarning, match="only the language model"):
        convert(tmp_path / name, path := tmp_path / "a.gguf", format="fp32")
    assert distance(logits(tt.from_pretrained(path, format=None)), logits(model)) < 1e-4


def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(tmp_path):
    with pytest.raises(
        FormatError, match=r"hidden_act='gelu', and llama\.cpp runs llama only with"
    ):
        exported(tmp_path, "llama", hidden_act="gelu")
    with pytest.raises(FormatError, match="A bert model cannot be written as GGUF"):
        tt.save(build_tiny("bert")[0], tmp_path / "a.gguf")
    with pytest.raises(FormatError, match="not Linear"):
        tt.save(torch.nn.Linear(4, 4), tmp_path / "a.gguf")
    assert not list(tmp_path.glob("*.gguf"))


def test_a_conversion_that_fails_keeps_the_old_file(qwen, tmp_path, capsys):
    model = saved(tmp_path / "source", "qwen3")
    model.lm_head.weight.data[-1, -1] = torch.nan
    model.save_pretrained(tmp_path / "source")
    (out := tmp_path / "out").mkdir()
    (path := out / "a.gguf").write_bytes(b"old")
    arguments = ["convert", str(tmp_path / "source"), str(path), "--format", "q4"]
    assert main(arguments) and "--overwrite" in capsys.readouterr().err
    assert main([*arguments, "--overwrite"]) and "lm_head.weight" in capsys.readouterr().err
    with pytest.raises(BudgetError, match="to write the tokenizer"):
        convert(qwen / "qwen3", path, ram="512KiB")
    assert list(out.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_model_without_a_tokenizer_is_written_with_a_warning(tmp_path):
    with pytest.warns(TiersWarning, match="has no tokenizer"):
        tt.save(model := tiny_model("qwen3"), path := tmp_path / "a.gguf")
    assert torch.equal(stored_values(path)["output.weight"], model.lm_head.weight)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_a_tokenizer_comes_back_with_its_ids(name, tmp_path):
    ours, original = tt.load_tokenizer(exported(tmp_path, name)[1]), tiny_tokenizer(name != "qwen3")
    assert ours(TEXTS).input_ids == original(TEXTS).input_ids
    assert ours.decode(ours(TEXTS[1]).input_ids, skip_special_tokens=True) == TEXTS[1]


@pytest.mark.slow
def test_a_real_model_goes_out_comes_in_and_is_saved_within_the_budget(tmp_path):
    code = """
        import torch_tiers as tt
        from torch_tiers import hardware
        from torch_tiers.integrations.huggingface import gguf_export
        from torch_tiers.integrations.huggingface.convert import convert
        from transformers import AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast
        name, step, path = "HuggingFaceTB/SmolLM2-360M-Instruct", *sys.argv[1:]
        options = {"ram": "128MiB", "context": 64, "progress": False}
        start = hardware.restart_peak()
        if step == "convert":
            convert(name, path, format="q5", **options)
        elif step == "load":
            tt.from_pretrained(path, **options).generate(max_new_tokens=4)
        else:
            tt.save(tt.from_pretrained(name, format="q4", **options), path)
        print((hardware.peak_resident_bytes() - start) / 2**20)
    """
    steps = "convert", "load", "save"
    peaks = {step: float(run_python(code, step, tmp_path / "a.gguf")) for step in steps}
    print(peaks)
    assert max(peaks.values()) <= 128
