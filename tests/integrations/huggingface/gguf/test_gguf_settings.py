"""What changes an answer comes back from a file, or no file is written."""

import gguf
import pytest
import torch
import transformers
from gguf_subjects import TEXTS, distance, exported, logits, rewritten, saved, tiny_model, token_ids
from gguf_variants import (
    CHATS,
    ENDS,
    KEPT_CONFIGS,
    KEPT_TOKENIZERS,
    REFUSED_CONFIGS,
    REFUSED_TOKENIZERS,
    byte_tokenizer,
    exported_with,
)
from kills import left_by_kills

import torch_tiers as tt
from torch_tiers.errors import FormatError, TiersError
from torch_tiers.integrations.huggingface.convert import convert


def keys_under(path, prefix):
    fields = gguf.GGUFReader(path).fields.items()
    return {key.removeprefix(prefix): x.contents() for key, x in fields if key.startswith(prefix)}


@pytest.mark.parametrize("case", KEPT_CONFIGS)
def test_an_unusual_config_comes_back(case, tmp_path):
    name, settings = KEPT_CONFIGS[case]
    model, path = exported(tmp_path, name, **settings)
    loaded = tt.from_pretrained(path, format=None, optimize=False)
    assert distance(logits(loaded), logits(model)) < 1e-4


@pytest.mark.parametrize("words", REFUSED_CONFIGS)
def test_a_config_that_would_not_come_back_is_refused(words, tmp_path):
    name, settings = REFUSED_CONFIGS[words]
    with pytest.raises(FormatError, match=words):
        tt.save(tiny_model(name, **settings), tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", KEPT_TOKENIZERS)
def test_an_unusual_tokenizer_comes_back(case, tmp_path):
    ours = tt.load_tokenizer(exported_with(tmp_path, tokenizer := KEPT_TOKENIZERS[case]()))
    expected = tokenizer([*TEXTS, *CHATS]).input_ids
    assert ours([*TEXTS, *CHATS]).input_ids == expected
    assert ours.decode(expected) == tokenizer.decode(expected)
    ours.save_pretrained(tmp_path / "again")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "again")
    assert again([*TEXTS, *CHATS]).input_ids == expected


@pytest.mark.parametrize("case", REFUSED_TOKENIZERS)
def test_a_tokenizer_that_would_not_come_back_is_refused(case, tmp_path):
    with pytest.raises(FormatError, match="as other tokens than the tokenizer"):
        tt.save(tiny_model("llama"), tmp_path / "a.gguf", tokenizer=REFUSED_TOKENIZERS[case]())
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_that_does_not_load_is_not_left_out(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(TiersError, match="no usable tokenizer"):
        convert(tmp_path, tmp_path / "a.gguf")
    assert not list(tmp_path.glob("*.gguf"))


def test_a_template_keeps_special_tokens_that_gguf_has_no_role_for(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.sep_token, tokenizer.chat_template = "<tool>", "\n{{ sep_token }}a{{ eos_token }}"
    ours, chat = tt.load_tokenizer(exported_with(tmp_path, tokenizer)), [{"content": ""}]
    assert ours.apply_chat_template(chat, tokenize=False) == "\n<tool>a</s>"


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 7, "temperature": 0.6, "repetition_penalty": 1.3},
        {"do_sample": True, "top_p": 0.8, "min_p": 0.1, "suppress_tokens": list(range(99, 299))},
        {"repetition_penalty": 1.5},
    ],
)
def test_end_tokens_and_sampling_give_the_same_answer_after_two_exports(settings, tmp_path):
    path = exported_with(tmp_path, eos_token_id=ENDS, max_new_tokens=24, **settings)
    convert(path, again := tmp_path / "b.gguf", format="fp32")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    loaded, answers = tt.from_pretrained(again, format=None, optimize=False), []
    for model in original, loaded:
        torch.manual_seed(0)
        answers.append(model.generate(token_ids(8)).tolist())
    assert answers[0] == answers[1]
    expected = settings | {"eos_token_id": ENDS, "max_new_tokens": 24}
    assert {name: getattr(loaded.generation_config, name) for name in expected} == expected


def test_sampling_is_under_llama_cpps_keys_with_transformers_defaults(tmp_path):
    path = exported_with(tmp_path, do_sample=True, top_k=7, repetition_penalty=1.25)
    assert keys_under(path, "general.sampling.") == {
        **{"temp": 1.0, "top_k": 7, "top_p": 1.0, "min_p": 0.0},
        **{"penalty_repeat": 1.25, "penalty_last_n": 256},
        "sequence": "penalties;temperature;top_k;top_p;min_p",
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size=2"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id=0"),
        ({"num_beams": 2}, "num_beams=2"),
        ({"eos_token_id": list(range(2, 9))}, "7 end tokens"),
    ],
)
def test_a_way_to_generate_that_llama_cpp_would_drop_is_refused(settings, words, tmp_path):
    with pytest.raises(FormatError, match=words):
        exported_with(tmp_path, **settings)
    assert not list(tmp_path.glob("*.gguf"))


def test_a_gain_in_a_file_without_yarn_is_applied(qwen, tmp_path):
    keys = {"qwen3.rope.scaling.attn_factor": 1.5}
    loaded = tt.from_pretrained(
        rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys), format=None
    )
    (model := tiny_model("qwen3")).model.rotary_emb.attention_scaling = 1.5
    assert distance(logits(loaded), logits(model)) < 1e-4


def test_a_weight_outside_the_decoder_is_not_left_out(tmp_path):
    (model := tiny_model("llama")).steering = torch.nn.Parameter(torch.ones(64))
    with pytest.raises(FormatError, match="no place for steering"):
        tt.save(model, tmp_path / "a.gguf")


def test_save_writes_the_settings_that_the_model_has_now(qwen, tmp_path):
    model = tt.from_pretrained(qwen / "q4.gguf")
    model.generation_config.update(eos_token_id=ENDS, do_sample=True, top_k=3)
    tt.save(model, tmp_path / "a.gguf")
    found = tt.from_pretrained(tmp_path / "a.gguf").generation_config
    assert (found.eos_token_id, found.do_sample, found.top_k) == (ENDS, True, 3)


def test_an_export_that_is_killed_leaves_the_old_file_or_the_new(qwen, tmp_path):
    (out := tmp_path / "out").mkdir()
    (path := out / "a.gguf").write_bytes(old := (qwen / "q4.gguf").read_bytes())
    left = left_by_kills(lambda: convert(qwen / "qwen3", path, format="fp32"), out)
    found = [(folder / "a.gguf").read_bytes() for folder in left]
    assert len(found) > 2 and set(found) == {old, (qwen / "qwen3.gguf").read_bytes()}
