"""Turns of text through a model's chat template, timed."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers.errors import TiersError
from torch_tiers.tiers.reporting import report


@dataclass(frozen=True)
class Answer:
    """The rates are those of decoding, after the pass over the prompt."""

    text: str
    tokens: int
    tokens_per_s: float
    bytes_read_per_token: int


class Conversation:
    """Keeps the earlier turns, where the tokenizer has a chat template, for as long as they fit."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def encode(self, text: str) -> list[int]:
        messages = [*self._opening, *self._turns, {"role": "user", "content": text}]
        if not self._tokenizer.chat_template:
            return self._tokenizer("\n".join(m["content"] for m in (*self._opening, messages[-1])))[
                "input_ids"
            ]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
            "input_ids"
        ]

    def answer(
        self,
        model: Any,
        text: str,
        *,
        context: int,
        max_new_tokens: int,
        temperature: float,
        draft: Any,
        echo: bool,
    ) -> Answer:
        context = min(context, getattr(model.config, "max_position_embeddings", None) or context)
        while (
            len(ids := self.encode(text)) + min(max_new_tokens, context // 2) > context
            and self._turns
        ):
            del self._turns[:2]
        check_fit(len(ids), context)
        inputs = torch.tensor([ids], device=model.device)
        sampling: dict[str, Any] = {"do_sample": temperature > 0}
        if temperature > 0:
            sampling["temperature"] = temperature
        if model.generation_config.pad_token_id is None:
            sampling["pad_token_id"] = self._tokenizer.eos_token_id
        stream = _Stream(model, self._tokenizer, echo)
        with torch.inference_mode():
            model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(max_new_tokens, context - len(ids)),
                max_length=None,
                assistant_model=draft,
                streamer=stream,
                **sampling,
            )
        answer = stream.result()
        self._turns += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": answer.text},
        ]
        return answer


def check_fit(tokens: int, context: int) -> None:
    if tokens >= context:
        raise TiersError(
            f"The prompt has {tokens} tokens, and the context holds {context}. "
            "Raise --context, or shorten the prompt."
        )


class _Stream:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self, model: Any, tokenizer: Any, echo: bool) -> None:
        from transformers import TextStreamer

        self._model, self._tokenizer = model, tokenizer
        self._printer = TextStreamer(tokenizer, skip_special_tokens=True) if echo else None
        self._steps: list[list[int]] = []
        self._marks: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self._steps.append(value.flatten().tolist())
        if len(self._steps) <= 2:
            self._mark()
        if len(self._steps) > 1 and self._printer is not None:
            self._printer.put(value)

    def end(self) -> None:
        self._mark()
        if self._printer is not None:
            self._printer.end()

    def result(self) -> Answer:
        ids = [token for step in self._steps[1:] for token in step]
        # An answer of one step has no decoding to time apart from its prompt.
        first = 1 if len(self._steps) > 2 else 0
        count = max(sum(map(len, self._steps[first + 1 :])), 1)
        (start_s, start_bytes), (stop_s, stop_bytes) = self._marks[first], self._marks[-1]
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return Answer(
            text, len(ids), count / (stop_s - start_s), (stop_bytes - start_bytes) // count
        )

    def _mark(self) -> None:
        self._marks.append((time.perf_counter(), report(self._model).bytes_read))
