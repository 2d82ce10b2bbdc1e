"""transformers' `generate_batch`, on the engine and within the budget."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from torch_tiers._base import transformers_private
from torch_tiers._base.progress import progress_bar as show_progress
from torch_tiers.engine.engine import Engine, check_prompt, longest_context, token_set
from torch_tiers.engine.sampler import Sampler
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.errors import TiersError, TiersWarning

# The products gain little from more rows.
_MOST_RUNNING = 64


@dataclass
class _Answer:
    output: GenerationOutput
    ends: frozenset[int]
    scored_by: Sampler | None
    count: Callable[[int], object]

    def add(self, token: int) -> bool:
        output, now = self.output, time.perf_counter()
        output.lifespan = output.lifespan[0] if output.generated_tokens else now, now
        output.generated_tokens.append(token)
        if output.timestamps is not None:
            output.timestamps.append(now)
        if self.scored_by is not None and self.scored_by.scores is not None:
            output.logprobs.append(float(self.scored_by.scores.log_softmax(-1)[0, token]))
        return token in self.ends

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.output.error = f"{type(error).__name__}: {error}"
            warnings.warn(f"{self.output.request_id} failed: {self.output.error}", TiersWarning, 2)
        self.output.status = RequestStatus.FINISHED if error is None else RequestStatus.FAILED
        self.count(1)


@torch.no_grad()
def generate_batch(
    model: Any,
    inputs: list[list[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **settings: Any,
) -> dict[str, GenerationOutput]:
    """The budget sizes the batches, so of `continuous_batching_config` only the results count."""
    config = transformers_private.generation_config(model, generation_config, settings)
    if model.config.is_encoder_decoder or config.num_beams > 1 or config.stop_strings:
        raise TiersError(
            "generate_batch takes a decoder, without beams or stop_strings. Use generate."
        )
    engine, limit = Engine.of(model), longest_context(model) or 1 << 40
    prompts = [check_prompt(model, prompt) for prompt in inputs]
    ends = (
        config.eos_token_id
        if config.eos_token_id is not None
        else getattr(model.config, "eos_token_id", None)
    )
    is_scored = getattr(continuous_batching_config, "return_logprobs", False)
    seed = getattr(continuous_batching_config, "seed", None)
    seeds = None if seed is None else torch.Generator().manual_seed(seed)
    suffixes = [*(f"__child#{n}" for n in range(config.num_return_sequences - 1)), ""]
    outputs = [
        GenerationOutput(
            f"req_{index}{suffix}", prompt, timestamps=[] if record_timestamps else None
        )
        for index, prompt in enumerate(prompts)
        for suffix in suffixes
    ]
    scheduler, left = Scheduler(engine, _MOST_RUNNING, Speculation.of(engine)), outputs[::-1]
    scheduler.counts_memory = True
    with scheduler.working(), show_progress("Generating", len(outputs), progress_bar) as count:
        while left or scheduler.waiting or scheduler.running:
            while left and len(scheduler.waiting) < _MOST_RUNNING:
                prompt = (output := left.pop()).prompt_ids
                # Each has its own stream, so that no answer depends on which others run.
                own = config.do_sample and int(torch.randint(1 << 62, (), generator=seeds))
                generator = torch.Generator().manual_seed(own) if config.do_sample else None
                sampler = engine.sampler_by(config, prompt, (), generator, shows_scores=is_scored)
                answer = _Answer(output, token_set(ends), sampler if is_scored else None, count)
                most_tokens = (
                    len(prompt) + config.max_new_tokens if config.max_new_tokens else limit
                )
                scheduler.waiting.append(Sequence(prompt, most_tokens, sampler, answer))
            scheduler.advance()
    return {output.request_id: output for output in outputs}
