"""A language model writes its own calibration text."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from torch_tiers._base.progress import Advance, progress_bar
from torch_tiers.errors import TiersError, worded
from torch_tiers.loading import corpus
from torch_tiers.loading.corpus import Example
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quality.random_gradient import draw

# Rows are short, and are joined into windows afterwards: attention then costs little, and many
# rows share each pass over the weights.
_LENGTH = 64
_SEED = 0


def shape(model: Any, tokens: int) -> tuple[int, int]:
    """The rows that are written, and the tokens in each."""
    length = corpus.window(model, _LENGTH)
    return min(-(-tokens // length), 2 * tokens // _LENGTH), length


def check_can_write(model: Any) -> None:
    if not corpus.is_causal(model):
        raise TiersError(
            f"{worded('calibration=True', '--calibration without a file')} needs a model that "
            f"continues a text, and {type(model).__name__} does not. "
            + worded("Pass texts or example inputs instead.", "Give it a text file.")
        )


def write_sample(model: Any, tokens: int, batch: int, progress: bool | None) -> list[Example]:
    """Plain sampling at temperature 1. Each row has its own chances, whatever the batch."""
    check_can_write(model)
    count, length = shape(model, tokens)
    generator = torch.Generator("cpu").manual_seed(_SEED)
    chances = torch.rand(count, length, generator=generator, device="cpu")
    size = model.get_input_embeddings().weight.shape[0]
    # Half start as a document does. The rest start anywhere, or all would read alike.
    starts = (chances[:, :1] * size).long().clamp_(max=size - 1)
    first = getattr(model.config.get_text_config(), "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < size:
        starts[::2] = first
    rows: list[torch.Tensor] = []
    own = model.generation_config
    try:
        # The model's own settings would narrow its choices, and stop at the end of a turn.
        model.generation_config = transformers.GenerationConfig(max_length=length, do_sample=False)
        with progress_bar("Calibrating: writing", count * (length - 1), progress) as advance:
            for ids, luck in zip(starts.split(batch), chances.split(batch), strict=True):
                ids = ids.to(model.device)
                chooser = transformers.LogitsProcessorList([_Chooser(luck, advance)])
                mask = torch.ones_like(ids)
                rows += model.generate(ids, attention_mask=mask, logits_processor=chooser).cpu()
                trim_heap()
    finally:
        model.generation_config = own
    return corpus.windows([torch.cat(rows)], model, model.device)


class _Chooser:
    """Leaves greedy search one token to take: that which the row's own chance has drawn."""

    def __init__(self, chances: torch.Tensor, advance: Advance) -> None:
        self._chances, self._advance = chances, advance

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = draw(scores.softmax(-1), self._chances[:, ids.shape[1]])
        self._advance(len(ids))
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)
