"""Long use leaves memory, files and threads flat. Each test has a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from twins import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SETUP = """
import gc, json, os, warnings, peft, psutil, torch, torch_tiers as tt
from torch_tiers.memory.heap import trim_heap
warnings.simplefilter("error", tt.TiersWarning)
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
def ids(count): return torch.randint(100, 40_000, (1, count))
def state():
    gc.collect(), tt.empty_cache(), trim_heap()
    me = psutil.Process()
    links = [f"/proc/self/fd/{n}" for n in os.listdir("/proc/self/fd")]
    opened = map(os.stat, filter(os.path.isfile, links))
    scratch = sum(file.st_blocks for file in opened if not file.st_nlink)
    files = os.listdir(os.environ["TORCH_TIERS_CACHE"])
    return [me.memory_info().rss / 2**20, me.num_fds(), me.num_threads(), scratch, len(files)]
def repeat(work, count):
    for _ in range(count // 5): work()
    before = state()
    for _ in range(count - count // 5): work()
    print(json.dumps([before, state()]))
"""


def assert_flat(code):
    before, after = json.loads(run_python(SETUP + code, timeout=1800))
    assert after[0] - before[0] < 8 and all(
        b <= a for a, b in zip(before[1:], after[1:], strict=True)
    )


def test_two_thousand_tokens():
    assert_flat("""
model = tt.from_pretrained(NAME, format="q4", ram="128MiB", context=128)
def answer():
    model.generate(ids(int(torch.randint(5, 60, ()))), max_new_tokens=40, min_new_tokens=40)
repeat(answer, 50)
""")


def test_two_hundred_training_steps():
    assert_flat("""
model = tt.from_pretrained(NAME, format="q4", ram="256MiB", context=32, training=True)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
optimizer = tt.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
step = tt.training_step(model, optimizer)(lambda batch: model(batch, labels=batch).loss)
repeat(lambda: step(ids(32)), 200)
""")


def test_fifty_rounds_of_load_and_delete():
    assert_flat("""
def load():
    model = tt.from_pretrained(NAME, format="q4", ram="128MiB", context=64)
    model.generate(ids(9), max_new_tokens=2)
repeat(load, 50)
""")


def test_generating_far_past_the_context_gives_up_weights_and_then_spills():
    code = """
model = tt.from_pretrained(NAME, format="q4", ram="112MiB", context=32, dtype="float32")
seen, cache = [], None
with torch.no_grad():
    for _ in range(100):
        cache = model(ids(32), past_key_values=cache, logits_to_keep=1).past_key_values
        report = tt.report(model)
        sizes = report.ram_bytes, report.bytes_written, report.peak_bytes
        seen.append([nbytes / 2**20 for nbytes in sizes])
print(json.dumps(seen))
"""
    resident, written, peaks = zip(*json.loads(run_python(SETUP + code, timeout=1800)), strict=True)
    assert resident[0] > 20 and written[-1] > 50 and peaks[-1] <= 112
    assert all(held < 1 for held, spilled in zip(resident, written, strict=True) if spilled)


def test_ten_times_the_layers_hold_the_same_budget():
    script = Path(__file__).parents[1] / "benchmarks" / "depth.py"
    rows = json.loads(subprocess.check_output([sys.executable, script, "--json"]))["rows"]
    assert [row["ours"] <= 512 for row in rows if "Peak" in row["name"]] == [True, True]
