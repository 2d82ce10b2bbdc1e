"""What `run` and `serve` share: a model with its draft and its adapter, in one budget."""

from __future__ import annotations

import argparse
import importlib.util
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_tiers import api, hardware
from torch_tiers.cli import options
from torch_tiers.cli.scores import is_classifier
from torch_tiers.engine.drafting import Drafting
from torch_tiers.errors import TiersError, printable
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.report import report

if TYPE_CHECKING:
    from torch_tiers.engine.scheduler import Scheduler
    from torch_tiers.integrations.huggingface.traits import Traits


@dataclass(frozen=True)
class Loaded:
    model: Any
    before_bytes: int

    def scheduler(self, batch: int) -> Scheduler:
        """It keeps the prefixes of finished sequences."""
        from torch_tiers.engine.engine import Engine
        from torch_tiers.engine.scheduler import Scheduler
        from torch_tiers.engine.speculation.speculation import Speculation

        for model in filter(None, (self.model, Drafting.of(self.model).draft)):
            Engine.of(model).keep_prefixes()
        engine = Engine.of(self.model)
        return Scheduler(engine, batch, Speculation.of(engine))

    def peak_bytes(self) -> int:
        """What the process has added at most, since just before the load."""
        return hardware.peak_resident_bytes() - self.before_bytes


def ram_budget_bytes(keywords: dict[str, Any]) -> int:
    names = "gpu", "ram", "disk", "device"
    return BudgetOptions(*map(keywords.get, names)).resolve().ram_bytes


def load(arguments: argparse.Namespace, traits: Traits, keywords: dict[str, Any]) -> Loaded:
    """`keywords` are those of `from_pretrained`."""
    keywords = keywords | {"optimize": not arguments.no_optimize}
    ends = list(traits.end_tokens)
    # Planning also imports the model's code, which is no part of the budget. Nor is peft's.
    api.plan(arguments.model, **keywords)
    if traits.adapter is not None and importlib.util.find_spec("peft") is not None:
        importlib.import_module("peft")
    before_bytes = hardware.restart_peak()
    model = _load_model(arguments, keywords)
    if model.can_generate():
        model.generation_config.eos_token_id = ends or None
    return Loaded(model, before_bytes)


def _load_model(arguments: argparse.Namespace, keywords: dict[str, Any]) -> Any:
    model = api.from_pretrained(
        arguments.model, progress=options.progress_of(arguments), **keywords
    )
    if not (model.can_generate() or (is_classifier(model) and arguments.module == "generate")):
        raise TiersError(f"{arguments.model} is a {type(model).__name__}, which writes no text.")
    cache = report(model).notes.get("cache", {})
    if cache.get("written") and not arguments.quiet:
        clear = "torch-tiers cache clear"
        if arguments.offload_folder:
            clear += f" --offload-folder {shlex.quote(arguments.offload_folder)}"
        print(printable(f"Wrote {cache['path']}. Remove it with: {clear}"), file=sys.stderr)
    return model
