"""Models that are no decoders, in `int8`, beside float32 and torch's `quantize_dynamic`.

    OMP_PROC_BIND=true python benchmarks/modules.py [--rows bert vit] [--rounds 9] [--unfused]

The three take turns in one process. A time is the median of its rounds, and an error is the L2
distance from the float32 output, relative to that. The UNet needs diffusers. `--unfused`
leaves out `tt.optimize`, which `from_pretrained` applies and `quantize` does not.
"""

import argparse
import copy
import time
import warnings

import torch
import transformers
from harness import Median, Row, show
from torch import nn

import torch_tiers as tt
from torch_tiers._base.transformers_private import cache_argument

STEPS = 24
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a book that nobody read. Ships passed far out, and he counted their lamps. "
)


def encoder(name, batch, tokens):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 4, return_tensors="pt").input_ids
    ids = torch.cat([ids[:, start : start + tokens] for start in range(batch)])
    return transformers.AutoModel.from_pretrained(name), lambda model: model(ids)[0]


def picture(size):
    """Smooth, as photographs are."""
    return nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=size, mode="bicubic")


def classifier(name):
    pixels = picture(224)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, lambda model: model(pixels).logits


def seq2seq(model, inputs, steps_only):
    """The encoder and then a token at a time, with the float model's tokens for every side."""
    lengths = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    tokens = model.generate(inputs, do_sample=False, **lengths)[:, :STEPS]
    encoded = model.get_encoder()(inputs)

    def run(model):
        own, cache, logits = encoded if steps_only else model.get_encoder()(inputs), {}, []
        for token in tokens.split(1, dim=1):
            out = model(encoder_outputs=own, decoder_input_ids=token, use_cache=True, **cache)
            cache = {cache_argument(): out[cache_argument()]}
            logits.append(out.logits)
        return torch.cat(logits)

    return model, run


def whisper(steps_only):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return seq2seq(model, torch.randn(1, 80, 3000) / 2, steps_only)


def t5(steps_only):
    name = "google-t5/t5-small"
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"translate English to German: {TEXT}")
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    return seq2seq(model, torch.tensor([ids.input_ids]), steps_only)


def unet():
    import diffusers

    noise, model = torch.randn(1, 3, 32, 32), diffusers.UNet2DModel
    return model.from_pretrained("google/ddpm-cifar10-32"), lambda model: model(noise, 500).sample


DYNAMIC, FLOATS = "quantize_dynamic", "float32"
MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
ROWS = {
    "minilm": ("MiniLM, 12 tokens", lambda: encoder(MINILM, 1, 12), DYNAMIC, 1),
    "bert": ("BERT, 8 by 128", lambda: encoder(BERT, 8, 128), DYNAMIC, 1),
    "vit": ("ViT", lambda: classifier("google/vit-base-patch16-224"), DYNAMIC, 1),
    "whisper": ("Whisper", lambda: whisper(False), DYNAMIC, 1),
    "whisper-steps": ("Whisper's decoding steps", lambda: whisper(True), DYNAMIC, 2),
    "t5": ("T5", lambda: t5(False), DYNAMIC, 1),
    "t5-steps": ("T5's decoding steps", lambda: t5(True), DYNAMIC, 2),
    "resnet": ("ResNet-50", lambda: classifier("microsoft/resnet-50"), FLOATS, 1),
    "unet": ("A UNet", unet, FLOATS, 1),
}


def sides_of(plain, peer, unfused=False, ram=None):
    ours = tt.quantize(copy.deepcopy(plain.eval()), "int8")
    if ram:
        tt.offload(ours, ram=ram)
    sides = {FLOATS: plain, "ours": ours if unfused else tt.optimize(ours)}
    if peer == DYNAMIC:
        with warnings.catch_warnings(action="ignore"):  # It is deprecated.
            sides[peer] = torch.ao.quantization.quantize_dynamic(plain, {nn.Linear}, torch.qint8)
    return sides


def measure(label, make, peer, least, rounds, unfused, ram):
    plain, run = make()
    sides = sides_of(plain, peer, unfused, ram)
    outputs = {name: run(model) for name, model in sides.items()}
    run(sides["ours"])  # A budget lends its spare memory from the second call on.
    times = {name: [] for name in ("ours", peer)}
    for _ in range(rounds):
        for name, own in times.items():
            start = time.perf_counter()
            run(sides[name])
            own.append(time.perf_counter() - start)
    ours, theirs = (Median(1 / seconds for seconds in own) for own in times.values())
    yield Row(f"{label}, calls/s", ours, peer, theirs, least)
    exact = outputs[FLOATS]
    errors = {name: float((out - exact).norm() / exact.norm()) for name, out in outputs.items()}
    if peer == DYNAMIC:
        yield Row(f"{label}, error", errors["ours"], peer, errors[peer], most=1)
    else:
        yield Row(f"{label}, error", errors["ours"], "the output", 1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--unfused", action="store_true")
    parser.add_argument("--ram", help="a budget for our side, such as 1GiB")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tt.detect().tune()
    options = arguments.rounds, arguments.unfused, arguments.ram
    rows = [row for name in arguments.rows for row in measure(*ROWS[name], *options)]
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
