"""Methods of transformers' and diffusers' models that are replaced on the instance.

The class is left alone, so that it stays the one that the model's config names.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any, ClassVar

from torch import nn

from torch_tiers._base import pickling
from torch_tiers._base.notes import drop_notes
from torch_tiers.engine import drafting
from torch_tiers.engine.prefill.call_hints import generating
from torch_tiers.quant import parameters
from torch_tiers.storage import prompt_cache
from torch_tiers.tiers.module import hooks


class ModelMethod:
    """Takes the place of one model's method `name`.

    It holds the model weakly, so that `del model` frees it at once. A twin with the same `__dict__`
    serves where the model has died between the look-up and the call, as in `load().generate(ids)`.
    """

    name: ClassVar[str]

    def __init__(self, model: Any, _pickled_twin: Any = None) -> None:
        pickling.register(type(model))
        self._twin, name = object.__new__(type(model)), self.name
        object.__setattr__(self._twin, "__dict__", state := vars(model))
        # The dict holds this method, which holds the dict. The model's death ends that cycle.
        self._model = weakref.ref(model, lambda _: state.pop(name, None))
        self.__name__, self.__doc__ = name, getattr(type(model), name).__doc__

    def __reduce__(self) -> Any:
        return type(self), (self.model,)

    @property
    def model(self) -> Any:
        return self._twin if (model := self._model()) is None else model

    @classmethod
    def install(cls, model: nn.Module) -> None:
        vars(model)[cls.name] = cls(model)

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


class _Generate(ModelMethod):
    """One job for the governor. A warning at the first token too many would name too little."""

    name = "generate"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.model), self.name).__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch_tiers.engine.generate import generate  # It imports transformers.

        with hooks.job(model := self.model), generating(model, args, kwargs):
            return generate(model, *args, **kwargs)


class _GenerateBatch(_Generate):
    """transformers' own would size its cache by the machine's memory, and not by the budget."""

    name = "generate_batch"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch_tiers.engine.generate_batch import generate_batch

        return generate_batch(self.model, *args, **kwargs)


def adapt(module: nn.Module) -> None:
    """Has each model in `module` tell its true size, and generate as one job."""
    for part in (module, *(part for part in module.modules() if hooks.HANDLES in vars(part))):
        pickling.register(type(part))
    for model in module.modules():
        if hasattr(type(model), _MemoryFootprint.name):
            _MemoryFootprint.install(model)
            # A repository's own way to generate is set on the instance too, and stays.
            for method in _Generate, _GenerateBatch:
                if hasattr(type(model), method.name) and method.name not in vars(model):
                    method.install(model)


def release(module: nn.Module) -> None:
    """Undoes `adapt`."""
    for model in module.modules():
        _MemoryFootprint.remove(model)
        _Generate.remove(model)
        _GenerateBatch.remove(model)
        vars(model).pop("_tiers_engine", None)
        vars(model).pop(prompt_cache.KEY, None)
        vars(model).pop(drafting.KEY, None)
        drop_notes(model, "engine")
