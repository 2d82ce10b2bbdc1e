"""Peak memory of whole training runs, each measured in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from tuning_subjects import save_llama

import torch_tiers as tt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BUDGET_MIB = 256
IN_CI = "large adapters"
START = f"""
import re, sys, warnings
import torch, transformers
import torch_tiers as tt
from torch_tiers.integrations.huggingface.trainer import Trainer
from tuning_subjects import TOKENS, plain, take_steps, with_lora

def mebibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

def load(folder, format):
    ram = "{BUDGET_MIB}MiB"
    return tt.from_pretrained(folder, format=format, ram=ram, context=24, training=True)

warnings.simplefilter("error", tt.TiersWarning)
tiny, source, output = sys.argv[1:]
with_lora(plain(tiny))  # A budget leaves out the libraries that this imports.
before, peaks = mebibytes("VmRSS"), []
"""
RUNS = {
    "every weight, saved and resumed": """
for _ in range(2):
    model = load(source, "fp32")
    optimizer = tt.AdamW(model.parameters(), max_grad_norm=1.0)
    if source == output:
        optimizer.load(output)
    take_steps(model, optimizer, TOKENS[:2, None])
    model.save_pretrained(output)
    optimizer.save(output)
    source = output
    peaks.append(tt.report(model).peak_bytes)
    del model, optimizer
""",
    "every weight, with int8 moments, in backward": """
model = load(source, "fp32")
optimizer = tt.AdamW(model.parameters(), state_format="int8")
make = tt.training_step(model, optimizer, update_in_backward=True, pool=False)
step = make(lambda ids: model(input_ids=ids, labels=ids))
for ids in TOKENS[:2, None]:
    step(ids)
optimizer.save(output)
optimizer.load(output)
peaks.append(tt.report(model).peak_bytes)
""",
    **{
        f"every matrix, by {name}": f"""
model = load(source, "fp32")
optimizer = torch.optim.{name}([p for p in model.parameters() if p.ndim == 2], {options})
step = tt.training_step(model, optimizer, max_grad_norm=1.0, autocast=False)(
    lambda ids: model(input_ids=ids, labels=ids)
)
for ids in TOKENS[:2, None]:
    step(ids)
peaks.append(tt.report(model).peak_bytes)
"""
        for name, options in (("SGD", "momentum=0.9"), ("Adafactor", ""), ("Muon", "ns_steps=1"))
    },
    "every weight, by a resumed Trainer": """
model = load(source, "fp32")
for steps in (1, 2):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(output, max_steps=steps, **options)
    data = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=steps > 1)
peaks.append(tt.report(model).peak_bytes)
""",
    "large adapters": """
model = with_lora(load(source, "fp32"), r=32, target_modules="all-linear")
take_steps(model, tt.AdamW(model.parameters()), TOKENS[:3, None])
peaks.append(tt.report(model).peak_bytes)
""",
}
LONG_RUN = """
options = {"format": "q4", "context": 4096, "num_hidden_layers": 2, "dtype": "bfloat16"}
model = with_lora(tt.from_pretrained(source, ram="256MiB", training=True, **options))
take_steps(model, tt.AdamW(model.parameters()), torch.randint(256, (2, 1, 4096)))
assert tt.report(model).notes["pieces"]["LlamaMLP"] == "cut"
peaks.append(tt.report(model).peak_bytes)
"""


@pytest.fixture(scope="module")
def large_lm(tmp_path_factory):
    """320 MiB of weights, and four times that in training."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8}
    return save_llama(tmp_path_factory.mktemp("large_lm"), **sizes)


def peaks_of(run, *folders):
    """In MiB: the rise of the process's memory, and what the report gives."""
    script = f"{START}{run}print(mebibytes('VmHWM') - before, max(peaks) / 2**20)"
    command = [sys.executable, "-c", script, *folders]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return map(float, done.stdout.split()[-2:])


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[] if run == IN_CI else pytest.mark.slow) for run in RUNS]
)
def test_training_stays_within_the_budget(tiny_lm, large_lm, tmp_path, run):
    if "Muon" in run and not {"avx512_bf16", "amx_bf16", "bf16"} & {*tt.detect().cpu_features}:
        pytest.skip("torch's Muon multiplies in bfloat16, which takes this CPU over ten minutes")
    rise, reported = peaks_of(RUNS[run], tiny_lm, large_lm, tmp_path)
    assert 0 < rise <= BUDGET_MIB
    assert reported == pytest.approx(rise, rel=0.1)


@pytest.mark.slow
def test_a_long_sequence_stays_within_the_budget(tiny_lm, large_lm, tmp_path):
    rise, _ = peaks_of(LONG_RUN, tiny_lm, large_lm, tmp_path)
    assert 0 < rise <= BUDGET_MIB
