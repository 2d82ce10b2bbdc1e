"""Methods of transformers' and diffusers' models that are replaced on the instance.

The class is left alone, so that it stays the one that the model's config names.
"""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

from torch import nn

from torch_tiers.quant import parameters


class ModelMethod:
    """Takes the place of one model's method `name`.

    It holds the model weakly, so that `del model` frees it at once. A shallow twin serves where
    the model has died between the look-up and the call, as in `load().save_pretrained(folder)`.
    """

    name: ClassVar[str]

    def __init__(self, model: Any, twin: Any) -> None:
        self._model, self._twin = weakref.ref(model), twin

    def __reduce__(self) -> Any:
        return type(self), (self.model, self._twin)

    @property
    def model(self) -> Any:
        return self._twin if (model := self._model()) is None else model

    @classmethod
    def install(cls, model: nn.Module) -> None:
        twin = object.__new__(type(model))
        vars(twin).update({k: v for k, v in vars(model).items() if not isinstance(v, ModelMethod)})
        vars(model)[cls.name] = cls(model, twin)

    @classmethod
    def remove(cls, model: nn.Module) -> bool:
        """Whether the model had it."""
        if had := isinstance(vars(model).get(cls.name), cls):
            del vars(model)[cls.name]
        return had


class _MemoryFootprint(ModelMethod):
    """The bytes as they are stored, on whichever tier. The model's own would count floats."""

    name = "get_memory_footprint"

    def __call__(self, return_buffers: bool = True) -> int:
        model = self.model
        tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
        return sum(map(parameters.stored_bytes, tensors))


def adapt(module: nn.Module) -> None:
    """Has each model in `module` tell its true size."""
    for model in module.modules():
        if hasattr(type(model), _MemoryFootprint.name):
            _MemoryFootprint.install(model)


def release(module: nn.Module) -> None:
    """Undoes `adapt`."""
    for model in module.modules():
        _MemoryFootprint.remove(model)
