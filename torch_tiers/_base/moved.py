"""Keeps released pickles loading, though the classes and functions that they name have moved.

Pickle imports a module by its name, which imports this package first. So a finder that the package
installs can answer for modules that are gone. A name that was changed within a module that still
exists needs an alias there instead.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "torch_tiers"
# By the module that is gone: the one that has its names now.
_MODULES = {
    "decode.block": "fusion.block",
    "decode.prefill": "engine.prefill.planned_stack",
    "decode.stack": "fusion.block",
    "fusion.stack": "fusion.block",
    "integrations.huggingface.corpus": "loading.corpus",
    "integrations.huggingface.exporting": "integrations.huggingface.export",
    "integrations.huggingface.quantizer": "integrations.huggingface.tiers_config",
    "integrations.huggingface.source.corpus": "loading.corpus",
    "subclassing": "_base.mixins",
    "tiers.forecast": "tiers.plan.forecast",
    "tiers.hooks": "tiers.module.hooks",
    "tiers.policies": "tiers.plan.policies",
    "tiers.reporting": "tiers.module.report",
    "training.adamw": "training.optim.adamw",
    "training.attachment": "training.recompute.mixin",
    "training.estimates": "training.recompute.estimates",
    "training.recorder": "training.recompute.recorder",
    "training.strategies": "training.recompute.strategies",
}
_EMPTY_PACKAGES = frozenset({"decode"})
_RENAMED = {"StackFusion": "Fusion"}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = fullname.partition(".")
        if package != _PACKAGE or not (old in _MODULES or old in _EMPTY_PACKAGES):
            return None
        return ModuleSpec(fullname, self, is_package=old in _EMPTY_PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        if (new := _MODULES.get(module.__name__.partition(".")[2])) is not None:
            vars(module)["__getattr__"] = functools.partial(_look_up, f"{_PACKAGE}.{new}")


def _look_up(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{module}:{_RENAMED.get(name, name)}")


def answer_for_moved_modules() -> None:
    """Goes last among the finders, so that it is asked only for what no other has found."""
    sys.meta_path.append(_Finder())
