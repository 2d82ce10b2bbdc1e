"""`measuring` counts a module's memory for every kind of load, and a `Footprint` tells it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.hardware.nested import move
from torch_tiers.loading.footprint.dry_run import dry_run, meta_example, meta_twin
from torch_tiers.loading.footprint.live_bytes import LiveBytes, with_heap_slack
from torch_tiers.tiers.module.needs import call_with
from torch_tiers.tiers.plan.budget_split import MEASURED, CacheNeeds, MemoryNeeds

if TYPE_CHECKING:
    from torch_tiers.engine.prefill.planned_stack import PrefillPlan

EXAMPLE = "the size of its example"
_NO_PAGES = CacheNeeds()


@dataclass(frozen=True)
class Footprint:
    """`kv_bytes + activation_bytes` is the peak, and `basis` says how it was found."""

    kv_bytes: int
    activation_bytes: int
    block_bytes: int = 0
    """The most that one block adds. In training that is what it saves if it is not recomputed."""
    blocks: int = 0
    basis: str = MEASURED
    pictures: int = 0
    """For each sample, how many pictures or tiles were assumed for want of an example."""
    cache: CacheNeeds = _NO_PAGES
    prefill: PrefillPlan | None = None
    """Unless prompts go whole. `activation_bytes` are then those of the least chunk."""
    why_whole: str | None = None
    lazy_rows: int = 0
    """That of the workload, if the model needs `limit_logits` to stay within this footprint."""
    turns: Mapping[str, int] | None = None
    """Where the module's children take turns, the activations of each that was seen to run."""
    occasion: str = ""
    remedy: str = ""
    """For a refusal: what this was measured at, and how to need less."""
    in_pieces: bool = False
    """Whether training must cut the blocks' parts along the sequence to stay within this."""
    offloaded_bytes: int = 0
    """The saved activations that it must send to the disk besides."""
    least_activation_bytes: int | None = None
    """What training would take with both, where the budget has no need of them."""

    @property
    def is_bound(self) -> bool:
        return not self.basis.startswith(MEASURED)

    @property
    def peak_bytes(self) -> int:
        return self.kv_bytes + self.activation_bytes

    def added_to(self, needs: MemoryNeeds) -> MemoryNeeds:
        """The room that only a prompt or the largest turn needs holds weights in between."""
        if not self.basis:
            return needs
        idle_bytes = min(self.turns.values()) if self.turns else self.activation_bytes
        if self.prefill is not None:
            idle_bytes = self.prefill.costs.activation_bytes(self.prefill.costs.batch, 1, 1)
        least_bytes = self.least_activation_bytes or self.activation_bytes
        return dataclasses.replace(
            needs,
            kv_bytes=self.kv_bytes,
            cache=self.cache,
            activation_bytes=self.activation_bytes,
            lent_activation_bytes=max(self.activation_bytes - idle_bytes, 0),
            occasion=self.occasion,
            remedy=self.remedy,
            basis=self.basis,
            offloaded_bytes=self.offloaded_bytes,
            spared_bytes=max(self.activation_bytes - least_bytes, 0),
        )

    def covering(self, other: Footprint) -> Footprint:
        """Enough for this work or for the other."""
        kv_bytes = max(self.kv_bytes, other.kv_bytes)
        activation_bytes = max(self.peak_bytes, other.peak_bytes) - kv_bytes
        if self.prefill is not None:
            # The pages may have spilled, and then leave no room for other work.
            kv_bytes = self.kv_bytes
            activation_bytes = max(self.activation_bytes, other.activation_bytes)
        return dataclasses.replace(
            self,
            kv_bytes=kv_bytes,
            activation_bytes=activation_bytes,
            block_bytes=max(self.block_bytes, other.block_bytes),
            blocks=max(self.blocks, other.blocks),
            offloaded_bytes=max(self.offloaded_bytes, other.offloaded_bytes),
        )


UNKNOWN = Footprint(0, 0, basis="")
"""A share of the budget is then kept for the activations."""


@contextlib.contextmanager
def measuring(
    module: nn.Module, *, real_bytes: int = MiB, cuda_major: int | None = None
) -> Iterator[LiveBytes]:
    """Counts what the module takes in the block, without gradients and in eval mode.

    A module with no values, such as a `meta_twin`, has a dry run in the mode that it is in.
    """
    if _has_no_values(module):
        with dry_run(module, real_bytes, cuda_major) as counter:
            yield counter
        return
    modes = [(part, part.training) for part in module.modules()]
    counter = LiveBytes([*module.eval().parameters(), *module.buffers()])
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), counter:
            yield counter
    finally:
        for part, training in modes:
            part.training = training


def measure_example(module: nn.Module, example: Any) -> Footprint:
    """Of one call on `example`, if there is one. The module is left as it was."""
    if example is None:
        return UNKNOWN
    is_dry, devices = _has_no_values(module), {weight.device for weight in module.parameters()}
    try:
        if is_dry:
            module = meta_twin(module)
        elif len(devices) == 1:
            example = move(example, *devices)
        with measuring(module) as counter:
            call_with(module, meta_example(example) if is_dry else example)
    except TiersError:
        raise
    except Exception as error:
        raise TiersError(
            f"{type(module).__name__} does not run on the example ({type(error).__name__}: "
            f"{error}). Pass a tensor, a tuple of arguments, or a dict of keyword arguments."
        ) from error
    return Footprint(0, with_heap_slack(counter.peak_bytes), occasion=EXAMPLE)


def _has_no_values(module: nn.Module) -> bool:
    return {weight.is_meta for weight in module.parameters()} == {True}
