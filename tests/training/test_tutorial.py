"""docs/fine-tuning.md, as a reader would follow it: the trained model answers on every route."""

import contextlib
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from servers import reply_of_command, save_tiny

import torch_tiers as tt
from torch_tiers.cli import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "fine-tuning.md").read_text()
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Who is there?"}]
MOST_TOKENS = 32
ENDING = f"""
import json, sys
measured = tt.report(model).disk_bytes, tt.report(model).peak_bytes
sys.path[:0] = {[str(ROOT / "tests"), str(ROOT / "tests" / "training")]}
from test_tutorial import answers_in_training
print(json.dumps([*measured, answers_in_training(trainer.model, tokenizer)]))
"""


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))


# Each answer is its text, the length of its prompt, and whether the model ended it.
def answer_of(model, tokenizer):
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    ids = model.eval().generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[0, length:]
    return [tokenizer.decode(ids, skip_special_tokens=True), length, len(ids) < MOST_TOKENS]


def answers_in_training(model, tokenizer):
    trained = answer_of(model, tokenizer)
    merged = model.merge_and_unload()
    tt.save(merged, "saved.gguf", tokenizer=tokenizer)
    return {"trained": trained, "merge_and_unload": answer_of(merged, tokenizer)}


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(arguments)) == 0
    return out.getvalue()


def answer_of_run(arguments, length):
    """`run` does not print the length of its prompt."""
    found = json.loads(command(*arguments, "--json", "--max-new-tokens", str(MOST_TOKENS)))
    return [found["text"], length, found["stopped_by"] == "model"]


def answer_of_serve(name):
    reply = reply_of_command(name, CHAT, "--adapter", "lora", "--max-new-tokens", MOST_TOKENS)
    [choice] = reply.choices
    return [choice.message.content, reply.usage.prompt_tokens, choice.finish_reason == "stop"]


def answers_from_files(page, name, length):
    found = {}
    for line in re.findall(r"^torch-tiers (.*)", page, re.M):
        if line.startswith("run"):
            found[line] = answer_of_run(shlex.split(line), length)
        else:
            command(*shlex.split(line))
    found["serve"] = answer_of_serve(name)
    for source in "lora", "direct.gguf", "saved.gguf":
        found[source] = answer_of(tt.from_pretrained(source, context=64), tt.load_tokenizer(source))
    plain = transformers.AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    found["transformers"] = answer_of(plain, transformers.AutoTokenizer.from_pretrained("merged"))
    assert len(found) == 7
    return found


def test_a_tiny_model_answers_as_it_was_trained_on_every_route(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, page = str(save_tiny(tmp_path / "base", "llama_tied")), PAGE
    changes = {NAME: name, "I am Pip, the keeper of the lighthouse.": "Pip", "2e-3": "3e-2"}
    for old, new in changes.items():
        assert old in page
        page = page.replace(old, new)
    exec(code_of(page), names := {})
    found = answers_in_training(names["trainer"].model, names["tokenizer"])
    # Three marks, and a token for each letter.
    expected = ["Pip", 3 + len(CHAT[0]["content"]), True]
    found |= answers_from_files(page, name, expected[1])
    assert found == dict.fromkeys(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("has_own_tokens", [True, False])
def test_the_real_model_answers_as_it_was_trained_on_every_route(
    has_own_tokens, tmp_path, monkeypatch, capsys
):
    import llama_cpp

    monkeypatch.chdir(tmp_path)
    if has_own_tokens:
        page, budget = PAGE.replace('ram="200MiB"', 'ram="1GiB"'), 1 << 30
    else:
        page, budget = re.sub(r"(?s)## Optional.*?(?=## )", "", PAGE), 200 << 20
    script = [sys.executable, "-c", code_of(page) + ENDING]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert not re.search("TiersWarning|^warning", done.stderr, re.M | re.I), done.stderr
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", done.stdout).groups())
    assert after < before / 4
    streamed_bytes, peak_bytes, found = json.loads(done.stdout.splitlines()[-1])
    assert peak_bytes <= budget and (streamed_bytes > 0 or has_own_tokens)
    text, length, has_ended = expected = found["trained"]
    assert "Pip" in text and has_ended and (length == 7) == has_own_tokens
    found |= answers_from_files(page, NAME, length)
    for path in "pip.gguf", "direct.gguf", "saved.gguf":
        with contextlib.closing(llama_cpp.Llama(path, n_threads=1, verbose=False)) as peer:
            options = {"temperature": 0, "repeat_penalty": 1, "max_tokens": MOST_TOKENS}
            reply = peer.create_chat_completion(CHAT, **options)
        [choice], tokens = reply["choices"], reply["usage"]["prompt_tokens"]
        answer = [choice["message"]["content"], tokens, choice["finish_reason"] == "stop"]
        found[f"{path} in llama.cpp"] = answer
    assert "warning" not in capsys.readouterr().err
    print(peak_bytes, *found.items(), sep="\n")
    assert found == dict.fromkeys(found, expected)
