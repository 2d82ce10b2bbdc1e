"""In a dry run, stands in for the blocks of a kind that has been measured already."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.loading.footprint.dry_offload import DryOffload
from torch_tiers.loading.footprint.live_bytes import LiveBytes, tensors_among

# The first block of a kind may make something that all of them then share.
_MEASURED_CALLS = 2
_NUMBERING = re.compile(r"idx|index|layer_(id|num)|depth")
_LIKE_INPUT = -1


@dataclass(frozen=True)
class _Call:
    """What one call of a block added to the live bytes: at its peak, and beside its results."""

    peak_bytes: int
    kept_bytes: int
    results: list[int | None] | None
    """For each result, which input it is, or `_LIKE_INPUT`. None if they are anything else."""
    packing: type | None
    """Tuple or list, or None for a lone tensor."""
    offloaded_bytes: int


class BlockReplay:
    """Measures each call of `blocks`. With `skips`, most calls then only repeat an earlier one."""

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        counter: LiveBytes,
        offload: DryOffload | None = None,
        *,
        skips: bool,
    ) -> None:
        self.calls = self.largest_bytes = 0
        self._offload, self._repeated_bytes = offload, 0
        self._counter, self._skips = counter, skips
        self._measured: dict[Hashable, list[_Call]] = defaultdict(list)
        self._saved: list[Tensor] = []
        for block in blocks:
            vars(block)["forward"] = functools.partial(self._call, _kind(block), block.forward)

    @property
    def offloaded_bytes(self) -> int:
        """With what the calls that were only repeated would have offloaded."""
        return 0 if self._offload is None else self._offload.sent_bytes() + self._repeated_bytes

    def release(self) -> None:
        """Lets go of the graph, which the cycle through the blocks would keep for long."""
        self._saved.clear()

    def _call(self, kind: Hashable, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        inputs = tensors_among((*args, *kwargs.values()))
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        earlier = self._measured[kind, shapes]
        if self._skips and len(earlier) >= _MEASURED_CALLS and earlier[-1].results is not None:
            return self._repeat(earlier[-1], inputs)
        counter = self._counter
        before_bytes, peak_bytes = counter.live_bytes, counter.peak_bytes
        sent_bytes = self.offloaded_bytes
        counter.restart_peak()
        result = run(*args, **kwargs)
        added_bytes = counter.peak_bytes - before_bytes
        counter.peak_bytes = max(counter.peak_bytes, peak_bytes)
        self.largest_bytes = max(self.largest_bytes, added_bytes)
        packing = type(result) if type(result) in (tuple, list) else None
        results = _sources(result if packing else [result], inputs)
        new_bytes = results.count(_LIKE_INPUT) * inputs[0].nbytes if results else 0
        kept_bytes = max(counter.live_bytes - before_bytes - new_bytes, 0)
        earlier.append(
            _Call(added_bytes, kept_bytes, results, packing, self.offloaded_bytes - sent_bytes)
        )
        return result

    def _repeat(self, call: _Call, inputs: list[Tensor]) -> Any:
        counter = self._counter
        counter.peak_bytes = max(counter.peak_bytes, counter.live_bytes + call.peak_bytes)
        counter.live_bytes += call.kept_bytes
        self._repeated_bytes += call.offloaded_bytes
        if torch.is_grad_enabled() and self._offload is None:
            self._saved += inputs  # As a block that is recomputed would.
        results = [
            None if source is None else inputs[0].clone() if source < 0 else inputs[source]
            for source in call.results or ()
        ]
        return call.packing(results) if call.packing else results[0]


def _sources(results: Iterable[Any], inputs: list[Tensor]) -> list[int | None] | None:
    places = {id(tensor): index for index, tensor in enumerate(inputs)}
    like = [(tensor.shape, tensor.dtype) for tensor in inputs[:1]]
    sources: list[int | None] = []
    for result in results:
        if result is None or id(result) in places:
            sources.append(places.get(id(result)))
        elif isinstance(result, Tensor) and (result.shape, result.dtype) in like:
            sources.append(_LIKE_INPUT)
        else:
            return None
    return sources if inputs else None


def _kind(block: nn.Module) -> Hashable:
    """Equal for blocks with the same classes, shapes and settings, whatever their place."""

    def described(part: nn.Module) -> Hashable:
        settings = (
            (name, value)
            for name, value in vars(part).items()
            if type(value) in (bool, str) or (type(value) is int and not _NUMBERING.search(name))
        )
        weights = tensor_tables(part)[0].values()
        return type(part), *settings, *(weight.shape for weight in weights if weight is not None)

    return tuple(map(described, block.modules()))
