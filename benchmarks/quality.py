"""What each format costs in KL divergence from fp32, beside llama.cpp's own quantizer.

    python benchmarks/quality.py --calibration valid.txt --text test.txt [other.txt ...] [--json]

Every row is measured the same way: its weights are dequantized into transformers' fp32 model. The
last column is ours as it runs, on the kernels. Exits with 1 if a target is missed on any text.
"""

import argparse
import json
import sys
import time
from itertools import pairwise
from pathlib import Path

import llama_peer
import torch
import transformers

import torch_tiers as tt
from torch_tiers._base.text import read_text
from torch_tiers.quality.metrics import Tally

CONTEXT = 256
SELF, FILE = "self-calibrated", "calibrated"
SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
"""Five sizes, on the way from q4 to int8."""


class Bench:
    def __init__(self, name, texts, tokens):
        self.name, self.rows = name, {}
        self.plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.count = sum(weight.numel() for weight in self.plain.parameters())
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.windows = {
            path.name: torch.tensor(ids[:tokens]).split(CONTEXT)
            for path in texts
            if (ids := tokenizer(read_text(path), verbose=False).input_ids)
        }
        self.expected = {
            text: [self.plain(ids[None]).logits[0] for ids in windows]
            for text, windows in self.windows.items()
        }

    def tally(self, model, text):
        tally = Tally()
        for ids, expected in zip(self.windows[text], self.expected[text], strict=True):
            tally.add(expected, model(ids[None]).logits[0], ids[1:])
        return tally

    def add(self, label, dequantized, nbytes, **more):
        tallies = {text: self.tally(dequantized, text) for text in self.windows}
        self.rows[label] = row = {
            "bytes": nbytes,
            "bits": 8 * nbytes / self.count,
            "kl": {text: tally.kl for text, tally in tallies.items()},
            "top1": {text: tally.top1 for text, tally in tallies.items()},
            **more,
        }
        cells = [f"{row['kl'][text]:.4f} {row['top1'][text]:6.1%}" for text in tallies]
        cells += [f"{more['kl_as_run']:.4f}, loaded in {more['load_s']:.0f} s"] if more else []
        print(f"{label:<44}{row['bits']:5.2f}", *cells, sep="   ", file=sys.stderr, flush=True)
        return row

    def peer(self, kind):
        path = llama_peer.gguf_file(self.name, kind)
        model = llama_peer.dequantized_model(self.name, path)
        return self.add(f"llama.cpp {kind}", model, llama_peer.weight_bytes(path))

    def ours(self, label, **options):
        start = time.perf_counter()
        model = tt.from_pretrained(self.name, context=CONTEXT, progress=False, **options)
        load_s = time.perf_counter() - start
        for name, weight in model.named_parameters():
            values = weight.float()
            is_packed = isinstance(values, tt.QuantizedTensor)
            self.plain.get_parameter(name).copy_(values.dequantize() if is_packed else values)
        as_run = self.tally(model, next(iter(self.windows))).kl
        nbytes = tt.report(model).weight_bytes
        return self.add(label, self.plain, nbytes, kl_as_run=as_run, load_s=load_s)


def measure(bench, calibration, is_quick):
    """Fills the bench's rows, and returns by name whether each target is met."""
    q4_0, q4_k_m = bench.peer("Q4_0"), bench.peer("Q4_K_M")
    plain = bench.ours("q4", format="q4")
    targets = {"q4 in no more bytes than Q4_0, within 1%": plain["bytes"] <= 1.01 * q4_0["bytes"]}
    bench.ours("auto at the size of Q4_K_M", bits=q4_k_m["bits"])
    for label, data, share in ((SELF, True, 0.65), (FILE, calibration, 0.5)):
        q4 = bench.ours(f"q4, {label}", format="q4", calibration=data)
        mix = bench.ours(
            f"auto at the size of Q4_K_M, {label}", bits=q4_k_m["bits"], calibration=data
        )
        for text in bench.windows:
            ratios = q4["kl"][text] / q4_0["kl"][text], mix["kl"][text] / q4_k_m["kl"][text]
            name = f"{text}: q4, {label}, has {ratios[0]:.2f} of Q4_0's KL (at most {share})"
            targets[name] = ratios[0] <= share
            name = f"{text}: auto, {label}, has {ratios[1]:.2f} of Q4_K_M's KL (at most 1)"
            targets[name] = ratios[1] <= 1 and mix["bytes"] <= q4_k_m["bytes"]
    if is_quick:
        return targets
    bench.peer("Q8_0")
    widest = bench.ours("int8", format="int8")["bits"]
    sizes = [round(plain["bits"] + share * (widest - plain["bits"]), 2) for share in SHARES]
    for label, data in (("not calibrated", None), (FILE, calibration)):
        rows = [bench.ours(f"bits={n}, {label}", bits=n, calibration=data) for n in sizes]
        for text in bench.windows:
            falls = all(a["kl"][text] > b["kl"][text] for a, b in pairwise(rows))
            targets[f"{text}: KL falls at each of five sizes, {label}"] = falls
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="texts to measure on")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--quick", action="store_true", help="leave out the five sizes")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        bench = Bench(arguments.model, arguments.text, arguments.tokens)
        print("Bits; KL and top-1 agreement on", *bench.windows, "; KL as run", file=sys.stderr)
        targets = measure(bench, arguments.calibration, arguments.quick)
    if arguments.json:
        print(json.dumps({"rows": bench.rows, "targets": targets}, indent=2))
    else:
        print(
            *(f"{'met' if met else 'MISSED':<8}{name}" for name, met in targets.items()), sep="\n"
        )
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
