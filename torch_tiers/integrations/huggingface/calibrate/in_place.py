"""Calibrating a transformers model that is in memory already, for `quantize`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_tiers._base import transformers_private
from torch_tiers.integrations.huggingface.calibrate import self_sample
from torch_tiers.integrations.huggingface.source.tokenizer import load_tokenizer
from torch_tiers.loading import corpus
from torch_tiers.loading.corpus import Corpus
from torch_tiers.quality.modules import quantize_calibrated
from torch_tiers.quality.recording import frozen
from torch_tiers.quant.selection import Formats, Skip


def quantize_model(model: Any, format: Formats, skip: Skip, data: Any) -> None:
    """`quantize` for a transformers model, which takes texts and `True` as well."""
    data, name = Corpus.of(data), model.config.name_or_path
    given = data.examples(model, lambda: load_tokenizer(name, {}), model.device)
    with frozen(model):
        tokens = data.own_tokens(model)
        written = self_sample.write_sample(model, tokens, 8, None) if tokens else []
    with _each_expert_by_itself(model):
        about = corpus.describe(given, written)
        quantize_calibrated(model, format, skip, given + written, about)


@contextlib.contextmanager
def _each_expert_by_itself(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    own = transformers_private.experts_implementation(config)
    transformers_private.set_experts_implementation(config, "eager")
    try:
        yield
    finally:
        transformers_private.set_experts_implementation(config, own)
