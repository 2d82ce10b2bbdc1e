"""`torch-tiers plan`."""

from __future__ import annotations

import argparse
import dataclasses

from torch_tiers import api, hardware
from torch_tiers.cli import options
from torch_tiers.cli.messages import in_flags
from torch_tiers.errors import BudgetError


def run(arguments: argparse.Namespace) -> None:
    options.start_transformers(arguments)
    plan = api.plan(
        arguments.model,
        context=arguments.context,
        batch=arguments.batch,
        training=arguments.training,
        **options.model_options(arguments),
    )
    plan = dataclasses.replace(plan, process_bytes=hardware.resident_bytes())
    if plan.problem is not None:
        plan = dataclasses.replace(plan, problem=in_flags(plan.problem))
    if plan.advice:
        plan = dataclasses.replace(plan, advice=in_flags(plan.advice))
    options.show(plan, arguments)
    if plan.problem is not None:
        raise BudgetError(plan.problem)
