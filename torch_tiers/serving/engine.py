"""Answers the jobs that wait, several in each pass over the weights.

A batch is one call of `generate`. To let a job in or a finished row out, the call ends after a
step, and the next goes on from its cache.
"""

from __future__ import annotations

import logging
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.serving.batch import Arrangement, Cached, Row, arrange
from torch_tiers.serving.job import End, Job
from torch_tiers.serving.kept_cache import KeptCache

_log = logging.getLogger(__name__)
# After a first request, for others that were sent with it.
_GATHER_S = 0.02
_STOP_CHECK_S = 0.2
# A new batch may compute this many tokens of padding, one more for each token of its new prompts,
# and some for each step that it has been put off. So a long wait never saves little work.
_FREE_TOKENS, _TOKENS_PER_STEP = 256, 8
_STEPS_BETWEEN_CHECKS = 8
# A finished row stays for a while, since its client may be back with the next turn.
_LINGERING_STEPS = 16
# Each job has its own sampling and its own end, whatever the model's generation config says.
_PLAIN = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0},
    **{"eos_token_id": None, "pad_token_id": 0, "max_length": None, "cache_implementation": None},
    "use_cache": True,
}


class Engine:
    """`run` does the work on its caller's thread. Any thread may `submit` and `cancel`."""

    def __init__(self, model: Any, *, batch: int, context: int, draft: Any = None) -> None:
        if model.config.is_encoder_decoder:
            raise TiersError(f"{type(model).__name__} is an encoder-decoder, which is not served.")
        self.model, self.context, self.batch, self._draft = model, context, batch, draft
        ends = model.generation_config.eos_token_id
        self.end_tokens = set(ends if isinstance(ends, list) else [ends]) - {None}
        self._changed = threading.Condition()  # Guards the next two.
        self._waiting: list[Job] = []
        self._is_closed = False
        ignores_padding, cache = self._probe()
        self._kept = KeptCache(model, cache)
        if batch > 1 and not ignores_padding:
            self.batch = 1
            warnings.warn(
                f"{type(model).__name__} reads padding, so it answers one request at a time.",
                TiersWarning,
                stacklevel=2,
            )

    def submit(self, job: Job) -> None:
        """Its prompt and `max_tokens` must fit in the context together."""
        with self._changed:
            if self._is_closed:
                job.end(End("shutdown"))
            else:
                self._waiting.append(job)
                self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.is_over = True
            if job in self._waiting:
                self._waiting.remove(job)

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. Then every job that is left gets its `End`."""
        running: list[Job] = []
        put_off_steps = 0
        try:
            while not stop.is_set():
                if not running:
                    self._wait_for_work()
                if chosen := self.choose(running, self._kept.contents, put_off_steps):
                    running, arrangement = chosen
                    with self._changed:
                        self._waiting = [job for job in self._waiting if job not in running]
                    put_off_steps = self._generate_or_fail(running, arrangement, stop)
                    running = [job for job in running if not job.is_over]
                    put_off_steps *= bool(running)
        finally:
            with self._changed:
                self._is_closed, left, self._waiting = True, running + self._waiting, []
            for job in left:
                job.end(End("shutdown"))

    def choose(
        self, running: Sequence[Job], cached: Cached, put_off_steps: int
    ) -> tuple[list[Job], Arrangement] | None:
        """The next batch: those that run, and as many from the queue's head as are worth it."""
        with self._changed:
            waiting = self._waiting[: self.batch - len(running)]
        least = 0 if running else 1
        for count in range(len(waiting), least - 1, -1):
            jobs = [*running, *waiting[:count]]
            sequences = [job.prompt + job.answer for job in jobs]
            arrangement = arrange(sequences, cached, self.context)
            if self._can_draft(jobs) and arrangement.kept_columns <= _FREE_TOKENS:
                arrangement = arrange(sequences, Cached(), self.context)
            jobs = [jobs[index] for index in arrangement.order]
            if count == least or is_worth(jobs, arrangement, put_off_steps):
                return jobs, arrangement
        return None

    def describe(self, cache: Any, rows: Sequence[Row]) -> Cached:
        return self._kept.describe(cache, rows)

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def _can_draft(self, jobs: Sequence[Job]) -> bool:
        """transformers drafts for one row, and only from an empty cache."""
        return self._draft is not None and len(jobs) == 1 and jobs[0].sampler.takes_likeliest

    def _wait_for_work(self) -> None:
        with self._changed:
            is_woken = not self._waiting and self._changed.wait(_STOP_CHECK_S)
        if is_woken and self.batch > 1:
            time.sleep(_GATHER_S)

    def _generate_or_fail(
        self, jobs: list[Job], arrangement: Arrangement, stop: threading.Event
    ) -> int:
        try:
            return self._generate(jobs, arrangement, stop)
        except Exception:
            _log.exception("A batch of %d failed.", len(jobs))
            for job in jobs:
                job.end(End("failed"))
            return 0

    @torch.inference_mode()
    def _generate(self, jobs: list[Job], arrangement: Arrangement, stop: threading.Event) -> int:
        """Gives for how many steps a change to the batch was put off."""
        for job, count in zip(jobs, arrangement.reused_tokens, strict=True):
            if not job.answer:
                job.reused_tokens = count
        cache, rows = self._kept.take(arrangement), [list(row) for row in arrangement.rows]
        steps = _Steps(self, jobs, rows, cache, stop)
        options: dict[str, Any] = {} if cache is None else {cache_argument(): cache}
        if not all(job.sampler.takes_likeliest for job in jobs):
            options["logits_processor"] = [steps.sample]
        elif self._can_draft(jobs) and not arrangement.kept_columns:
            options |= {"assistant_model": self._draft, "streamer": steps}
        check = steps.has_halted if "streamer" in options else steps.take_last
        self._call(rows, self.context - len(rows[0]), stopping_criteria=[check], **options)
        self._kept.keep(cache, rows)
        return steps.put_off

    def _call(self, rows: Sequence[Row], new_tokens: int, pad: Any = 0, **options: Any) -> Any:
        device = self.model.device
        mask = torch.tensor([[token is not None for token in row] for row in rows], device=device)
        ids = torch.tensor([[token or 0 for token in row] for row in rows], device=device)
        return self.model.generate(
            torch.where(mask, ids, pad),
            attention_mask=mask.long(),
            max_new_tokens=new_tokens,
            **_PLAIN,
            **options,
        )

    @torch.inference_mode()
    def _probe(self) -> tuple[bool, Any]:
        """Whether rows that differ only in hidden tokens give the same logits, and the cache."""
        pad = torch.tensor([[3], [4]][: self.batch], device=self.model.device)
        options = {"return_dict_in_generate": True, "output_logits": True}
        output = self._call([[None, 5]] * len(pad), 1, pad, **options)
        first, last = output.logits[0][0], output.logits[0][-1]
        return bool((first - last).norm() <= 1e-3 * first.norm()), output.get(cache_argument())


def is_worth(jobs: Sequence[Job], arrangement: Arrangement, put_off_steps: int) -> bool:
    """Whether starting this batch wastes little enough on padding and on tokens computed again."""
    pairs = zip(jobs, arrangement.reused_tokens, strict=True)
    useful = sum(1 if job.answer else len(job.prompt) - reused for job, reused in pairs)
    allowed = _FREE_TOKENS + useful + _TOKENS_PER_STEP * put_off_steps
    return arrangement.computed_tokens - useful <= allowed


class _Steps:
    """What one call of `generate` calls back. It adds each step's tokens to `rows` and the jobs."""

    def __init__(
        self, engine: Engine, jobs: list[Job], rows: list[Row], cache: Any, stop: threading.Event
    ) -> None:
        self._engine, self._jobs, self._rows, self._cache = engine, jobs, rows, cache
        self._stop, self._has_halted, self._has_seen_prompt = stop, False, False
        self._checked, self._lingered = (0, 0), 0
        self.put_off = 0

    def sample(self, _: Tensor, scores: Tensor) -> Tensor:
        """A logits processor, which leaves each row one token."""
        only = torch.full_like(scores, -torch.inf)
        for row, job in enumerate(self._jobs):
            is_idle = job.is_over or self._has_halted
            token = 0 if is_idle else job.sampler.choose(scores[row], job.prompt, job.answer)
            only[row, token] = 0
        return only

    def take_last(self, ids: Tensor, *_: object, **__: object) -> bool:
        """A stopping criterion."""
        self._take(ids[:, -1].tolist())
        return self._has_halted

    def has_halted(self, *_: object, **__: object) -> bool:
        """The criterion beside a draft model, where it also sees tokens that are then rejected."""
        return self._has_halted

    def put(self, tokens: Tensor) -> None:
        """As a streamer, for the one row that a draft model serves."""
        if self._has_seen_prompt:
            for token in tokens.flatten().tolist():
                self._take([token])
        self._has_seen_prompt = True

    def end(self) -> None:
        pass

    def _take(self, tokens: Sequence[int]) -> None:
        for job, row, token in zip(self._jobs, self._rows, tokens, strict=True):
            # `generate` may run a step past the one at which it was told to stop.
            if job.is_over or self._has_halted:
                row.append(None)
            else:
                row.append(token)
                job.add(token, self._engine.end_tokens)
        self._has_halted = self._has_halted or self._stop.is_set() or self._should_regroup()

    def _should_regroup(self) -> bool:
        engine = self._engine
        if not (running := [job for job in self._jobs if not job.is_over]):
            return True
        self._lingered += len(running) < len(self._jobs)
        joining = min(engine.waiting_count, engine.batch - len(running))
        shrinks = self._lingered >= _LINGERING_STEPS
        if not (joining or shrinks):
            return False
        before, self._checked = self._checked, (len(running), joining)
        self.put_off += 1
        if before == self._checked and self.put_off % _STEPS_BETWEEN_CHECKS:
            return False
        chosen = engine.choose(running, engine.describe(self._cache, self._rows), self.put_off)
        assert chosen is not None
        return (shrinks or len(chosen[0]) > len(running)) and is_worth(*chosen, self.put_off)
