"""Keeps a fused path to the arguments for which it is proved."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Options


class KnownArguments:
    """Those that a probe has given. `probe_unread` raises if a module's code reads another one."""

    def __init__(
        self, understood: frozenset[str], probe_unread: Callable[[nn.Module, str], None]
    ) -> None:
        # transformers collects hidden states by hooks on the blocks themselves.
        self._harmless = understood | {"output_hidden_states"}
        self._read: set[str] = set()
        self._probe_unread = probe_unread

    def check(self, module: nn.Module, options: Options) -> None:
        """Any other argument is probed when it is first given."""
        if self._harmless.issuperset(options):
            return
        for name in options.keys() - self._harmless:
            value = options[name]
            if value is None or (value is False and name.startswith("output_")):
                continue
            if name.startswith("output_"):
                raise NotFusable(f"{name.removeprefix('output_')} are wanted as outputs")
            if name not in self._read and self._leaves_unread(module, name):
                self._harmless |= {name}
            else:
                self._read.add(name)
                raise NotFusable(f"the argument {name} is given")

    def _leaves_unread(self, module: nn.Module, name: str) -> bool:
        try:
            self._probe_unread(module, name)
        except NotFusable:
            return False
        return True
