"""The activations of each model of a pipeline, from a dry run of the pipeline's own call."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

from torch_tiers._base.torch_private import without_modes
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.integrations.diffusers.pipeline import Components
from torch_tiers.loading.footprint.dry_run import meta_example, meta_twin
from torch_tiers.loading.footprint.live_bytes import with_heap_slack
from torch_tiers.loading.footprint.measure import EXAMPLE, UNKNOWN, Footprint, measuring
from torch_tiers.loading.footprint.training_pass import measure_training

# Later steps take no more memory. `strength` could leave none of two.
_SHORT_CALL = {"num_inference_steps": 2, "strength": 1.0, "output_type": "pt"}
_DROPPED = ("generator", "timesteps", "sigmas", "callback", "callback_on_step_end")
# These look at the finished picture through NumPy, which needs its values.
_LOOK_AT_PIXELS = ("safety_checker", "watermark")

_logger = logging.getLogger("torch_tiers")


def measure_turns(components: Components, example: Any, trained: str | None = None) -> Footprint:
    """`example` holds keywords of the pipeline's call. Without one, it takes its own defaults.

    A model's turn lasts until another begins, so it includes the scheduler's step. The model named
    `trained` is also planned for a training step on the arguments that the pipeline gives it.
    """
    if example is not None and not isinstance(example, Mapping):
        raise TiersError(
            'For a pipeline, example is the keywords of a call: {"prompt": "a cat", "height": 512}.'
        )
    pipeline, twins = components.pipeline, meta_twin(components)
    twin = copy.copy(pipeline)
    models = {name: m for name, m in twins.models.items() if name not in _LOOK_AT_PIXELS}
    schedulers = {n: copy.deepcopy(x) for n, x in pipeline.components.items() if "scheduler" in n}
    vars(twin).update(dict.fromkeys(vars(twin).keys() & _LOOK_AT_PIXELS) | models | schedulers)
    twin.set_progress_bar_config(disable=True)
    peaks: dict[str, int] = {}
    at_work = None

    def begin_turn(name: str | None, *_: Any) -> None:
        nonlocal at_work
        if name != at_work:
            if at_work is not None:
                peaks[at_work] = max(peaks.get(at_work, 0), with_heap_slack(counter.peak_bytes))
            at_work = name
            counter.restart_peak()

    for name, model in models.items():
        for part in (model, *model.children()):
            part.register_forward_pre_hook(functools.partial(begin_turn, name))
    calls: list[tuple[Any, Any]] = []
    if trained is not None:
        # Tensors that nothing counts, so that keeping them adds to no peak.
        def keep(_: object, args: Any, kwargs: Any) -> None:
            with without_modes():
                calls[:] = [meta_example((args, kwargs))]

        models[trained].register_forward_pre_hook(keep, with_kwargs=True)
    try:
        with measuring(twins) as counter:
            twin(**meta_example(_short_call(pipeline, example)))
    # A pipeline fails in its own way, on wrong arguments and on tensors without data.
    except Exception as error:
        begin_turn(None)
        # Once every model has run, what is left is to hand over the picture.
        if peaks.keys() != models.keys():
            _tell(pipeline, error, has_example=example is not None, has_begun=bool(peaks))
            peaks.clear()
    begin_turn(None)
    block_bytes = 0
    if trained is not None:
        if not peaks or not calls:
            raise TiersError(
                f"{type(pipeline).__name__} cannot run without data, so its training cannot be "
                f'planned. Load the one model, with subfolder="{trained}" and an example.'
            )
        step = measure_training(components.models[trained], *calls[0])
        peaks[trained], block_bytes = max(peaks[trained], step.activation_bytes), step.block_bytes
    if not peaks:
        return dataclasses.replace(UNKNOWN, turns={})
    occasion, remedy = EXAMPLE, "ask for a smaller picture"
    if example is None:
        occasion, remedy = "its default size", "pass a smaller picture as example"
    return Footprint(
        0, max(peaks.values()), block_bytes, turns=peaks, occasion=occasion, remedy=remedy
    )


def _short_call(pipeline: Any, example: Mapping[str, Any] | None) -> dict[str, Any]:
    takes = inspect.signature(pipeline.__call__).parameters
    call = {name: value for name, value in (example or {}).items() if name not in _DROPPED}
    if "prompt" in takes and not any(name.startswith("prompt") for name in call):
        call["prompt"] = "a photo"
    return call | {name: value for name, value in _SHORT_CALL.items() if name in takes}


def _tell(pipeline: Any, error: Exception, *, has_example: bool, has_begun: bool) -> None:
    name, reason = type(pipeline).__name__, f"{type(error).__name__}: {error}"
    if has_example and not has_begun and isinstance(error, (TypeError, ValueError)):
        raise TiersError(
            f"{name} does not run on the example ({reason}). Pass the keywords of a call."
        ) from error
    message = (
        f"{name} cannot run without data ({reason}), so its activations are not planned for. "
        "Weights give way as they grow."
    )
    if has_example:
        warnings.warn(message, TiersWarning, stacklevel=2)
    else:
        _logger.info("%s", message)
