"""KL divergence from fp32, beside llama.cpp's own quantizer at no more bytes.

    python benchmarks/quality.py --calibration valid.txt --text test.txt [other.txt ...]

Our models are measured as they run, with the rounding of their activations. llama.cpp's are spared
that: their weights are dequantized into transformers' fp32 model. With --export, llama.cpp also
runs its own file and ours. Exits with 1 if a target is missed on any text.

The original's logits and llama.cpp's files and figures are kept in the cache folder.
"""

import argparse
import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import llama_peer
import torch
import transformers

import torch_tiers as tt
from torch_tiers._base.text import read_text
from torch_tiers.loading.corpus import TOKENS, WINDOW
from torch_tiers.quality.metrics import Tally

TARGETS = {"plain": 1.0, "Q4_K_M": 0.7, "IQ4_XS": 0.8, "Q3_K_M": 0.8, "Q2_K": 0.8}
"""The share of llama.cpp's KL that ours may have. "plain" is Q4_K_M with no data on either side."""


class Bench:
    def __init__(self, name, texts, tokens, calibration):
        self.name, self.calibration, self.rows = name, calibration, {}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.windows = {path.name: self.windows_of(path)[: tokens // WINDOW] for path in texts}
        self.ids = torch.cat(list(self.windows.values()))
        self.expected = dict(zip(self.windows, self.original_logits(), strict=True))
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(name)
            self.count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()

    def windows_of(self, path):
        ids = torch.tensor(self.tokenizer(read_text(path), verbose=False).input_ids)
        return ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)

    def importance_windows(self):
        """As many tokens as our calibration uses, from all over the text."""
        windows = self.windows_of(self.calibration)
        return windows[torch.linspace(0, len(windows) - 1, TOKENS // WINDOW).long().unique()]

    def original_logits(self):
        path = llama_peer.kept_file(self.name, "logits.pt", self.ids)
        if not path.exists():
            run = logits_of(llama_peer.float_model(self.name))
            logits = [list(map(run, windows)) for windows in self.windows.values()]
            with llama_peer.whole_or_not_at_all(path) as partial:
                torch.save(logits, partial)
        return torch.load(path, mmap=True)

    def measure(self, run, nbytes):
        row = {"bytes": nbytes, "bits": 8 * nbytes / self.count, "kl": {}, "top1": {}}
        for text, windows in self.windows.items():
            tally = Tally()
            for ids, expected in zip(windows, self.expected[text], strict=True):
                tally.add(expected, run(ids), ids[1:])
            row["kl"][text], row["top1"][text] = tally.kl, tally.top1
        return row

    def add(self, label, row):
        self.rows[label] = row
        cells = [f"{row['kl'][text]:.4f} {row['top1'][text]:6.1%}" for text in self.windows]
        print(f"{label:<52}{row['bits']:5.2f}", *cells, sep="   ", file=sys.stderr, flush=True)
        return row

    def in_llama_cpp(self, path):
        with llama_peer.running(path, WINDOW) as run:
            return self.measure(run, llama_peer.weight_bytes(path))

    def dequantized(self, path):
        model = llama_peer.dequantized_model(self.name, path)
        return self.measure(logits_of(model), llama_peer.weight_bytes(path))

    def peer(self, kind, is_calibrated, as_run=False):
        windows = self.importance_windows() if is_calibrated else None
        path = llama_peer.gguf_file(self.name, kind, windows)
        kept = llama_peer.kept_file(self.name, f"{path.stem}{'-run' * as_run}.json", self.ids)
        if not kept.exists():
            row = self.in_llama_cpp(path) if as_run else self.dequantized(path)
            with llama_peer.whole_or_not_at_all(kept) as partial:
                partial.write_text(json.dumps(row))
        label = f"llama.cpp {kind}{' with importance' * is_calibrated}{', as run' * as_run}"
        return self.add(label, json.loads(kept.read_text()))

    def load(self, is_calibrated, **options):
        calibration = self.calibration if is_calibrated else None
        return tt.from_pretrained(self.name, context=WINDOW, calibration=calibration, **options)

    def ours(self, label, model):
        return self.add(label, self.measure(logits_of(model), tt.report(model).weight_bytes))

    def exported(self, label, model):
        with tempfile.TemporaryDirectory() as folder:
            tt.save(model, path := Path(folder, "ours.gguf"))
            return self.add(f"{label}, run by llama.cpp", self.in_llama_cpp(path))


def logits_of(model):
    return lambda ids: model(ids[None], use_cache=False).logits[0]


def verdicts(label, ours, theirs, share):
    size = ours["bytes"] / theirs["bytes"]
    for text, kl in ours["kl"].items():
        ratio = kl / theirs["kl"][text]
        name = f"{label}, {text}: {ratio:.2f} of its KL (at most {share}), {size:.3f} of its bytes"
        yield name, ratio <= share and size <= 1.01


def compare(bench, target, with_export):
    is_calibrated = target != "plain"
    kind = target if is_calibrated else "Q4_K_M"
    theirs = bench.peer(kind, is_calibrated)
    label = f"bits={theirs['bits']:.2f}{', calibrated' * is_calibrated}"
    model = bench.load(is_calibrated, bits=theirs["bits"])
    yield from verdicts(f"against {target}", bench.ours(label, model), theirs, TARGETS[target])
    if with_export:
        theirs, ours = bench.peer(kind, is_calibrated, as_run=True), bench.exported(label, model)
        yield from verdicts(f"in llama.cpp, against {target}", ours, theirs, 1.0)


def climb(bench, sizes):
    rows = [bench.ours(f"bits={n}", bench.load(False, bits=n)) for n in sorted(sizes)]
    for text in bench.windows if rows else ():
        falls = all(a["kl"][text] > b["kl"][text] for a, b in pairwise(rows))
        yield f"{text}: KL falls at each size", falls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="texts to measure on")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--against", nargs="*", choices=TARGETS, default=list(TARGETS)[:3])
    parser.add_argument("--export", action="store_true", help="for widths in multiples of 256")
    parser.add_argument("--formats", nargs="+", default=[], help="also measure these, plainly")
    parser.add_argument("--bits", nargs="+", type=float, default=[], help="and these sizes")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        bench = Bench(arguments.model, arguments.text, arguments.tokens, arguments.calibration)
        print("Bits; KL and top-1 agreement on", *bench.windows, file=sys.stderr)
        for format in arguments.formats:
            bench.ours(format, bench.load(False, format=format))
        targets = dict(climb(bench, arguments.bits))
        for target in arguments.against:
            targets.update(compare(bench, target, arguments.export))
    if arguments.json:
        print(json.dumps({"rows": bench.rows, "targets": targets}, indent=2))
    else:
        for name, is_met in targets.items():
            print(f"{'met' if is_met else 'MISSED':<8}{name}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
