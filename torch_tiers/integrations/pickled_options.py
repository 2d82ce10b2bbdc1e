"""What a pickled module remembers of our calls, and how they are made again when it opens.

The names and values of the options are a stored format: later releases must read them.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from types import FunctionType
from typing import Any

from torch import nn

from torch_tiers._base.mixins import add_mixin, mixins_of
from torch_tiers._base.notes import read_notes
from torch_tiers.engine import drafting
from torch_tiers.errors import TiersError
from torch_tiers.integrations import bitsandbytes, distributed, model_methods
from torch_tiers.tiers.module import hooks
from torch_tiers.training.recompute import mixin as recompute
from torch_tiers.training.recompute.checkpoint import checkpoint

_Dict = dict[str, Any]
_SCORING = "torch_tiers.integrations.huggingface.scoring"  # Importing it imports transformers.


def is_ours(module: nn.Module) -> bool:
    """Whether any call of ours has left something on the module itself."""
    own = vars(module).items()
    return any(name.startswith("_tiers_") or _is_derived(name, value) for name, value in own)


def _is_derived(name: str, value: object) -> bool:
    """Whether an attribute is one of our objects, and not one that the user has put there."""
    if isinstance(value, model_methods.ModelMethod):
        return True
    if name.startswith("_tiers_") or name in (distributed.DDP_IGNORED_NAMES, "hf_quantizer"):
        return _is_our_class(type(value))
    return _is_our_loss(value)


def _is_our_loss(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__module__ == _SCORING


def split(module: nn.Module, values: _Dict) -> tuple[_Dict, _Dict]:
    """The module's state as a plain module would have it, and the options that give the rest."""
    derived = {name: values.pop(name) for name in list(values) if _is_derived(name, values[name])}
    _drop_hooks(values)
    options: _Dict = {}
    if foreign := [each for each in mixins_of(module) if not _is_our_class(each)]:
        options["mixins"] = foreign
    if bitsandbytes.is_taken_over(module):
        options["bitsandbytes"] = True
    if (names := derived.get(distributed.DDP_IGNORED_NAMES)) is not None:
        options["ddp_ignored_names"] = names.others
    if any(isinstance(value, model_methods.ModelMethod) for value in derived.values()):
        options["methods"] = True
    if any(map(_is_our_loss, derived.values())):
        options["chunked_scoring"] = True
    if drafting.KEY in derived and not derived[drafting.KEY].is_on:
        options["speculate"] = False
    if "hf_quantizer" in derived:
        options["quantizer"] = vars(derived["hf_quantizer"])
    return values, options | _noted_options(module)


def _is_our_class(cls: type) -> bool:
    return cls.__module__.startswith("torch_tiers.")


def _drop_hooks(values: _Dict) -> None:
    """Ours stay, idle, beside hooks of the user's, whose handles must go on naming their table."""
    ours = {handle.id for handle in values.get(hooks.HANDLES, ())}
    tables = {n: t for n, t in values.items() if type(t) is OrderedDict and ours & t.keys()}
    if all(table.keys() <= ours for table in tables.values()):
        values.pop(hooks.HANDLES, None)
        values.update({name: OrderedDict() for name in tables})


def _noted_options(module: nn.Module) -> _Dict:
    """Of the calls that change the modules inside too. The one they were given has a note."""
    noted = read_notes(module)
    options: _Dict = {}
    if "checkpoint" in noted and (recorder := recompute.recorder_in(module)) is not None:
        options["checkpoint"] = recorder.options
    if "context" in noted:
        from torch_tiers.engine.prefill import planned_stack

        if (plan := planned_stack.plan_of(module)) is not None:
            options["prefill"] = dataclasses.asdict(plan)
    if "fusion" in noted:
        options["fused"] = True
    if "native_backward" in noted:
        options["native_backward"] = True
    if "loss" in noted:
        from torch_tiers.integrations.huggingface import loss

        if (chunk_bytes := loss.chunk_bytes_of(module)) is not None:
            options["loss_chunk_bytes"] = chunk_bytes
    return options


def apply(module: nn.Module, options: _Dict) -> None:
    """The modules inside have their state and options by now."""
    if unknown := options.keys() - _APPLY.keys():
        raise TiersError(
            f"This pickle has the option {min(unknown)!r} of a later release. Upgrade torch_tiers."
        )
    for name, function in _APPLY.items():
        if name in options:
            function(module, options[name])


def _mixins(module: nn.Module, mixins: list[type]) -> None:
    for mixin in reversed(mixins):
        add_mixin(module, mixin)


def _ddp_ignored_names(module: nn.Module, names: list[str]) -> None:
    vars(module)[distributed.DDP_IGNORED_NAMES] = names
    distributed.adapt(module)


def _methods(module: nn.Module, _: bool) -> None:
    if any(cls.__module__.startswith("transformers.") for cls in type(module).__mro__):
        from torch_tiers.integrations.huggingface import patches

        patches.apply(module)
    else:
        model_methods.adapt(module)


def _chunked_scoring(module: nn.Module, _: bool) -> None:
    from torch_tiers.integrations.huggingface import scoring

    scoring.use_chunked_scoring(module)


def _quantizer(module: nn.Module, attributes: _Dict) -> None:
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(attributes["quantization_config"])
    vars(quantizer).update(attributes)
    vars(module)["hf_quantizer"] = quantizer


def _prefill(module: nn.Module, plan: _Dict) -> None:
    from torch_tiers.engine.prefill import planned_stack
    from torch_tiers.tiers.plan.chunking import ChunkCosts

    fields: _Dict = plan | {"costs": ChunkCosts(**plan["costs"])}
    planned_stack.install(module, None, planned_stack.PrefillPlan(**fields))


def _fused(module: nn.Module, _: bool) -> None:
    from torch_tiers.fusion.fuse import fuse

    fuse(module)


def _native_backward(module: nn.Module, _: bool) -> None:
    from torch_tiers.fusion.training.block import fuse_training

    fuse_training(module)


def _speculate(module: nn.Module, is_on: bool) -> None:
    vars(module)[drafting.KEY] = drafting.Drafting(is_on)


def _chunked_loss(module: nn.Module, chunk_bytes: int) -> None:
    from torch_tiers.integrations.huggingface import loss

    loss.use_chunked_loss(module, chunk_bytes)


_APPLY: _Dict = {
    "mixins": _mixins,
    "bitsandbytes": lambda module, _: bitsandbytes.mark_taken_over(module),
    "quantizer": _quantizer,
    "methods": _methods,
    "ddp_ignored_names": _ddp_ignored_names,
    "chunked_scoring": _chunked_scoring,
    "fused": _fused,
    "prefill": _prefill,
    "speculate": _speculate,
    "native_backward": _native_backward,
    "checkpoint": lambda module, options: checkpoint(module, **options),
    "loss_chunk_bytes": _chunked_loss,
}
