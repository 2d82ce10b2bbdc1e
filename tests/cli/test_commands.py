"""The command line on SmolLM2-135M-Instruct, which is downloaded on first use."""

import io
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
import transformers
from chats import ASKING, MODEL, TELLING, answer_from_memory
from twins import relative_error

import torch_tiers as tt
from torch_tiers._base.text import read_text
from torch_tiers.cli import main
from torch_tiers.cli.messages import in_flags
from torch_tiers.errors import option

QUESTION = "What is the capital of France?"
RUN = ["run", MODEL, "--format", "q4", "--max-new-tokens", "12"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return (status, *capsys.readouterr())

    return run


def test_the_main_job_streams_an_answer_within_its_budget(own_cache):
    arguments = [sys.executable, "-m", "torch_tiers", *RUN, "--ram", "112MiB", "--prompt", QUESTION]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    summary = r"[\d.]+ tokens/s, [\d.]+ a pass; "
    summary += r"peak memory ([\d.]+) MiB of 112 MiB, whole process ([\d.]+) MiB; "
    summary += r"([\d.]+) MiB read a token"
    peak, whole, read = map(float, re.search(summary, done.stdout).groups())
    assert 30 < peak <= 112 and read > 20 and whole > peak + 100
    assert done.stderr.startswith(f"Wrote {own_cache}") and done.stderr.count("\n") == 1


def test_a_chat_remembers_earlier_turns(command, monkeypatch):
    lines = f"{TELLING}\r\n{ASKING}\r\n".encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    status, out, err = command(
        "run", MODEL, "--format", "int8", "--max-new-tokens", 16, "--json", "-q"
    )
    first, second = map(json.loads, out.splitlines())
    assert (status, err) == (0, "") and first["tokens"] > 1
    assert second["text"] == answer_from_memory()


def pipe_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-8-sig"))))


def test_a_chat_that_outgrows_its_context_says_what_it_forgot(command, monkeypatch):
    # The template takes 30 tokens, and a turn over 20.
    pipe_in(monkeypatch, "Write a long story.\n" * 2)
    status, out, err = command(*RUN, "--context", 64)
    assert status == 0 and out.count("12 tokens (cut off by --max-new-tokens)") == 2
    assert err.count("forgot its oldest turn.") == 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [([], "model"), (["--max-new-tokens", 2], "max_new_tokens"), (["--context", 40], "context")],
)
def test_an_answer_says_what_stopped_it(flags, reason, command):
    assert json.loads(command(*RUN, "-p", QUESTION, "--json", *flags)[1])["stopped_by"] == reason


@pytest.mark.slow
def test_a_dash_takes_all_of_the_input_as_one_prompt(command, monkeypatch):
    pipe_in(monkeypatch, f"Be brief.\r\n{QUESTION}")
    piped = command(*RUN, "-q", "--prompt-file", "-")
    assert piped[1] and piped == command(*RUN, "-q", "--prompt", f"Be brief.\n{QUESTION}")


@pytest.mark.parametrize("arguments", [RUN, ["eval", MODEL, "--text", "-"]])
def test_empty_input_is_refused_before_loading(arguments, command, monkeypatch, own_cache):
    pipe_in(monkeypatch, "\n")
    status, _, err = command(*arguments)
    assert status == 1 and "The input is empty" in err and not list(own_cache.iterdir())


def test_a_prompt_past_the_models_own_limit_is_not_told_to_raise_the_context(command):
    status, _, err = command(*RUN, "-q", "-p", "word " * 8192)
    assert status == 1 and "holds 8192. The model takes no more" in err


def test_the_advice_on_clearing_works_for_an_offload_folder(command, tmp_path):
    folder = tmp_path / "my weights"
    err = command(*RUN, "-p", "Hi", "--offload-folder", folder)[2]
    assert "Removed 1 entry" in command(*shlex.split(err.split("with: torch-tiers ")[1]))[1]


def test_a_closed_pipe_ends_a_buffered_command_in_silence():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [sys.executable, "-m", "torch_tiers", "cache"],
        stdout=write,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": ""},
    )
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_output_survives_an_encoding_that_lacks_a_character(monkeypatch, tmp_path):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="cp1252"))
    assert main(["cache", "--offload-folder", str(tmp_path / "東京")]) == 0
    assert output.getvalue().rstrip().endswith(b"??")


def test_an_error_names_flags_in_place_of_its_options_and_changes_nothing_else(command):
    status, _, err = command(*RUN, "--prompt-file", "my format=2/x.txt")
    assert status == 1 and "my format=2/x.txt" in err
    error = tt.BudgetError(f"{option('kv_format', 'q4')} in a ram=1/b. Raise {option('ram')}.")
    for each in error, pickle.loads(pickle.dumps(error)):
        assert str(each) == each.args[0] == 'kv_format="q4" in a ram=1/b. Raise ram.'
        assert in_flags(each) == "--kv-format q4 in a ram=1/b. Raise --ram."


def test_convert_replaces_a_model_only_when_told_to(command, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    arguments = ["convert", MODEL, tmp_path, "--format", "q4"]
    status, _, err = command(*arguments)
    assert status == 1 and "--overwrite" in err and (tmp_path / "config.json").read_text() == "{}"
    assert command(*arguments, "--overwrite")[0] == 0
    assert tt.report(tt.from_pretrained(tmp_path)).format == "q4"


@pytest.mark.slow
def test_a_draft_model_does_not_change_the_answer(command):
    arguments = [*RUN, "--prompt", QUESTION, "--json", "--ram", "256MiB"]
    alone, drafted = (
        json.loads(command(*arguments, *more)[1]) for more in ([], ["--draft", MODEL])
    )
    assert "Paris" in alone["text"] and drafted["text"] == alone["text"]


@pytest.mark.slow
def test_a_drafts_prefixes_stay_within_the_budget():
    lines = "\n".join(f"{turn} " + "Tell me more of this. " * 50 for turn in range(16))
    flags = ["--ram", "256MiB", "--draft", MODEL, "--context", "512", "--max-new-tokens", "3"]
    arguments = [sys.executable, "-m", "torch_tiers", *map(str, RUN), *flags, "--json"]
    done = subprocess.run(arguments, input=lines, capture_output=True, text=True, check=True)
    last = json.loads(done.stdout.splitlines()[-1])
    assert last["peak_bytes"] <= last["ram_budget_bytes"] and "warning" not in done.stderr


@pytest.mark.slow
def test_an_adapter_answers_as_under_peft_and_must_fit_its_model(command, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(tt.from_pretrained(MODEL, format="q4"), settings).eval()
    model.save_pretrained(tmp_path)
    tokenizer, chat = tt.load_tokenizer(MODEL), [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    expected = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    arguments = [*RUN, "-p", QUESTION, "--json", "--adapter", tmp_path]
    assert "Paris" not in expected and json.loads(command(*arguments)[1])["text"] == expected

    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text().replace('"r": 8', '"r": 4'))
    status, out, err = command(*arguments)
    assert (status, out) == (1, "") and "does not fit this model" in err


@pytest.mark.slow
def test_ctrl_c_ends_a_run_cleanly():
    arguments = [
        sys.executable,
        "-u",
        "-m",
        "torch_tiers",
        *RUN[:4],
        "-q",
        "-p",
        "Write a long story.",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err.strip()) == (130, b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RUN, "-p", "Hi", "--ram", "16MiB"], r"at least \d+ MiB"),
        ([*RUN, "-p", "Hi", "--ram", "1,5GB"], "8GiB"),
        ([*RUN, "-p", "Hi", "--ram", "512"], "no unit"),
        ([*RUN, "-p", "Hi", "--format", "q3"], "q4_min"),
        ([*RUN, "-p", "Hi", "--ram", "100MiB", "--disk", "2MiB"], "disk"),
        ([*RUN, "-p", " "], "empty"),
        ([*RUN, "-p", "Hi", "--adapter", "/no/such/adapter"], "/no/such/adapter"),
        ([*RUN, "-p", "Hi", "--context", "4"], "context"),
        ([*RUN, "--prompt-file", "/no/such/file"], "/no/such/file"),
        ([*RUN, "--max-new-tokens", "0"], "whole number"),
        (["run", "/no/such/model", "-p", "Hi"], "/no/such/model"),
        (["run", "https://example.org/org/model/tree/main", "-p", "Hi"], "address.* as org/model,"),
        (["convert", MODEL, "/dev/null/below", "--format", "q4"], "/dev/null"),
        (["cache", "clear", "nothing"], "matches"),
        ([], "COMMAND"),
        ([*RUN, "-p", "Hi", "--ram", "16MiB"], "--ram 16MiB .* Raise --ram or lower --context"),
        ([*RUN, "-p", "Hi", "--seed", 2**64], "--seed"),
        ([*RUN, "-p", "Hi", "--top-p", 1.5], "--top-p: '1.5' is not a number from 0 to 1"),
        ([*RUN, "-p", "Hi", "--temperature", "nan"], "--temperature"),
        (["serve", MODEL, "--port", 70000], "--port"),
        (["serve", MODEL, "--api-key", ""], "--api-key must be"),
        ([*RUN, "-p", "caf\udce9"], "not UTF-8"),
        ([*RUN, "Hello"], r'--prompt "TEXT".*torch-tiers run --help'),
        (["plan", MODEL, "--rom", "1GB"], r"--rom 1GB \(see torch-tiers plan --help"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, command, own_cache):
    status, out, err = command(*arguments)
    assert status in (1, 2) and out == ""
    assert err.count("\n") == 1 and re.search(message, err)
    assert not list(own_cache.iterdir())


def test_too_little_disk_is_found_before_writing(command, own_cache, monkeypatch):
    usage = namedtuple("usage", "total used free")(2**30, 2**30, 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    status, _, err = command(*RUN, "-p", "Hi")
    assert status == 1 and "too little disk space" in err and not list(own_cache.iterdir())


def test_the_cache_lists_and_clears(command):
    tt.from_pretrained(MODEL, format="q4")
    (entry,) = json.loads(command("cache", "--json")[1])
    assert (entry["source"], entry["format"]) == (MODEL, "q4")
    assert MODEL in command("cache")[1]
    assert "Removed 1 entry" in command("cache", "clear", "135m")[1]
    assert json.loads(command("cache", "list", "--json")[1]) == []


def test_convert_packs_and_unpacks_with_the_tokenizer(command, tmp_path, own_cache):
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    assert command("convert", MODEL, packed, "--format", "int8")[0] == 0
    assert command("convert", packed, plain, "--format", "bf16")[0] == 0
    assert not list(own_cache.iterdir())
    ids = transformers.AutoTokenizer.from_pretrained(plain)(QUESTION, return_tensors="pt").input_ids
    ours = tt.from_pretrained(packed, dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(plain)
    assert (
        theirs.dtype == torch.bfloat16 and theirs.lm_head.weight is theirs.model.embed_tokens.weight
    )
    torch.testing.assert_close(
        ours.lm_head.weight.bfloat16().dequantize(), theirs.lm_head.weight.data
    )
    with torch.no_grad():
        assert relative_error(ours(ids).logits, theirs.float()(ids).logits) < 0.1


def test_plan_estimates_decoding_once_the_machine_is_measured(command):
    arguments = ["plan", MODEL, "--format", "q4", "--ram", "128MiB", "--context", 64]
    assert "detect --measure" in command(*arguments)[1]
    machine = json.loads(command("detect", "--measure", "--json")[1])
    plan = json.loads(command(*arguments, "--json")[1])
    assert plan["disk_bytes_per_s"] == machine["bandwidth"]["disk_bytes_per_s"]
    assert 0 < plan["tokens_per_s"] <= plan["disk_bytes_per_s"] / plan["disk_bytes"] * 1.001
    assert machine["cpu_name"] in command("detect")[1]
    status, out, err = command(*arguments, "--ram", "8MiB")
    assert status == 1 and "Least RAM" in out and "at least" in err


def test_the_least_budget_that_a_plan_shows_fits(command):
    for context in 100, 300, 500:
        arguments = ["plan", MODEL, "--format", "q4", "--context", context]
        least = re.search(r"Least RAM +(.+)", command(*arguments)[1])[1]
        assert command(*arguments, "--ram", least)[0] == 0


def test_a_model_that_takes_no_text_gets_one_line(command, tmp_path):
    sizes = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=32, decoder_ffn_dim=32)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    status, out, err = command("run", tmp_path, "-q", "-p", "Hi")
    assert (status, out) == (1, "") and "takes input_features and not text" in err


@pytest.mark.parametrize("name", ["detect", "plan", "run", "serve", "convert", "eval", "cache"])
def test_help_has_examples(name, command):
    status, out, _ = command(name, "--help")
    assert status == 0 and f"examples:\n  torch-tiers {name}" in out and "--json" in out


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_read_the_same_however_they_are_saved(encoding, newline, tmp_path):
    text = "Où est\nla 東京 gare?\n"
    (tmp_path / "a").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("text", ["Why is\0 the sky blue", "Hi\0!", "Hello\0", "Hello \0"])
def test_a_zero_byte_does_not_make_utf8_read_as_utf16(text, tmp_path):
    (tmp_path / "a").write_text(text)
    assert read_text(tmp_path / "a") == text


@pytest.mark.slow
def test_only_a_random_seed_gives_another_answer(command):
    def answers(*flags):
        run = [*RUN, "-p", "Invent a name for a dragon.", "--temperature", 2, "--quiet", *flags]
        return {command(*run)[1] for _ in range(2)}

    assert len(answers()) == 1 and len(answers("--seed", "random")) == 2
    assert "random" in command("run", "--help")[1]


ESCAPES = "a\x1b]0;owned\x07\x9b2J\rb"
SPELLED = r"a\x1b]0;owned\x07\x9b2J\rb"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_escapes_in_an_answer_reach_a_pipe_but_not_a_terminal(command, monkeypatch, is_terminal):
    monkeypatch.setattr("torch_tiers.chat.detokenizer.Detokenizer.add", lambda *_: ESCAPES)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    shown = command(*RUN, "-p", "Hi", "--quiet", "--max-new-tokens", 2)[1].strip()
    assert shown == 2 * (SPELLED if is_terminal else ESCAPES)


def test_escapes_in_the_names_of_folders_and_parameters_are_spelled_out(command, tmp_path):
    (tmp_path / ESCAPES).mkdir()
    assert SPELLED in command("plan", tmp_path / ESCAPES)[2]
    assert SPELLED in command("cache", "list", "name", ESCAPES)[2]
    net = torch.nn.ModuleDict({ESCAPES: torch.nn.Linear(64, 64)})
    tt.quantize(net, "q4")[ESCAPES].weight.sin()
    assert SPELLED in str(tt.report(net))


def test_a_file_that_is_not_unicode_is_named(tmp_path):
    (tmp_path / "old.txt").write_bytes("Où".encode("latin-1"))
    with pytest.raises(tt.StorageError, match=r"old\.txt.*UTF-8"):
        read_text(tmp_path / "old.txt")
