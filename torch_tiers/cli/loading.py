"""What `run` and `serve` share: a model with its draft and its adapter, in one budget."""

from __future__ import annotations

import argparse
import importlib.util
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_tiers import api, hardware
from torch_tiers._base.units import MiB, format_size
from torch_tiers.cli import options
from torch_tiers.cli.scores import is_classifier
from torch_tiers.errors import BudgetError, TiersError, printable
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.report import report

if TYPE_CHECKING:
    from torch_tiers.engine.scheduler import Scheduler
    from torch_tiers.integrations.huggingface.traits import Traits


@dataclass(frozen=True)
class Loaded:
    model: Any
    draft: Any
    before_bytes: int

    def scheduler(self, batch: int) -> Scheduler:
        """It keeps the prefixes of finished sequences."""
        from torch_tiers.engine.engine import Engine
        from torch_tiers.engine.scheduler import Scheduler
        from torch_tiers.engine.speculation.speculation import Speculation

        for model in filter(None, (self.model, self.draft)):
            Engine.of(model).keep_prefixes()
        engine = Engine.of(self.model)
        return Scheduler(engine, batch, Speculation.of(engine, self.draft))

    def peak_bytes(self) -> int:
        """What the process has added at most, since just before the load."""
        return hardware.peak_resident_bytes() - self.before_bytes


def ram_budget_bytes(keywords: dict[str, Any]) -> int:
    names = "gpu", "ram", "disk", "device"
    return BudgetOptions(*map(keywords.get, names)).resolve().ram_bytes


def load(
    arguments: argparse.Namespace, traits: Traits, keywords: dict[str, Any], ram_bytes: int
) -> Loaded:
    """`keywords` are those of `from_pretrained`."""
    keywords = keywords | {"optimize": not arguments.no_optimize}
    ends = list(traits.end_tokens)
    # Planning also imports the model's code, which is no part of the budget. Nor is peft's.
    plan = api.plan(arguments.model, **keywords)
    if traits.adapter is not None and importlib.util.find_spec("peft") is not None:
        importlib.import_module("peft")
    before_bytes = hardware.restart_peak()
    model, draft = _load_models(arguments, traits, keywords, ram_bytes, plan.least_ram_bytes)
    if model.can_generate():
        model.generation_config.eos_token_id = ends or None
    return Loaded(model, draft, before_bytes)


def _load_models(
    arguments: argparse.Namespace,
    traits: Traits,
    keywords: dict[str, Any],
    ram_bytes: int,
    least_bytes: int,
) -> tuple[Any, Any]:
    """The model and its draft, if it has one."""
    draft = None
    if arguments.draft is not None:
        draft, taken_bytes = _load_draft(arguments, traits, keywords, ram_bytes - least_bytes)
        keywords = keywords | {"ram": ram_bytes - taken_bytes}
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
    return model, draft


def _load_draft(
    arguments: argparse.Namespace, traits: Traits, keywords: dict[str, Any], spare_bytes: int
) -> tuple[Any, int]:
    """The draft model, wholly resident, and the RAM that it takes from the budget."""
    shared = ["context", "optimize", "offload_folder", "dtype"]
    own = {key: value for key, value in keywords.items() if key in shared}
    own.update(format="q4", gpu=0)
    plan = api.plan(arguments.draft, **own)
    held_bytes = plan.weight_bytes + plan.kv_cache_bytes
    held_bytes += max(held_bytes // 16, 8 * MiB)  # The margin that a budget keeps free.
    # A budget of its own bounds its chunks and prefixes. The threads and code in it are shared.
    own["ram"] = held_bytes + plan.least_ram_bytes
    taken_bytes = held_bytes + (plan.activation_bytes or 0)
    if taken_bytes > spare_bytes:
        raise BudgetError(
            f"The draft model needs {format_size(taken_bytes)}, and the budget has "
            f"{format_size(max(spare_bytes, 0))} to spare. Raise --ram or lower --context."
        )
    # --revision is the main model's.
    if len(api.load_tokenizer(arguments.draft)) != len(traits.tokenizer()):
        raise TiersError(
            f"{arguments.draft} has another vocabulary. Pick a draft of the same family."
        )
    return api.from_pretrained(
        arguments.draft, progress=options.progress_of(arguments), **own
    ), taken_bytes
