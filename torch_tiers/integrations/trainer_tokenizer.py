"""The tokenizer that a `Trainer` has trained a model with, which a later save puts beside it.

A model does not know its tokenizer, and the source's may have another template or end token.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import transformers
from torch import nn

_tokenizers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def of(model: nn.Module) -> Any:
    """None if no `Trainer` with a tokenizer has trained it."""
    return _tokenizers.get(model)


@functools.cache
def watch_trainers() -> None:
    """Every `Trainer` has this callback. Importing it imports peft, so wait for that."""
    flow: Any = transformers.DefaultFlowCallback
    begin = flow.on_train_begin

    @functools.wraps(begin)
    def on_train_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        model, tokenizer = kwargs.get("model"), kwargs.get("processing_class")
        if model is not None and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            for part in model.modules():
                if isinstance(part, transformers.PreTrainedModel):
                    _tokenizers[part] = tokenizer
        return begin(self, *args, **kwargs)

    flow.on_train_begin = on_train_begin
