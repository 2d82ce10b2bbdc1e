"""Every private name of peft that the package uses, so that a new one is checked here."""

from __future__ import annotations

import sys

from torch_tiers.errors import TiersError

_SWITCHES = "_disable_adapters", "_active_adapter", "merged_adapters", "scaling"


def switch_names(layer: object) -> tuple[str, ...]:
    """Those that say what a LoRA layer adds. Its properties are too slow to ask at each token."""
    if missing := [name for name in _SWITCHES if not hasattr(layer, name)]:
        raise TiersError(
            f"peft {sys.modules['peft'].__version__} has no {missing[0]}, which torch_tiers relies "
            "on. Upgrade torch-tiers, or load the model with optimize=False."
        )
    return _SWITCHES
