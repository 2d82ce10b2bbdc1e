"""What changes an answer comes back from a file, or no file is written."""

import os
import sys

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

import torch_tiers as tt
from torch_tiers.checkpoints.gguf.writer import writing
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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_at_any_system_call_leaves_the_old_file_or_the_new(tmp_path):
    def write(path):
        with writing(path, {"a": 1}, {"t": ((8,), gguf.GGMLQuantizationType.F32)}) as put:
            put("t", 0, torch.arange(32, dtype=torch.uint8))

    def is_killed(path, calls_left):
        def count(frame, event, function):
            nonlocal calls_left
            is_system = event == "c_return" and function.__module__ == "posix"
            if is_system and "path" not in function.__name__ and (calls_left := calls_left - 1) < 0:
                os._exit(9)

        if (child := os.fork()) == 0:
            try:
                sys.setprofile(count)
                write(path)
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    write(path := tmp_path / "a.gguf")
    new, found = path.read_bytes(), []
    while path.write_bytes(b"old") and is_killed(path, len(found)):
        found.append(path.read_bytes())
    assert set(found) == {b"old", new} and path.read_bytes() == new
    assert list(tmp_path.iterdir()) == [path]
