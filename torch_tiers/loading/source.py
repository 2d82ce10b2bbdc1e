"""What the loader asks of wherever a model's weights come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch_tiers._base.notes import notes
from torch_tiers.checkpoints.lazy_tensor import original_values
from torch_tiers.checkpoints.state_dicts import Versions
from torch_tiers.errors import BudgetError
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store


@dataclass(frozen=True)
class LoadSource(ABC):
    """An opened source with the caller's options. Opening one reads no weights."""

    options: LoadOptions
    budget: Budget

    @property
    def name(self) -> str | None:
        """What the cache lists its conversions under. None has them go to scratch space."""
        return None

    def identity(self, versions: Versions, *, weights_only: bool) -> Any:
        """JSON that changes whenever the weights do, or a setting unless `weights_only`."""
        return None

    @property
    def needs_download(self) -> bool:
        """False only if `download` is known to fetch no weights."""
        return True

    @property
    def has_outline(self) -> bool:
        """Whether to try the budget on `outline` first, which can spare a download."""
        return False

    def outline(self) -> Any:
        """As `build`, without a download. Its weights may be on `meta`."""
        return self.build()

    def download(self) -> None:  # noqa: B027
        """Fetches what `build` needs. No budget counts this."""

    @abstractmethod
    def build(self) -> Any:
        """The module. A weight that is still in a checkpoint is a `LazyTensor`."""

    @abstractmethod
    def choose_formats(self, model: Any) -> FormatChoice:
        """The layout of each weight that goes on the tiers. It reads none."""

    def calibrate(self, model: Any, choice: FormatChoice) -> FormatChoice:
        """The final choice for a built model, with the weights that are not rounded plainly."""
        return choice

    def foresee(self, model: Any) -> tuple[LoadPlan, BudgetError | None]:
        """The plan for an outline, and why the budget will not do for `calibrate`."""
        return self.plan(model, self.choose_formats(model)), None

    @abstractmethod
    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        """The plan for the weights and the footprint, before any file is considered."""

    def uncached(self, choice: FormatChoice) -> Set[str]:
        """The weights that are used from where they are, with no copy in the cache."""
        return frozenset()

    def plan(self, model: Any, choice: FormatChoice) -> LoadPlan:
        """Weights that do not fit are read from their own file, or else from the cache."""
        plan, uncached = self.measure(model, choice), self.uncached(choice)
        if uncached >= choice.layouts.keys():
            return plan.with_needs(is_saved=True)
        if self.name is None:
            return plan
        file_bytes = choice.file_contents(self.name, uncached).file_bytes()
        is_allowed = self.budget.disk_bytes is None or self.budget.disk_bytes >= file_bytes
        return plan.with_needs(stored_bytes=file_bytes) if is_allowed else plan

    def add_head(self, model: Any, plan: LoadPlan, *, is_outline: bool) -> LoadPlan:
        """The plan with a head for multi-token prediction, if there is one and it fits."""
        return plan

    def forecast(self, model: Any, plan: LoadPlan) -> Plan:
        """What `tt.plan` shows."""
        originals = (original_values(slot.tensor) for slot in plan.choice.slots)
        return plan.forecast(sum(tensor.numel() * tensor.element_size() for tensor in originals))

    def with_draft(self, model: Any, meter: Meter | None) -> AbstractContextManager[None]:
        """Loads the model's draft, if it has one, and drops it again if the block fails."""
        return nullcontext()

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        """What follows once the weights are in place."""
        notes(model).update(plan.choice.note)

    def result(self, model: Any) -> Any:
        """What `from_pretrained` returns."""
        return model
