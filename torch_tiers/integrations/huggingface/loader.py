"""The loader of transformers models: open, choose formats, plan, convert, place.

`from_pretrained` and `evaluate` take all five steps, in `load_model`. `plan` stops after the third.
`convert` takes the first two and writes a folder. Under a `TiersConfig`, transformers finds the
files and builds the model, and the other steps are the same.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_tiers import training
from torch_tiers._base.notes import notes
from torch_tiers._base.paths import PathLike
from torch_tiers.errors import TiersError
from torch_tiers.fusion.optimize import optimize_module
from torch_tiers.integrations import distributed
from torch_tiers.integrations.huggingface import export
from torch_tiers.integrations.huggingface.calibrate.calibrator import Calibrator
from torch_tiers.integrations.huggingface.load import auto_format, cache_entries
from torch_tiers.integrations.huggingface.load.conversion import convert_to_cache
from torch_tiers.integrations.huggingface.load.format_choice import FormatChoice
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan, plan_load
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.load.placement import place
from torch_tiers.integrations.huggingface.load.request import LoadRequest
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.scoring import use_chunked_scoring
from torch_tiers.integrations.peft import recording
from torch_tiers.integrations.peft.adapter import Adapter
from torch_tiers.tiers.module.needs import measure_activations
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store
from torch_tiers.training.leftovers import refuse_training_leftovers
from torch_tiers.training.recompute.planned import Planned


def load_model(name: PathLike, options: LoadOptions) -> Any:
    """The model with its weights on the tiers, loaded within the budget."""
    budget = options.limits.resolve()
    meter = Meter(budget.ram_bytes)
    request = LoadRequest.open_to_run(name, options, budget)
    check_budget(request)
    with meter.paused():
        request.source.weight_files()
        add_adapter = adapter_step(request)
    model = request.build()
    finish_load(request, model, meter)
    add_adapter(model)
    return model


def adapter_step(request: LoadRequest) -> Callable[[Any], None]:
    """Checks the adapter, if there is one, and gives the function that puts it on the model."""
    if (folder := request.traits.adapter) is None:
        return lambda _: None
    if importlib.util.find_spec("peft") is None:
        raise TiersError(f"The adapter in {folder} needs peft. Run: pip install peft")
    from torch_tiers.integrations.peft.attach import attach

    adapter = Adapter.open(folder)

    def add(model: Any) -> None:
        attach(model, adapter, trainable=request.options.training)
        request.traits.apply(model)
        notes(model)["adapter"] = str(folder)

    return add


def finish_load(request: LoadRequest, model: Any, meter: Meter) -> None:
    """The steps after opening."""
    options = request.options
    if (rounding := request.traits.rounding) is not None:
        rounding.check_values(model)
    choice, calibrated = choose_and_calibrate(request, model)
    if rounding is not None and options.calibration is None and not request.keeps_quantized:
        calibrated |= rounding.weights(choice.layouts)

    plan = request.plan(model, choice)
    if plan.split.problem() is not None:
        check_budget(request)
        plan = plan.as_promised()
        plan.split.check()
    if choice.chosen and not request.keeps_quantized and options.progress is not False:
        print(f"torch_tiers: format auto chose {choice.chosen}.", file=sys.stderr)

    cached = convert_to_cache(request, plan, calibrated)
    converted = calibrated | (cached.tensors if cached else {})

    is_converting = cached is None and request.saved_note is None
    store = place(model, plan, converted, meter, options.progress if is_converting else False)

    _finish(model, store, plan, options, _origin(request, cached))


def plan_model(name: PathLike, options: LoadOptions) -> Plan:
    """What `load_model` would do, from the config alone."""
    request = LoadRequest.open_to_run(name, options, options.limits.resolve(described=True))
    model = request.outline()
    choice = request.choose_formats(model)
    calibrator = Calibrator.of(request, choice)
    if calibrator is not None:
        choice, is_done = calibrator.known(functools.partial(request.choose_formats, model))
        calibrator = None if is_done else calibrator
    plan = request.plan(model, choice)
    problem = calibrator.problem(plan.split.least_ram_bytes) if calibrator else None
    shown = plan.forecast(model, request.original_bytes(choice))
    return dataclasses.replace(shown, fits=False, problem=str(problem)) if problem else shown


def check_budget(request: LoadRequest) -> LoadPlan:
    """Plans from the config alone, so that a hopeless budget is refused before any download."""
    model = request.outline()
    plan = request.plan(model, request.choose_formats(model))
    calibrator = Calibrator.of(request, plan.choice)
    if calibrator is not None:
        _, is_done = calibrator.known(functools.partial(request.choose_formats, model))
        if not is_done and (problem := calibrator.problem(plan.split.least_ram_bytes)):
            raise problem
    plan.split.check()
    return plan


def choose_and_calibrate(
    request: LoadRequest, model: Any
) -> tuple[FormatChoice, dict[str, torch.Tensor]]:
    """The final formats of a built model, and those of its weights that are calibrated."""
    choice = request.choose_formats(model)
    if (calibrator := Calibrator.of(request, choice)) is not None:
        return calibrator.run(functools.partial(request.choose_formats, model))
    if request.options.calibration is not None:
        unused = {"data": "not used, since no weight would gain from it"}
        choice = dataclasses.replace(choice, calibration=unused)
    return choice, {}


def finish_from_memory(model: Any, options: LoadOptions) -> None:
    """As `finish_load`, for weights that come from no file and so have no entry in the cache."""
    if options.calibration is not None:
        raise TiersError("calibration needs a checkpoint in files, not a state_dict.")
    budget = options.limits.resolve()
    meter = Meter(budget.ram_bytes)
    choice = auto_format.choose_formats(model, options, budget, model.dtype)
    plan = plan_load(model, choice, options, budget)
    _finish(model, place(model, plan, {}, meter, False), plan, options, {})


def _origin(request: LoadRequest, cached: cache_entries.Cached | None) -> dict[str, Any]:
    """The notes on where the weights came from."""
    source = {"name": request.source.name, **request.source.repository.options}
    source.pop("token", None)
    cache = {"cache": {"path": str(cached.path), "written": cached.is_new}} if cached else {}
    return {"source": source, **cache}


def _finish(
    model: Any, store: Store, plan: LoadPlan, options: LoadOptions, origin: dict[str, Any]
) -> None:
    """What follows once the weights are in place."""
    notes(model).update(plan.choice.note)
    if options.training:
        store.plan_for_training()
        _prepare_training(model, plan, options.batch * options.context)
        if options.format == "auto" and not options.skip:
            refuse_training_leftovers(model)
    elif options.example is not None and plan.footprint.is_bound:
        # This tells an example that needs its data from one that is wrong.
        measure_activations(model, options.example)
    use_chunked_scoring(model)
    notes(model).update(origin)
    if options.optimize and not options.training:
        optimize_module(model, compile=False)
    plan.install_prefill(model, store)
    recording.mark_auto(model, options.format == "auto" and options.bits is None)
    export.adapt(model)
    distributed.adapt(model)


def _prepare_training(model: Any, plan: LoadPlan, tokens: int) -> None:
    """Activations may take what the budget leaves over, and the rest is recomputed."""
    strategy = Planned(model, plan.split, plan.footprint.block_bytes, tokens)
    notes(model)["activation_bytes"] = plan.footprint.activation_bytes + strategy.least_bytes
    training.checkpoint(model, strategy)
    if model.get_output_embeddings() is not None:
        use_chunked_loss(model)
    model.train()
