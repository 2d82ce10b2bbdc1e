"""Replays a mixture's real routing through cache policies, and counts the experts that are read.

python benchmarks/expert_cache.py --prose wikitext-2-test.txt
"""

import argparse
import inspect
from pathlib import Path

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table

import torch_tiers as tt
from torch_tiers.tiers.runtime.chunk_table import COOLING

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HEAT_IN_USE = 6  # As in csrc/program/expert_cache.h.
QUESTION = "Plan a three-day trip to Lisbon for two, with a budget for each day."


def routing(model, ids):
    """Which experts are used, and which the layer before would guess: [tokens, layers, experts]."""
    routers = [part for part in model.modules() if type(part).__name__.endswith("Router")]
    inputs = []
    hooks = [r.register_forward_pre_hook(lambda _, given: inputs.append(given[0])) for r in routers]
    model(ids)
    for hook in hooks:
        hook.remove()

    def picked(router, x):
        logits, _, experts = router(x)
        return torch.zeros_like(logits, dtype=torch.bool).scatter(1, experts, True)

    used = torch.stack(list(map(picked, routers, inputs)), 1)
    guessed = torch.stack([used[:, 0] & False, *map(picked, routers[1:], inputs)], 1)
    return used.numpy(), guessed.numpy()


def heat(used, cooling):
    """Uses that fade. With a cooling under a half, the order is that of the last use."""
    ranks = used.astype(float)
    for token in range(1, len(used)):
        ranks[token] += cooling * ranks[token - 1]
    return ranks


def next_use(used):
    """Belady's rule, which knows the future."""
    ranks = np.full(used.shape, -float(len(used)))
    for token in reversed(range(len(used) - 1)):
        ranks[token] = np.where(used[token + 1], -token, ranks[token + 1])
    return ranks


def reads(used, ranks, share, *, guessed=None, across_layers=False):
    """The share of picks that are read, where the cache keeps those of the highest ranks."""
    if across_layers:
        # One layer at a time, in a cache that all of them share.
        order, count = {}, 0
        for token, layer, expert in zip(*used.nonzero(), strict=True):
            count += order.pop((layer, expert), None) is None
            order[layer, expert] = token
            if len(order) > share * used[0].size:
                del order[next(iter(order))]
        return count / used.sum()
    held, count, places = np.zeros_like(used[0]), 0, round(share * used.shape[2])
    for token, (now, rank) in enumerate(zip(used, ranks, strict=True)):
        count += ((now if guessed is None else now | guessed[token]) & ~held).sum()
        kept = np.argsort(np.where(held | now, -rank, np.inf), 1, kind="stable")[:, :places]
        candidates, held = held | now, np.zeros_like(held)
        np.put_along_axis(held, kept, True, 1)
        held &= candidates
    return count / used.sum()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    model = tt.from_pretrained(MODEL, format="q4", progress=False, speculate=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    texts = {"prose": arguments.prose.read_text("utf-8"), "code": inspect.getsource(argparse)}
    samples = {k: tokenizer(t[8000:16000], return_tensors="pt").input_ids for k, t in texts.items()}
    samples["chat"] = model.generate(**chat, max_length=arguments.tokens, do_sample=False)
    policies = "LRU", "LRU by layer", "Heat alone", "Ours", "Optimum", "Ours, with guesses"
    table = Table("Text", "Held", *policies, "Recall", title="The share of picks that are read")
    for name, ids in samples.items():
        used, guessed = routing(model, ids[:, : arguments.tokens])
        ours = heat(used, COOLING) + HEAT_IN_USE * used
        rankings = heat(used, 0.49), heat(used, COOLING), ours, next_use(used)
        recall = (used & guessed).sum() / used[:, 1:].sum()
        for share in 0.125, 0.25, 0.5, 0.75:
            shares = [
                reads(used, None, share, across_layers=True),
                *(reads(used, ranks, share) for ranks in rankings),
                reads(used, ours, share, guessed=guessed),
            ]
            table.add_row(name, f"{share:.0%}", *(f"{each:.3f}" for each in (*shares, recall)))
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
