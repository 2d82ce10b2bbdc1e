"""LoRA on one long sample within a budget, beside the same step with all the memory that it wants.

python benchmarks/long_training.py
python benchmarks/long_training.py --layers 30

The default takes 3 of the model's 30 blocks. Where activations are bfloat16, `--ram 320MiB` has
them offloaded as all 30 are in 512 MiB. All 30 take several minutes a side, and the side with no
budget then needs over 12 GiB.
"""

import argparse
import pydoc_data.topics
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from harness import Row, added_mib, run_side, serve_side, show

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.units import parse_size


@torch.inference_mode(False)
def step(name, layers, tokens, batch, dtype, targets, ram, gradients):
    text = "\n".join(pydoc_data.topics.topics.values())[: 12 * batch * tokens]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    ids = torch.tensor(ids[: batch * tokens]).view(batch, tokens)
    mask = torch.ones_like(ids)
    mask[1:, -tokens // 8 :] = 0
    # A budget leaves out imported libraries, and these are imported on first use.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]
    lora = peft.LoraConfig(r=8, target_modules=["0"])
    peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), lora)
    start_bytes = hardware.resident_bytes()

    sizes = {"batch": batch, "context": tokens, "dtype": dtype, "num_hidden_layers": layers}
    model = tt.from_pretrained(name, format="q4", ram=ram, training=True, **sizes)
    torch.manual_seed(0)
    # The factor that starts at zero would leave the other without a gradient.
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights[1::2]:
        torch.nn.init.normal_(weight, std=0.01)
    started, cpu_started = time.perf_counter(), time.process_time()
    labels = ids.masked_fill(mask == 0, -100)
    model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    notes = {key: tt.report(model).notes.get(key) for key in ("checkpoint", "pieces")}
    print(f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {notes}", file=sys.stderr)
    added, reported = added_mib(start_bytes), tt.report(model).peak_bytes / 2**20
    torch.save(torch.cat([weight.grad.flatten() for weight in weights]), gradients)
    return {"speed": batch * tokens / seconds, "added": added, "reported": reported}


def main():
    serve_side({"step": step})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--batch", type=int, default=1, help="samples past the first are padded")
    parser.add_argument("--dtype")
    parser.add_argument("--all-linear", action="store_true", help="adapt more than q and v")
    parser.add_argument("--ram", default="512MiB")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    shared = {key: getattr(args, key) for key in ("layers", "tokens", "batch", "dtype")}
    shared |= {"name": args.model}
    shared |= {"targets": "all-linear" if args.all_linear else ["q_proj", "v_proj"]}
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder) / name) for name in ("ours", "free")]
        ours = run_side(step, **shared, ram=args.ram, gradients=files[0])
        free = run_side(step, **shared, ram=None, gradients=files[1])
        found, expected = map(torch.load, files)
    difference = float((found - expected).norm() / expected.norm())
    rows = [
        Row("MiB added", ours["added"], "budget", parse_size(args.ram) / 2**20, most=1),
        Row("MiB added", ours["added"], "the report's peak", ours["reported"]),
        Row("MiB added", ours["added"], "no budget", free["added"]),
        Row("Tokens/s", ours["speed"], "no budget", free["speed"], least=0.8),
        Row("Gradients' relative difference", difference, "a hundredth", 0.01, most=1),
    ]
    show(rows, args.json)


if __name__ == "__main__":
    main()
