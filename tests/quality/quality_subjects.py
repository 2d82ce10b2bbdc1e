"""A tiny language model with a tokenizer of its own, and what it is measured with."""

import random

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from tiny_models import VOCAB, build_tiny
from twins import values

WORDS = [f"w{index}" for index in range(VOCAB)]
IDS = torch.randint(3, VOCAB, (4, 64), generator=torch.Generator().manual_seed(7))


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS[3:], k=words))


def save_tiny(folder, name="llama", **config):
    """Its embeddings lie near a subspace, as a trained model's activations do."""
    model = build_tiny(name, **config)[0]
    table, generator = model.get_input_embeddings().weight.data, torch.Generator().manual_seed(0)
    parts = [torch.randn(n, 8, generator=generator) for n in table.shape]
    table.add_(parts[0] @ parts[1].t(), alpha=0.03)
    model.save_pretrained(folder)
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="w0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return folder


def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def divergence(model, folder, ids=IDS):
    p, q = (m(ids).logits.double().flatten(0, 1).log_softmax(-1) for m in (original(folder), model))
    return float(F.kl_div(q, p, log_target=True, reduction="batchmean"))


def weights(model):
    return torch.cat([values(x).detach().flatten() for x in model.parameters()])
