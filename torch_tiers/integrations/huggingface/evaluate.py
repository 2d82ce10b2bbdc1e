"""A converted language model against its original weights, one of them in memory at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import repeat
from typing import Any

import torch

from torch_tiers._base.paths import PathLike
from torch_tiers._base.progress import progress_bar
from torch_tiers._base.units import MiB
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.errors import StorageError, TiersError, option, worded
from torch_tiers.integrations.huggingface import loader
from torch_tiers.integrations.huggingface.load.model_plan import plan_load
from torch_tiers.integrations.huggingface.loader import LoadRequest
from torch_tiers.integrations.huggingface.traits import Traits
from torch_tiers.loading import corpus
from torch_tiers.loading.corpus import Corpus
from torch_tiers.loading.format_choice import as_stored
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.placement import Place, temporary_placement
from torch_tiers.quality.metrics import Quality, Tally, chunk_rows
from torch_tiers.quality.modules import too_small
from torch_tiers.quality.spool import Kept, Spool
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.report import report
from torch_tiers.tiers.plan.chunking import chunk_range
from torch_tiers.tiers.runtime.meter import Meter

# Measured: the pages that a dropped tokenizer leaves behind, and the chunks of a tally.
_OVERHEAD_BYTES = 24 * MiB
_CHARACTERS_AT_ONCE = 1 << 16
_SHARED_OPTIONS = "token", "cache_dir", "local_files_only"


def evaluate_model(
    source: PathLike,
    original_name: PathLike | None,
    text: Any,
    tokens: int | None,
    options: LoadOptions,
) -> Quality:
    """The original's logits wait on disk for those of the model that `options` describe."""
    if tokens is not None and (type(tokens) is not int or tokens < 2):
        raise TiersError(
            f"{option('tokens', tokens)} is not a whole number of 2 or more, or "
            f"{worded('None for all', 'all')}."
        )
    budget, progress = options.limits.resolve(), options.progress
    request = LoadRequest.open_to_run(source, options, budget)
    original = _open_original(request, source, original_name)
    outline = original.outline()
    if original.source.packed:
        raise TiersError(
            f"{original.source.name} is packed. Pass the float model as {option('original=')}."
        )
    if not corpus.is_causal(outline):
        raise TiersError(
            f"evaluate takes a model that continues a text, not {type(outline).__name__}."
        )
    context = corpus.window(outline, options.context)

    def plan_original(model: Any) -> LoadPlan:
        choice = as_stored(model, (), original.stored_dtype, is_reference=True)
        plan = plan_load(model, choice, LoadOptions(None, context=context), budget)
        return plan.with_reserve(ram_bytes=_OVERHEAD_BYTES)

    plan = plan_original(outline)
    (split := plan.split).check()
    converted = loader.check_budget(request)
    size = outline.get_output_embeddings().weight.shape[0]
    taken_bytes = split.file_bytes + converted.split.file_bytes
    disk_bytes = None if budget.disk_bytes is None else budget.disk_bytes - taken_bytes
    step = _step_tokens((plan, converted), context, size)
    window_bytes = sum(
        Spool.size(len(run), size, torch.float32) for run in torch.arange(context).split(step)
    )
    if disk_bytes is not None and disk_bytes < 2 * window_bytes:
        raise too_small(budget.spelled["disk"], "disk", taken_bytes + 2 * window_bytes, "evaluate")
    add_adapter = loader.adapter_step(original)
    meter = Meter(budget.ram_bytes)
    windows, is_whole = _windows(text, request.traits, outline, context, tokens)
    del outline, plan, converted

    def original_logits(batch: list[torch.Tensor], spool: Spool, place: Place) -> list[Kept]:
        model = original.build()
        plan = plan_original(model)
        plan.install_prefill(model, place(model, plan, meter, progress))
        add_adapter(model)
        return [
            *map(
                spool.keep, _logits(model, batch, step, "Original", progress), repeat(torch.float32)
            )
        ]

    def compare(batch: list[torch.Tensor], expected: list[Kept]) -> tuple[str | None, int, int]:
        model = loader.load_model(source, options)
        targets = (ids[at + 1 : at + step + 1] for ids in batch for at in range(0, len(ids), step))
        rounds = zip(targets, expected, strict=True)
        for logits in _logits(model, batch, step, "Converted", progress):
            ids, kept = next(rounds)
            if logits.shape[1] != kept.cols:
                raise TiersError(f"{original.source.name} has another vocabulary than this model.")
            for start in range(0, len(logits), rows := chunk_rows(kept.cols)):
                stop = start + rows
                tally.add(kept.read(start, stop), logits[start:stop], ids[start:stop])
            del logits
        summary = report(model)
        return summary.format, summary.weight_bytes, sum(x.numel() for x in model.parameters())

    tally = Tally()
    while windows:
        spool = Spool(0, budget.folder, disk_bytes)
        count = max(spool.capacity // window_bytes, 1)
        batch, windows = windows[:count], windows[count:]
        with temporary_placement() as place:
            expected = original_logits(batch, spool, place)
        with temporary_placement():
            format, weight_bytes, weights = compare(batch, expected)
        del expected
    measures = tally.kl, tally.top1, *tally.perplexities
    extent = tally.tokens, context, is_whole
    return Quality(*measures, *extent, format, weight_bytes, 8 * weight_bytes / weights)


def _open_original(request: LoadRequest, given: PathLike, name: PathLike | None) -> LoadRequest:
    """The float model that `name` or a packed folder names, or else the source itself, in fp32."""
    source, hf_options = request.source, dict(request.options.hf_options)
    adapter = request.traits.adapter
    if name is None and source.packed:
        metadata = StoredFile(source.weight_files()[0]).metadata
        name, adapter = metadata.get("source"), adapter or metadata.get("adapter")
        if not isinstance(name, str):
            raise StorageError(
                f"{source.name} does not name its source. Pass {option('original=')}."
            )
    if name is not None:
        hf_options = {key: hf_options[key] for key in _SHARED_OPTIONS if key in hf_options}
    hf_options["dtype"] = torch.float32
    kind = request.options.model_class
    options = LoadOptions(None, model_class=kind, adapter=adapter, hf_options=hf_options)
    try:
        return LoadRequest.open(name or given, options, request.budget)
    except StorageError as error:
        raise StorageError(
            f"The original cannot be opened; name it with {option('original=')}. {error}"
        ) from error


def _step_tokens(plans: Collection[LoadPlan], context: int, vocabulary: int) -> int:
    """How many tokens' logits exist at once. They may take a quarter of what the budget spares."""
    if any(plan.footprint.prefill is None for plan in plans):
        return context
    sizes = chunk_range(1)
    spare_bytes = min(plan.split.shared[plan.split.near] for plan in plans) // 4
    return max(n for n in sizes if n == sizes[0] or n * vocabulary * 4 <= spare_bytes)


def _logits(
    model: Any, windows: list[torch.Tensor], step: int, title: str, progress: bool | None
) -> Iterator[torch.Tensor]:
    """Of each `step` tokens in turn. They attend to a cache in the model's `kv_format`."""
    scheduler = Scheduler(Engine.of(model), most_running=1)
    with progress_bar(title, sum(map(len, windows)), progress) as advance:
        for window in windows:
            sequence = Sequence(window.tolist(), len(window), owner=None)
            for ids in window.split(step):
                yield scheduler.score(sequence, len(ids))
                advance(len(ids))


def _windows(
    text: Any, traits: Traits, model: Any, context: int, most: int | None
) -> tuple[list[torch.Tensor], bool]:
    """The start of the text in windows that do not overlap, and whether that is all of it."""
    data = Corpus.of(text, "text")
    if data is None or data.is_self_written or data.inputs:
        raise TiersError("text is a string, a path, token ids, or a list of those.")
    windows: list[torch.Tensor] = []
    left = torch.iinfo(torch.int64).max if most is None else most
    is_whole = True
    for row in _rows(data, traits, most):
        windows += corpus.check_tokens(row[:left], model).split(context)
        if (left := left - len(row)) < 0:
            is_whole = False
            break
    if all(len(window) < 2 for window in windows):
        raise TiersError("There is nothing to predict: text and context need 2 tokens or more.")
    return [window for window in windows if len(window)], is_whole


def _rows(data: Corpus, traits: Traits, most: int | None) -> Iterator[torch.Tensor]:
    yield from data.rows
    tokenizer: Any = data.texts and traits.tokenizer()
    for text in data.texts:
        # Only the start of a long text is tokenized, and a little more than is wanted.
        length = len(text) if most is None else _CHARACTERS_AT_ONCE
        while True:
            ids = tokenizer(text[:length], verbose=False)["input_ids"]
            if most is None or length >= len(text) or len(ids) > most + corpus.WINDOW:
                break
            length *= 2
        yield torch.tensor(ids, dtype=torch.long, device="cpu")
