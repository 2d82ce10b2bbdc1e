"""`torch-tiers plan`."""

from __future__ import annotations

import argparse
import dataclasses

from torch_tiers import api
from torch_tiers.cli import options
from torch_tiers.cli.messages import in_flags
from torch_tiers.errors import BudgetError


def add_parser(commands: options.Commands) -> argparse.ArgumentParser:
    parser = options.add_command(
        commands,
        "plan",
        "say whether a model fits and what would go where, from its config alone",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --context 512",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 1GiB --context 256 --training",
        "./my-model --gpu 24GiB --ram 32GiB --json",
    )
    options.add_model(parser)
    add = parser.add_argument
    add(
        "--context",
        type=options.positive,
        default=1024,
        help="tokens of prompt and answer together (default: 1024)",
    )
    add("--batch", type=options.positive, default=1, help="sequences at once (default: 1)")
    add("--training", action="store_true", help="plan for training")
    return parser


def run(arguments: argparse.Namespace) -> None:
    options.start_transformers(arguments)
    plan = api.plan(
        arguments.model,
        context=arguments.context,
        batch=arguments.batch,
        training=arguments.training,
        **options.model_options(arguments),
    )
    if plan.problem is not None:
        plan = dataclasses.replace(plan, problem=in_flags(plan.problem))
    if plan.advice:
        plan = dataclasses.replace(plan, advice=in_flags(plan.advice))
    options.show(plan, arguments)
    if plan.problem is not None:
        raise BudgetError(plan.problem)
