"""A generated model at 24 and at 240 layers (about 10 GB packed), in the same 512 MiB.

python benchmarks/depth.py [--json]
"""

import copy
import sys
import tempfile

import torch
import transformers
from harness import Row, added_mib, decode, run_side, serve_side, show, token_ids

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.paths import cache_folder

OPTIONS = {"ram": "512MiB", "context": 32}


def write_model(layers, folder):
    """Copies of a packed layer share their bytes until they are saved, so this takes little RAM."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=1,
        vocab_size=49152,
        tie_word_embeddings=True,
        dtype=torch.bfloat16,
    )
    model = tt.quantize(transformers.LlamaForCausalLM(config).bfloat16(), "q4")
    model.model.layers.extend(copy.deepcopy(model.model.layers[0]) for _ in range(layers - 1))
    model.config.num_hidden_layers = layers
    tt.save(model, folder)


def stream(folder):
    tt.plan(folder, **OPTIONS)  # Imports the model's code.
    start_bytes = hardware.restart_peak()
    model = tt.from_pretrained(folder, **OPTIONS)
    model(token_ids(32))
    speed, report = decode(model, token_ids(23), 8), tt.report(model)
    return {"peak_mib": added_mib(start_bytes), "seconds": 1 / speed, "bytes": report.disk_bytes}


def main():
    serve_side({"stream": stream})
    found = []
    cache_folder().mkdir(parents=True, exist_ok=True)
    for layers in (24, 240):
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            write_model(layers, folder)
            found.append(run_side(stream, folder=folder))
    shallow, deep = found
    growth = {key: deep[key] / shallow[key] for key in ("seconds", "bytes")}
    rows = [
        Row("Peak MiB at 24 layers", shallow["peak_mib"], "the budget", 512, most=1),
        Row("Peak MiB at 240 layers", deep["peak_mib"], "the budget", 512, most=1),
        Row("Growth of a token's time", growth["seconds"], "of its bytes", growth["bytes"], most=1),
    ]
    show(rows, "--json" in sys.argv)


if __name__ == "__main__":
    main()
