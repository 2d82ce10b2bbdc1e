"""What `run` and `serve` share: a model with its draft and its adapter, in one budget."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_tiers import api, hardware
from torch_tiers._base import command
from torch_tiers._base.units import format_size
from torch_tiers.cli import options
from torch_tiers.cli.messages import complain
from torch_tiers.cli.parser import MOST_DEFAULT_CONTEXT
from torch_tiers.cli.scores import is_classifier
from torch_tiers.engine.drafting import Drafting
from torch_tiers.engine.sampling import Sampling
from torch_tiers.errors import TiersError, printable
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.report import report

if TYPE_CHECKING:
    from torch_tiers.chat.template import ChatTemplate
    from torch_tiers.engine.scheduler import Scheduler
    from torch_tiers.integrations.huggingface.traits import Traits

_LEAST_DEFAULT_CONTEXT, _SMALL_CONTEXT = 256, 1024
# For a config that names no limit. Mamba's dry run takes a step of Python for every token.
_UNSTATED_CONTEXT = 2048
_PLANNED = "planned"


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int
    """What the process has added at most, since just before the load."""
    ram_budget_bytes: int
    process_peak_bytes: int
    """With Python, the libraries and the tokenizer, which no budget counts."""

    def __str__(self) -> str:
        return (
            f"peak memory {format_size(self.peak_bytes)} of {format_size(self.ram_budget_bytes)}, "
            f"whole process {format_size(self.process_peak_bytes)}"
        )


@dataclass(frozen=True)
class Loaded:
    model: Any
    before_bytes: int
    ram_budget_bytes: int
    earlier_peak_bytes: int
    """Above `before_bytes` on a system that cannot restart the peak."""

    def scheduler(self, batch: int) -> Scheduler:
        """It keeps the prefixes of finished sequences."""
        from torch_tiers.engine.engine import Engine
        from torch_tiers.engine.scheduler import Scheduler
        from torch_tiers.engine.speculation.speculation import Speculation

        for model in filter(None, (self.model, Drafting.of(self.model).draft)):
            Engine.of(model).keep_prefixes()
        engine = Engine.of(self.model)
        return Scheduler(engine, batch, Speculation.of(engine))

    def sampling(self, arguments: argparse.Namespace) -> Sampling:
        """The flags, over the model's own settings."""
        config = self.model.generation_config
        own = 1.0 if config.temperature is None else config.temperature
        return Sampling(own if config.do_sample else 0.0).updated(arguments)

    def memory(self) -> MemoryUse:
        peak_bytes = hardware.peak_resident_bytes()
        added_bytes = peak_bytes - self.before_bytes
        if peak_bytes <= self.earlier_peak_bytes:  # It hides the model's, which the meter sampled.
            added_bytes = report(self.model).peak_bytes or 0
        return MemoryUse(added_bytes, self.ram_budget_bytes, peak_bytes)


def ram_budget_bytes(keywords: dict[str, Any]) -> int:
    names = "gpu", "ram", "disk", "device"
    return BudgetOptions(*map(keywords.get, names)).resolve().ram_bytes


@command.importing()
def chat_template(traits: Traits, *, needs_pictures: bool = False) -> ChatTemplate:
    """A model whose processor does not load still takes text, unless it `needs_pictures`."""
    from torch_tiers.chat.template import ChatTemplate

    tokenizer, processor = traits.tokenizer(), None
    try:
        processor = traits.processor()
    except TiersError as error:
        if needs_pictures:
            raise
        complain("warning", f"{error} Until then it takes no pictures.")
    return ChatTemplate(tokenizer, traits.end_tokens, processor)


def context_of(
    arguments: argparse.Namespace, keywords: dict[str, Any], least: int = _LEAST_DEFAULT_CONTEXT
) -> int:
    """`--context`, or else the model's limit, halved until the budget holds it or it is `least`.

    `keywords` are those of `from_pretrained`.
    """
    limit = context_limit(arguments)
    if arguments.context is not None:
        return min(arguments.context, limit or arguments.context)
    least = min(least, limit or least)

    def plan(context: int) -> Any:
        given: dict[str, Any] = {"context": context, "optimize": not arguments.no_optimize}
        command.memo()[_PLANNED] = True
        return api.plan(arguments.model, **keywords | given)

    # A cache in pages takes its room as it grows. Other memory would be idle from the start.
    small = functools.cache(lambda: plan(_SMALL_CONTEXT))

    def is_held(context: int) -> bool:
        if not (found := plan(context)).fits or context <= _SMALL_CONTEXT:
            return found.fits
        if found.format in ("int8", keywords.get("format")) and not _streamed_bytes(found):
            return True
        more_bytes = (found.activation_bytes or 0) - (small().activation_bytes or 0)
        idle_bytes = max(more_bytes, _streamed_bytes(found) - _streamed_bytes(small()))
        return idle_bytes <= found.weight_bytes // 32

    context = max(min(limit or _UNSTATED_CONTEXT, MOST_DEFAULT_CONTEXT), least)
    while context > least and not is_held(context):
        context = max(context // 2, least)
    return context


def _streamed_bytes(plan: Any) -> int:
    return plan.disk_bytes + plan.ram_bytes * bool(plan.gpu_budget_bytes)


def context_limit(arguments: argparse.Namespace) -> int | None:
    """The model's own."""
    from torch_tiers.integrations.huggingface.source.model_source import Source

    config = Source.open(arguments.model, **options.hub_options(arguments)).config
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def load(arguments: argparse.Namespace, traits: Traits, keywords: dict[str, Any]) -> Loaded:
    """`keywords` are those of `from_pretrained`."""
    keywords = keywords | {"optimize": not arguments.no_optimize}
    ends = list(traits.end_tokens)
    # Planning also imports the model's code, which is no part of the budget. Nor is peft's.
    if _PLANNED not in command.memo():
        api.plan(arguments.model, **keywords)
    if traits.adapter is not None and importlib.util.find_spec("peft") is not None:
        importlib.import_module("peft")
    ram_bytes, before_bytes = ram_budget_bytes(keywords), hardware.restart_peak()
    earlier_peak_bytes = hardware.peak_resident_bytes()
    model = _load_model(arguments, keywords)
    if model.can_generate():
        model.generation_config.eos_token_id = ends or None
    return Loaded(model, before_bytes, ram_bytes, earlier_peak_bytes)


def _load_model(arguments: argparse.Namespace, keywords: dict[str, Any]) -> Any:
    model = api.from_pretrained(
        arguments.model, progress=options.progress_of(arguments), **keywords
    )
    if not (model.can_generate() or (is_classifier(model) and arguments.module == "generate")):
        raise TiersError(f"{arguments.model} is a {type(model).__name__}, which writes no text.")
    if (taken := model.main_input_name) != "input_ids":
        raise TiersError(
            f"{arguments.model} is a {type(model).__name__}, which takes {taken} and not text. "
            "Open it in Python, with torch_tiers.from_pretrained."
        )
    cache = report(model).notes.get("cache", {})
    if cache.get("written") and not arguments.quiet:
        clear = "torch-tiers cache clear"
        if arguments.offload_folder:
            clear += f" --offload-folder {shlex.quote(arguments.offload_folder)}"
        print(printable(f"Wrote {cache['path']}. Remove it with: {clear}"), file=sys.stderr)
    return model
