"""Readies a placed model to train as its plan has foreseen."""

from __future__ import annotations

from torch import nn

from torch_tiers import training
from torch_tiers._base.notes import notes
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.tiers.runtime.store import Store
from torch_tiers.training.leftovers import refuse_training_leftovers
from torch_tiers.training.recompute.planned import Planned, PlannedOffload


def ready_for_training(
    model: nn.Module, store: Store, plan: LoadPlan, options: LoadOptions
) -> None:
    """Activations may take what the budget leaves over, and the rest is recomputed or offloaded."""
    store.plan_for_training()
    sizes = plan.split, plan.footprint.block_bytes, options.batch * options.context
    offloads = plan.footprint.offloaded_bytes > 0
    strategy = PlannedOffload(model, *sizes, store.scratch) if offloads else Planned(model, *sizes)
    notes(model)["activation_bytes"] = plan.footprint.activation_bytes + strategy.least_bytes
    training.checkpoint(model, strategy)
    if options.format == "auto" and not options.skip:
        refuse_training_leftovers(model)
    model.train()
