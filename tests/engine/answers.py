"""Sequences for a scheduler, and what transformers writes for each alone."""

import gc
import random

import torch
from decoders import FAMILIES, floats
from servers import generated, save_tiny

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence

END = 2


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 150), k=count)


def load(folder, name="llama", config=None, **options):
    if name in FAMILIES and name not in ("llama", "gemma2", "gpt2", "phi3"):
        torch.manual_seed(0)
        floats(name, vocab_size=259, **config or {}).save_pretrained(folder := folder / name)
    else:
        folder = save_tiny(folder / name, name, **config or {})
    model = tt.from_pretrained(folder, **{"format": "int8"} | options)
    model.generation_config.eos_token_id = END
    return model


class Answer:
    """A request that takes no notice of end tokens."""

    def __init__(self, scheduler, prompt, count, seed=0, owner="", **sampling):
        self.prompt, self.count, self.seed, self.sampling = prompt, count, seed, sampling
        self.tokens, self.ends = [], []
        generator = torch.Generator().manual_seed(seed)
        sampler = scheduler.engine.sampler(prompt, Sampling(**sampling), generator)
        self.sequence = Sequence(prompt, len(prompt) + count, sampler, self, owner)
        scheduler.waiting.append(self.sequence)

    def add(self, token):
        self.tokens.append(token)
        return False

    def end(self, error):
        self.ends.append(error)

    def expected(self, model):
        torch.manual_seed(self.seed)
        options = self.sampling | {"do_sample": "temperature" in self.sampling}
        return generated(model, self.prompt, self.count, eos_token_id=None, **options)


def scheduler_of(model, batch=4, speculation=None):
    Engine.of(model).keep_prefixes()
    return Scheduler(Engine.of(model), batch, speculation)


def living_sequences():
    return sum(type(each) is Sequence for each in gc.get_objects())


def finish(scheduler):
    with scheduler.working():
        while scheduler.running or scheduler.waiting:
            scheduler.advance()


def answer(scheduler, prompt, count, **options):
    asked = Answer(scheduler, prompt, count, **options)
    finish(scheduler)
    return asked
