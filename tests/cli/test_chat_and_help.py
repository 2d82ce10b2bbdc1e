"""Sampling flags and the chat's own commands on a tiny model, and help that needs no torch."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from servers import TEMPLATE, byte_tokenizer, generated, save_tiny

import torch_tiers as tt
from torch_tiers.cli import main, parser
from torch_tiers.kernels.kv_layout import KV_FORMATS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("tiny")))


def run(folder, *flags):
    arguments = ["run", folder, "--format", "fp32", "--max-new-tokens", "8", "--json", "-q"]
    assert main([*arguments, *flags]) == 0


def test_sampling_flags_mean_what_they_do_in_generate(folder, capsys):
    model, tokenizer = tt.from_pretrained(folder, format="fp32"), tt.load_tokenizer(folder)
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    texts = set()
    for name, value in {"top_k": 3, "top_p": 0.5, "min_p": 0.7, "repetition_penalty": 0.3}.items():
        run(folder, "-p", "Hi", "--temperature", "2", f"--{name.replace('_', '-')}", str(value))
        torch.manual_seed(0)
        expected = generated(model, ids, 8, do_sample=True, temperature=2.0, **{name: value})
        texts.add(text := json.loads(capsys.readouterr().out)["text"])
        assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert len(texts) == 4


def test_a_typed_chat_has_commands_that_the_model_never_sees(folder, capsys, monkeypatch):
    lines = iter(["Hi", "/help", "Hi", "/clear", "/cleer", "Hi", "/bye", "Unsent"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    run(folder, "--top-k", "5")
    out, err = capsys.readouterr()
    first, second, afresh = (json.loads(line)["text"] for line in out.splitlines())
    assert first == afresh != second and list(lines) == ["Unsent"]
    assert "/bye    End the chat" in err and "/cleer is no command" in err
    assert "--top-k does nothing at --temperature 0" in err


@pytest.mark.parametrize(("name", "reuses"), [("llama", True), ("mamba", False)])
def test_a_later_turn_computes_only_what_is_new(name, reuses, tmp_path, capsys, monkeypatch):
    folder = str(save_tiny(tmp_path, name))
    model, tokenizer = tt.from_pretrained(folder, format="fp32"), tt.load_tokenizer(folder)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\nWhy?\nBye")))
    run(folder, "--context", "256")
    chat, earlier = [], []
    for text, line in zip(("Hi", "Why?", "Bye"), capsys.readouterr().out.splitlines(), strict=True):
        answer = json.loads(line)
        chat.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        expected = tokenizer.decode(generated(model, ids, 8), skip_special_tokens=True)
        assert answer["text"] == expected
        cached = answer["cached_tokens"]
        assert len(earlier) <= cached < len(ids) if reuses else cached == 0
        chat.append({"role": "assistant", "content": expected})
        earlier = ids


def test_a_template_that_refuses_a_system_message_gets_one_line(folder, tmp_path, capsys):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    byte_tokenizer(refusal + TEMPLATE).save_pretrained(shutil.copytree(folder, tmp_path / "strict"))
    assert main(["run", str(tmp_path / "strict"), "--system", "Be kind.", "-p", "Hi"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "(No system)" in line and "without --system" in line


def test_help_and_mistakes_are_answered_without_torch(tmp_path):
    script = shutil.copy(Path(tt.__file__).with_name("__main__.py"), tmp_path / "torch-tiers")
    for start in (["-m", "torch_tiers"], [script]):
        for flags, status in ((["--help"], 0), (["serve", "--help"], 0), (["run"], 2)):
            command = [sys.executable, "-X", "importtime", *start, *flags]
            done = subprocess.run(command, capture_output=True, text=True)
            imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
            assert done.returncode == status and "argparse" in imported and "torch" not in imported


def test_the_help_lists_the_formats_that_there_are():
    with pytest.raises(tt.FormatError, match=f"one of {', '.join(parser.FORMATS)}"):
        tt.quantize(torch.nn.Linear(64, 64), "none such")
    assert parser.KV_FORMATS == KV_FORMATS


@pytest.mark.parametrize("name", ["plan", "run", "serve", "convert", "eval", "cache", "detect"])
def test_the_manual_names_every_flag(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "inference.md").read_text() + (docs / "serving.md").read_text()
    flags, documented = (
        set(re.findall(r"--[a-z-]+", t)) for t in (capsys.readouterr().out, manual)
    )
    assert "--json" in flags and flags <= documented
