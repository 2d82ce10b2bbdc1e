"""A live pipeline as one module, so that what is done to a module can be done to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torch_tiers._base import diffusers_private
from torch_tiers._base.notes import drop_notes, notes, read_notes


class Components(nn.Module):
    """Holds a pipeline's models under their names, for the length of one call."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.pipeline = pipeline
        for name, component in pipeline.components.items():
            if isinstance(component, nn.Module):
                self.add_module(name, component)

    @property
    def models(self) -> dict[str, nn.Module]:
        return dict(self.named_children())


def module_of(target: Any) -> nn.Module:
    """A pipeline's models together, or else the target itself."""
    return Components(target) if diffusers_private.is_pipeline(target) else target


def models_of(target: Any) -> list[nn.Module]:
    module = module_of(target)
    return list(module.children()) if isinstance(module, Components) else [module]


@contextmanager
def changing(target: Any) -> Iterator[nn.Module]:
    """As `module_of`, for a call that leaves notes."""
    yield (module := module_of(target))
    share_notes(module)


def share_notes(module: nn.Module) -> None:
    """Gives each model of a pipeline the notes that concern it."""
    if not isinstance(module, Components):
        return
    for name, model in module.models.items():
        for topic, note in read_notes(module).items():
            if topic == "skipped":
                own = (each for each in note if each.startswith(f"{name}."))
                note = {each.removeprefix(f"{name}."): note[each] for each in own}
            elif topic == "format":
                drop_notes(model, "chosen", "calibration")
            notes(model)[topic] = note
