"""What the rounding in backward's native products costs an adapter.

    python benchmarks/gradients.py [--model NAME] [--format q4] [--steps 50] [--text FILE]

The exact side has the same forward pass, and multiplies gradients by weights unpacked to floats.
"""

import argparse
import contextlib
import json
import pydoc_data.topics
import statistics
from pathlib import Path
from unittest import mock

import peft
import torch

import torch_tiers as tt
from torch_tiers.quant.codecs import GridCodec

HELD_OUT_BATCHES = 8


def backward_path(is_exact):
    exact = mock.patch.object(GridCodec, "multiplies_gradient", lambda *_: False)
    return exact if is_exact else contextlib.nullcontext()


def gradients(model, weights, batch, is_exact):
    with backward_path(is_exact):
        return torch.autograd.grad(model(input_ids=batch, labels=batch).loss, weights)


def cosines(model, weights, batch):
    """Of all the adapters' gradients as one vector, and of the matrix that agrees least."""
    sides = [gradients(model, weights, batch, is_exact) for is_exact in (False, True)]
    pairs = [(a.double().flatten(), b.double().flatten()) for a, b in zip(*sides, strict=True)]
    whole = torch.cosine_similarity(*map(torch.cat, zip(*pairs, strict=True)), dim=0)
    least = min(torch.cosine_similarity(a, b, dim=0, eps=0) for a, b in pairs if b.any())
    return {"all": round(float(whole), 5), "least": round(float(least), 5)}


@torch.no_grad()
def held_out_loss(model, batches):
    losses = [model(input_ids=b, labels=b, use_cache=False).loss.item() for b in batches]
    return round(statistics.mean(losses), 4)


def train(model, weights, batches, is_exact):
    optimizer = torch.optim.AdamW(weights, lr=1e-3, fused=True)
    for batch in batches:
        for weight, grad in zip(weights, gradients(model, weights, batch, is_exact), strict=True):
            weight.grad = grad
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="q4")
    parser.add_argument("--steps", type=int, default=50, help="0 compares one gradient only")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "".join(pydoc_data.topics.topics.values())
    count = (options.steps + HELD_OUT_BATCHES) * options.tokens
    ids = tt.load_tokenizer(options.model)(text[: 12 * count], verbose=False).input_ids
    batches = torch.tensor(ids[:count]).view(-1, 1, options.tokens)
    batches, held_out = batches[: options.steps], batches[options.steps :]

    model = tt.from_pretrained(
        options.model, format=options.format, context=options.tokens, training=True
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    start = [weight.detach().clone() for weight in weights]
    print(json.dumps({"cosine_at_first": cosines(model, weights, held_out[0])}), flush=True)
    if not options.steps:
        return
    losses = {"untrained": held_out_loss(model, held_out)}
    for name in "exact", "native":
        for weight, value in zip(weights, start, strict=True):
            weight.detach().copy_(value)
        train(model, weights, batches, name == "exact")
        losses[name] = held_out_loss(model, held_out)
    last = cosines(model, weights, held_out[0])
    print(json.dumps({"cosine_at_last": last, "held_out_loss": losses}))


if __name__ == "__main__":
    main()
