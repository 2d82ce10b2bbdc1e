"""Training speed and peak memory, beside the peers. Each job runs in a process of its own.

python benchmarks/training.py lora lora-bitsandbytes --steps 2
python benchmarks/training.py lora --steps 20 --held-out 2
python benchmarks/training.py lora --tokens 2048 --ram 1GiB --steps 2
python benchmarks/training.py full full-in-memory --steps 5
"""

from __future__ import annotations

import argparse
import importlib
import json
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from harness import unbind
from safetensors import safe_open

import torch_tiers as tt
from torch_tiers import hardware

MiB = 1 << 20
JOBS = ("lora", "lora-bitsandbytes", "lora-in-memory", "full", "full-in-memory")
MODELS = {
    "lora": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "full": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
BUDGETS = {"lora": "384MiB", "full": "1GiB"}


def load(job: str, name: str, arguments: argparse.Namespace) -> Any:
    if job in BUDGETS:
        format, ram = "q4" if job == "lora" else "fp32", arguments.ram or BUDGETS[job]
        return tt.from_pretrained(
            name, format=format, ram=ram, context=arguments.tokens, training=True
        )
    half = torch.bfloat16 if torch.bfloat16 in hardware.fast_half_dtypes() else torch.float32
    options: dict[str, Any] = {"dtype": torch.float32 if job == "full-in-memory" else half}
    if job == "lora-bitsandbytes":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=half
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if not arguments.peers_keep_activations:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = False
    return model.train()


def run(job: str, arguments: argparse.Namespace) -> dict[str, Any]:
    kind = job.partition("-")[0]
    name = arguments.model or MODELS[kind]
    text = "\n".join(pydoc_data.topics.topics.values())
    text = arguments.text.read_text() if arguments.text else text
    count = (arguments.steps + arguments.held_out) * arguments.tokens
    ids = transformers.AutoTokenizer.from_pretrained(name)(text[: 12 * count], verbose=False)
    batches = torch.tensor(ids.input_ids[:count]).view(-1, 1, arguments.tokens)
    batches, held_out = batches[: arguments.steps], batches[arguments.steps :]
    # A budget leaves out imported libraries, and these are imported on first use.
    transformers.AutoModelForCausalLM._model_mapping[
        type(transformers.AutoConfig.from_pretrained(name))
    ]
    importlib.import_module("bitsandbytes")  # By peft, over any base.
    before_bytes = hardware.resident_bytes()

    model = load(job, name, arguments)
    torch.manual_seed(0)
    if kind == "lora":
        config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rate = 1e-3 if kind == "lora" else 1e-5
    if job == "full":
        optimizer: Any = tt.AdamW(weights, lr=rate)
    else:
        optimizer = torch.optim.AdamW(weights, lr=rate, fused=True)
    losses, seconds, cpu_seconds, written = [], [], [], []
    first_loss = held_out_loss(model, held_out) if arguments.held_out else None
    for batch in batches:
        started, cpu_started = time.perf_counter(), time.process_time()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        cpu_seconds.append(time.process_time() - cpu_started)
        print(f"{job}: {seconds[-1]:.1f} s, {cpu_seconds[-1]:.1f} s of CPU", file=sys.stderr)
        losses.append(round(loss.item(), 3))
        written.append(written_bytes())
    result = {
        "job": job,
        "tokens_per_second": round(arguments.tokens / statistics.median(seconds[1:] or seconds), 1),
        "added_MiB": (hardware.peak_resident_bytes() - before_bytes) // MiB,
        "written_MiB_a_step": (written[-1] - written[-2]) // MiB if len(written) > 1 else None,
        "cpu_seconds_a_step": round(statistics.median(cpu_seconds[1:] or cpu_seconds), 1),
        "losses": losses,
    }
    if arguments.held_out:
        result["held_out_loss"] = [first_loss, held_out_loss(model, held_out)]
    if kind == "full" and arguments.keep:
        model.save_pretrained(arguments.keep / job)
    return result


def held_out_loss(model: Any, batches: torch.Tensor) -> float:
    with torch.no_grad():
        losses = [model(input_ids=b, labels=b, use_cache=False).loss.item() for b in batches]
    return round(statistics.mean(losses), 3)


def written_bytes() -> int:
    path = Path("/proc/self/io")
    lines = path.read_text().splitlines() if path.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("wchar"))


def difference(folder: Path) -> dict[str, float]:
    """Between the weights that the two ways of training every weight arrive at."""
    files = [folder / job / "model.safetensors" for job in ("full", "full-in-memory")]
    largest = squared = norm = 0.0
    with safe_open(files[0], "pt") as ours, safe_open(files[1], "pt") as theirs:
        for name in theirs.keys():  # noqa: SIM118
            expected = theirs.get_tensor(name)
            gap = ours.get_tensor(name) - expected
            largest = max(largest, gap.abs().max().item())
            squared, norm = squared + gap.norm().item() ** 2, norm + expected.norm().item() ** 2
    return {"largest_difference": largest, "relative_difference": (squared / norm) ** 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--model")
    parser.add_argument("--ram")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--held-out", type=int, default=0, help="batches to judge the loss on")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--keep", type=Path, help="a folder for the fully trained models")
    parser.add_argument("--peers-keep-activations", action="store_true", help="as is fastest")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(run(arguments.only, arguments)))
        return
    compares = {"full", "full-in-memory"} <= set(arguments.jobs)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        speeds = {}
        for job in arguments.jobs:
            keep = ["--keep", str(folder)] if compares else []
            command = [sys.executable, *sys.argv, *keep, "--only", job]
            line = subprocess.check_output(command, text=True, preexec_fn=unbind).splitlines()[-1]
            print(line, flush=True)
            speeds[job] = json.loads(line)["tokens_per_second"]
        for job, speed in speeds.items():
            if (ours := job.partition("-")[0]) != job and ours in speeds:
                print(json.dumps({f"{ours} over {job}": round(speeds[ours] / speed, 2)}))
        if compares:
            print(json.dumps(difference(folder)))


if __name__ == "__main__":
    main()
