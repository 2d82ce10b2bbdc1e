"""Tiny models on the GPU, their plain twins, and passes of the GPU runner by hand."""

import copy
import sys
from collections import Counter
from pathlib import Path
from traceback import walk_stack

import decoders
import torch
import transformers
from tiny_models import HEAD, build_tiny
from transformers import DynamicCache
from twins import values

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Rows, Sequence

TOKENS = torch.randint(3, 150, (400,), generator=torch.Generator().manual_seed(0)).tolist()


DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 32},
}


def built(name, **settings):
    if name in decoders.LARGE_FAMILIES | decoders.SPARSE_FAMILIES:
        torch.manual_seed(0)
        return decoders.floats(name, **settings)
    if name != "qwen3_5":
        return build_tiny(name, **settings)[0]
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**HEAD | DELTA_NET | settings)
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    model.model.layers[0].linear_attn.A_log.data.fill_(-2)  # So that it remembers for a while.
    return model


def load(name, folder, dtype=torch.float32, format="q4", settings=None, edit=id, **options):
    """A model on the GPU, and a float32 twin on the CPU that has its values."""
    plain = built(name, **{"initializer_range": 0.15} | (settings or {}))
    edit(plain)
    copy.deepcopy(plain).to(dtype).save_pretrained(folder)
    options = {"gpu": "1GiB", "context": 400, "dtype": dtype, "speculate": False} | options
    model = tt.from_pretrained(folder, format=format, **options)
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            parameter.copy_(values(model.get_parameter(name)).cpu())
    return model, plain


class Passes:
    """One scheduler's, each of which must run through Triton unless it says otherwise."""

    def __init__(self, model):
        self.scheduler = Scheduler(Engine.of(model), 8)
        self.runners, self._model = self.scheduler.runners, model
        assert self.runners.native is not None, self.runners.reason

    def sequence(self, prompt=()):
        """The model's own code takes its prompt."""
        sequence = Sequence(prompt, 400)
        sequence.cache = DynamicCache(config=self._model.config)
        self.scheduler.room.adopt(sequence.cache)
        if prompt:
            with torch.no_grad():
                self.runners.module.run([Rows(sequence, list(prompt))])
            sequence.computed = len(prompt)
        return sequence

    @torch.no_grad()
    def run(self, *parts):
        logits, note = self.runners.run([*parts]), self.scheduler.engine.note
        assert note["runner"] == "triton", note["reason"]
        for part in (part for part in parts if not part.parents):
            part.sequence.tokens.extend(part.tokens)
            part.sequence.computed += len(part.tokens)
        return logits

    def feed(self, sequence, tokens, rows=1):
        runs = (tokens[start : start + rows] for start in range(0, len(tokens), rows))
        return torch.cat([self.run(Rows(sequence, run, len(run))) for run in runs])

    def accept(self, tree, row):
        tree.sequence.accepted = row
        self.runners.last.accept([tree])
        tree.sequence.tokens.extend(tree.tokens[each] for each in tree.path(row))
        tree.sequence.computed += len(tree.path(row))


@torch.no_grad()
def plain_logits(plain, tokens, last):
    return plain(torch.tensor([tokens], device=plain.device)).logits[0, -last:].float().cpu()


def python_calls(work):
    """By file, the calls of our package's functions that it makes, but for the kernels' own."""
    calls, package = Counter(), str(Path(tt.__file__).parent)

    def count(frame, event, _):
        if event == "call" and (path := frame.f_code.co_filename).startswith(package):
            calls[Path(path).name] += not any(map(_is_simulation, walk_stack(frame)))

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return +calls


def _is_simulation(entry):
    return entry[0].f_code.co_filename.endswith("simulated_triton.py")


def error(actual, wanted):
    return float(((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
