"""A user's jobs on Windows, in the folder that run_under_wine.py lays out."""

import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
import torch
from run_under_wine import DEMO

import torch_tiers as tt
from torch_tiers import cli, kernels

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="run by `make test-windows`")

WORK = Path(__file__).parents[2]
MODEL = WORK / "modèle"
QUESTION = "What is the capital of France?"


@pytest.fixture(autouse=True)
def one_conversion(monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(WORK / "cache à part"))


def test_the_demo_streams_within_its_budget_and_says_what_it_says_on_linux():
    command = [sys.executable, "-m", "torch_tiers", "run", MODEL, *DEMO]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0 and b"warning" not in done.stderr.lower(), done.stderr
    found, linux = json.loads(done.stdout), json.loads((WORK / "linux.json").read_bytes())
    print(found)
    assert (found["text"], found["tokens"]) == (linux["text"], linux["tokens"])
    assert 0 < found["peak_bytes"] <= found["ram_budget_bytes"]
    assert found["bytes_read_per_token"] > 0


def test_a_lora_step_on_streamed_weights_learns_and_is_saved_over_itself(tmp_path):
    import peft

    inputs = tt.load_tokenizer(MODEL)(QUESTION + " Paris.", return_tensors="pt")
    model = tt.from_pretrained(MODEL, format="q4", ram="256MiB", context=16, training=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    @tt.training_step(model, tt.AdamW(model.parameters(), lr=1e-3))
    def step(batch):
        return model(**batch, labels=batch["input_ids"]).loss

    losses = []
    for _ in range(2):
        losses.append(float(step(inputs)))
        model.save_pretrained(tmp_path / "adapter")
    report = tt.report(model)
    print(losses, report)
    assert losses[1] < losses[0] and report.bytes_read
    assert kernels.kernel_name() not in ("reference", "scalar")
    saved = peft.load_peft_weights(str(tmp_path / "adapter"))
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(model))


def test_a_saved_model_becomes_a_gguf_file_that_answers(tmp_path, capsys):
    packed, file = str(tmp_path / "packed"), str(tmp_path / "modèle.gguf")
    tt.from_pretrained(MODEL, format="q4", ram="112MiB", context=64).save_pretrained(packed)
    assert cli.main(["convert", packed, file]) == 0
    capsys.readouterr()
    assert cli.main(["run", file, "--max-new-tokens", "12", "--json", "--prompt", QUESTION]) == 0
    assert "Paris" in json.loads(capsys.readouterr().out)["text"]


def test_the_server_answers_and_stops_at_ctrl_break(monkeypatch):
    reading, writing = os.pipe()
    answers = []

    def ask():
        with os.fdopen(reading) as lines:
            url = json.loads(lines.readline())["url"]
            try:
                messages = [{"role": "user", "content": QUESTION}]
                body = {"model": "smol", "messages": messages, "max_tokens": 12, "temperature": 0}
                headers = {"content-type": "application/json"}
                request = urllib.request.Request(
                    f"{url}/chat/completions", json.dumps(body).encode(), headers
                )
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                answers.append(json.load(direct.open(request))["choices"][0]["message"]["content"])
            finally:
                signal.raise_signal(signal.SIGBREAK)
                lines.read()

    (client := threading.Thread(target=ask)).start()
    flags = "--format", "q4", "--port", "0", "--name", "smol", "--context", "128", "--json"
    with os.fdopen(writing, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        code = cli.main(["serve", str(MODEL), *flags])
    client.join()
    assert code == 0 and "Paris" in answers[0]


HOLDER = """
import sys, torch
from torch_tiers.storage import CacheEntry, Scratch, staged_folder
folder = sys.argv[1]
extent = Scratch(folder).allocate(1 << 20)
with CacheEntry(folder, {"source": "a"}).lock(), staged_folder(folder, "config") as new:
    (new / "config").write_bytes(b"new")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_process_keeps_no_lock_and_its_leftovers_are_swept(tmp_path):
    from torch_tiers.storage import CacheEntry, sweep

    (tmp_path / "config").write_bytes(b"old")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        assert holder.stdout.readline()
        alive = set(tmp_path.iterdir())
        sweep(tmp_path)
        assert set(tmp_path.iterdir()) == alive and len(alive) >= 4
        holder.kill()
    with CacheEntry(tmp_path, {"source": "a"}).lock():
        pass
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"config": b"old"}
