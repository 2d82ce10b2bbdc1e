"""Training every weight with int8 moments. Each side runs in a process of its own.

python benchmarks/every_weight.py speed
python benchmarks/every_weight.py loss --tokens 32

`speed` sets a budget beside torch's fused AdamW in memory, and counts the bytes written. `loss`
compares the held-out loss after training with int8 and with fp32 moments.
"""

import argparse
import pydoc_data.topics
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from harness import Row, added_mib, run_side, serve_side, show

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.units import parse_size

MODELS = {
    "speed": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "loss": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
HELD_OUT = 8, 128


def text_ids(name, count):
    text = "\n".join(pydoc_data.topics.topics.values())[: 12 * count]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(ids[:count])


def make_step(model, optimizer, **options):
    @tt.training_step(model, optimizer, autocast=False, **options)
    def step(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    return step


def in_memory(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()


def written_bytes():
    """All that the process has handed to the system to be written."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@torch.inference_mode(False)
def speed(name, tokens, steps, ram=None, state_format=None, in_backward=False):
    batches = text_ids(name, steps * tokens).view(steps, 1, tokens)
    # A budget leaves out imported libraries, and this imports the model's.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]
    start_bytes = hardware.resident_bytes()
    if ram is None:
        model = in_memory(name)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    else:
        model = tt.from_pretrained(name, format="fp32", ram=ram, context=tokens, training=True)
        optimizer = tt.AdamW(model.parameters(), lr=1e-5, state_format=state_format)
    step, seconds = make_step(model, optimizer, update_in_backward=in_backward), []
    for ids in batches:
        started, cpu_started, written = time.perf_counter(), time.process_time(), written_bytes()
        loss = step(ids)
        seconds.append(time.perf_counter() - started)
        cpu_seconds = time.process_time() - cpu_started
        print(f"loss {loss:.4f}, {seconds[-1]:.1f} s, {cpu_seconds:.1f} s of CPU", file=sys.stderr)
    return {
        "speed": tokens / statistics.median(seconds[1:]),
        "written": (written_bytes() - written) / model.num_parameters(),
        "added": added_mib(start_bytes),
    }


@torch.inference_mode(False)
def loss(name, tokens, steps, **options):
    ids = text_ids(name, steps * tokens + HELD_OUT[0] * HELD_OUT[1])
    batches, held_out = ids[: steps * tokens].view(steps, 1, tokens), ids[steps * tokens :]
    model = in_memory(name)

    @torch.no_grad()
    def judge():
        rows = held_out.view(HELD_OUT[0], 1, -1)
        return statistics.mean(model(row, labels=row).loss.item() for row in rows)

    before, step = judge(), make_step(model, tt.AdamW(model.parameters(), lr=2e-5, **options))
    for index, batch in enumerate(batches):
        print(f"step {index + 1}: loss {step(batch):.4f}", file=sys.stderr)
    return {"before": before, "after": judge()}


def speed_rows(shared, ram):
    peer, rows = run_side(speed, **shared), []
    for label, in_backward, most_bytes in (("int8", False, 10.5), ("int8, in backward", True, 6.5)):
        ours = run_side(speed, **shared, ram=ram, state_format="int8", in_backward=in_backward)
        rows += [
            Row(f"{label}: tokens/s", ours["speed"], "in memory", peer["speed"], least=0.65),
            Row(f"{label}: bytes a parameter", ours["written"], "limit", most_bytes, most=1),
            Row(f"{label}: MiB added", ours["added"], "budget", parse_size(ram) / 2**20, most=1),
        ]
    return rows


def loss_rows(shared):
    exact, ours = run_side(loss, **shared), run_side(loss, **shared, state_format="int8")
    return [
        Row("Held-out loss", ours["after"], "before training", ours["before"]),
        Row("Held-out loss", ours["after"], "fp32 moments", exact["after"]),
        Row("Their difference", abs(ours["after"] - exact["after"]), "limit", 0.02, most=1),
    ]


def main():
    serve_side({"speed": speed, "loss": loss})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=MODELS)
    parser.add_argument("--model")
    parser.add_argument("--ram", default="1GiB")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, help="3 for speed, and 100 for loss")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    steps = args.steps or (3 if args.job == "speed" else 100)
    if steps < 2:
        parser.error("the first step is not timed, so --steps must be 2 or more")
    shared = {"name": args.model or MODELS[args.job], "tokens": args.tokens, "steps": steps}
    show(speed_rows(shared, args.ram) if args.job == "speed" else loss_rows(shared), args.json)


if __name__ == "__main__":
    main()
