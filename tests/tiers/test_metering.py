"""The report's peak and the warning's amounts, against the kernel's own high-water mark."""

import copy
import re
import sys

import pytest
import torch
from scenarios import scenario
from twins import mlp, to_disk

import torch_tiers as tt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="resets the peak through /proc")

# One process serves all the cases, since its imports take longer than they do.
CASES = """
import gc, re, threading, time, transformers
from torch_tiers.memory.heap import trim_heap
found, MiB = {}, 2**20

class Spike(torch.nn.Module):
    def forward(self, x):
        scores = torch.ones(96 * MiB // 4)
        time.sleep(0.05)
        return x * scores[-1]

def load(name, ram, *middle, **options):
    global net, start, budget
    net, budget = None, ram / MiB
    gc.collect(), trim_heap()
    start = hardware.restart_peak()
    if name == "llama":
        net = tt.from_pretrained(folder, format="fp32", ram=ram, progress=False, **options)
        return
    with torch.device("meta"):
        net = mlp(width=1024, layers=12)
    tt.load(net, folder + "/mlp", ram=ram, example=torch.randn(1, 1024))
    for part in middle:
        net.insert(11, part)

def measure(name, work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    said = [str(each.message) for each in caught if each.category is tt.TiersWarning]
    found[name] = dict(said=said, rise=added(), peak=tt.report(net).peak_bytes / MiB, budget=budget)

def least(context):
    return tt.plan(folder, format="fp32", context=context).least_ram_bytes

def advised(name):
    return int(re.search(r"Raise ram to (\\d+) MiB", found[name]["said"][0])[1]) * MiB

def twice():
    for _ in range(2):
        net(torch.randn(64, 1024))

def generate(rows, tokens, **options):
    ids = torch.ones(rows, 4, dtype=torch.long)
    options |= dict(max_new_tokens=tokens, min_new_tokens=tokens, attention_mask=ids)
    net.generate(ids, **options)

tt.save(mlp(width=1024, layers=12), folder + "/mlp")
sizes = dict(hidden_size=128, intermediate_size=2048, num_hidden_layers=6, num_attention_heads=2)
config = transformers.LlamaConfig(vocab_size=32000, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(folder)
load("llama", 1024 * MiB, context=16)
generate(1, 2), generate(16, 2)  # Imports the libraries.

load("mlp", 160 * MiB, Spike())
measure("spike that fits", twice)
load("mlp", 32 * MiB, Spike())
measure("spike", twice)

load("mlp", 32 * MiB, Spike())
torch.ones(300 * MiB // 4)
measure("spike under an older peak", twice)

def keep_logits():
    generate(16, 56, output_logits=True, return_dict_in_generate=True)

load("llama", least(16), context=16)
measure("long answer", keep_logits)
load("llama", advised("long answer"), context=16)
measure("long answer, as advised", keep_logits)

load("llama", least(16), context=16)
with torch.enable_grad():
    measure("graph", lambda: net(torch.ones(1, 512, dtype=torch.long), logits_to_keep=1))

def take(*_):
    if not taken:
        thread = threading.Thread(target=lambda: taken.append(bytearray(b"1") * (200 * MiB)))
        thread.start(), thread.join()

load("llama", least(16) + 40 * MiB, context=16, optimize=False)
planned, taken = resident(), []
net.model.layers[3].register_forward_hook(take)
measure("thread", lambda: generate(1, 6))
found["thread"]["regained"] = resident() / planned
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return scenario(f"folder = {str(tmp_path_factory.mktemp('model'))!r}{CASES}")


def excess_of(case):
    (warning,) = case["said"]
    return float(re.search(r"is passed by ([\d.]+) MiB", warning)[1])


@pytest.mark.parametrize("name", ["spike that fits", "spike", "long answer", "graph"])
def test_the_reported_peak_is_within_a_tenth_of_the_kernels(found, name):
    assert found[name]["peak"] == pytest.approx(found[name]["rise"], rel=0.1)


def test_a_peak_is_found_although_the_process_has_had_a_higher_one(found):
    hidden = found["spike under an older peak"]
    assert hidden["rise"] > 300
    assert hidden["peak"] == pytest.approx(found["spike"]["rise"], rel=0.1)
    assert excess_of(hidden) == pytest.approx(found["spike"]["rise"] - 32, rel=0.15)


@pytest.mark.parametrize("name", ["spike", "long answer", "graph"])
def test_one_warning_names_the_whole_excess(found, name):
    rise, budget = found[name]["rise"], found[name]["budget"]
    assert rise > 1.4 * budget
    assert excess_of(found[name]) == pytest.approx(rise - budget, abs=rise / 10)


def test_work_within_the_budget_gets_no_warning(found):
    assert not found["spike that fits"]["said"]


def test_the_budget_that_the_warning_advises_is_enough(found):
    advised = int(re.search(r"Raise ram to (\d+) MiB", found["long answer"]["said"][0])[1])
    assert not found["long answer, as advised"]["said"]
    assert 0.75 * advised < found["long answer, as advised"]["rise"] <= advised


def test_a_pass_that_keeps_a_graph_is_told_of_no_grad(found):
    assert re.search(r"no_grad.*training=True", found["graph"]["said"][0])


def test_weights_come_back_after_another_thread_has_taken_memory(found):
    assert found["thread"]["regained"] > 0.8 and not found["thread"]["said"]


def test_a_report_is_a_snapshot():
    net = to_disk(tt.quantize(mlp(), "q4"))
    step = tt.training_step(net, torch.optim.SGD([net[0].bias], lr=0.1), pool=False)(
        lambda x: net(x).sum() + net[0].weight.exp().sum()
    )
    step(torch.ones(1, 128))
    old = tt.report(net)
    as_it_was = copy.deepcopy(old.to_dict())
    step(torch.ones(1, 128))
    new = tt.report(net)
    assert new.notes != old.notes and new.fallbacks != old.fallbacks
    assert new.bytes_read > old.bytes_read and old.to_dict() == as_it_was
