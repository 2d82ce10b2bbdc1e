"""The activations of each model of a pipeline, from a dry run of the pipeline's own call."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.integrations.diffusers.pipeline import Components
from torch_tiers.tiers.module.dry_run import dry_run, hollow_copy, hollow_example
from torch_tiers.tiers.module.live_bytes import LiveBytes, with_heap_slack
from torch_tiers.tiers.module.turns import TurnSizes

# Later steps take no more memory. `strength` could leave none of two.
_SHORT_CALL = {"num_inference_steps": 2, "strength": 1.0, "output_type": "pt"}
_DROPPED = ("generator", "timesteps", "sigmas", "callback", "callback_on_step_end")
# These look at the finished picture through NumPy, which needs its values.
_LOOK_AT_PIXELS = ("safety_checker", "watermark")

_logger = logging.getLogger("torch_tiers")


def measure_turns(pipeline: Any, example: Any) -> TurnSizes:
    """`example` holds keywords of the pipeline's call. Without one, it takes its own defaults.

    No sizes come back for a pipeline that cannot run without data.
    """
    if example is not None and not isinstance(example, Mapping):
        raise TiersError(
            'For a pipeline, example is the keywords of a call: {"prompt": "a cat", "height": 512}.'
        )
    twin, hollow = copy.copy(pipeline), hollow_copy(Components(pipeline))
    models = {name: m for name, m in hollow.models.items() if name not in _LOOK_AT_PIXELS}
    schedulers = {n: copy.deepcopy(x) for n, x in pipeline.components.items() if "scheduler" in n}
    vars(twin).update(dict.fromkeys(vars(twin).keys() & _LOOK_AT_PIXELS) | models | schedulers)
    twin.set_progress_bar_config(disable=True)
    peaks = _Peaks()
    try:
        with dry_run(hollow) as counter:
            peaks.follow(models, counter)
            twin(**hollow_example(_short_call(pipeline, example)))
    # A pipeline fails in its own way, on wrong arguments and on tensors without data.
    except Exception as error:
        # Once every model has run, what is left is to hand over the picture.
        if peaks.found().keys() != models.keys():
            _tell(pipeline, error, has_example=example is not None, has_begun=bool(peaks.found()))
            return TurnSizes({})
    if example is None:
        return TurnSizes(peaks.found(), "its default size", "pass a smaller picture as example")
    return TurnSizes(peaks.found(), "the size of its example", "ask for a smaller picture")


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


class _Peaks:
    """A model's turn lasts until another begins, so it includes the scheduler's step."""

    def __init__(self) -> None:
        self._peaks: dict[str, int] = {}
        self._name: str | None = None
        self._counter = LiveBytes()

    def follow(self, models: Mapping[str, nn.Module], counter: LiveBytes) -> None:
        self._counter = counter
        for name, model in models.items():
            for part in (model, *model.children()):
                part.register_forward_pre_hook(functools.partial(self._begin, name))

    def found(self) -> dict[str, int]:
        if self._name is not None:
            nbytes = with_heap_slack(self._counter.peak_bytes)
            self._peaks[self._name] = max(self._peaks.get(self._name, 0), nbytes)
        return self._peaks

    def _begin(self, name: str, *_: Any) -> None:
        if name != self._name:
            self.found()
            self._name, self._counter.peak_bytes = name, self._counter.live_bytes
