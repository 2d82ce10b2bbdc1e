"""Routes the forward calls of a module and of its blocks through a recorder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from torch_tiers._base.mixins import add_mixin, can_remove_mixin, remove_mixin
from torch_tiers.training.recompute.blocks import Block, has_forward
from torch_tiers.training.recompute.recorder import Recorder, should_record

_KEY = "_tiers_checkpoint"


@dataclass
class Role:
    """What one module is to a recorder: the whole, a block, or a chain cut into blocks."""

    recorder: Recorder
    is_whole: bool = False
    index: int | None = None
    segments: list[tuple[int, slice]] = field(default_factory=list)


class Checkpointed(nn.Module):
    """The mixin. Hooks on the module itself stay outside, and do not fire in a replay."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        role, run = self.__dict__.get(_KEY), super().forward
        if role is None or not torch.is_grad_enabled():
            return run(*args, **kwargs)
        if torch.compiler.is_compiling():
            if role.index is None and not role.segments:
                return run(*args, **kwargs)
            return torch.compiler.disable(_recorded)(self, role, run, args, kwargs)
        return _recorded(self, role, run, args, kwargs)


def _recorded(
    module: nn.Module,
    role: Role,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if not should_record():
        return run(*args, **kwargs)
    if role.index is not None:
        return role.recorder.run_block(role.index, [module], run, args, kwargs)
    call = partial(partial(_run_segments, module, role) if role.segments else run, *args, **kwargs)
    return role.recorder.run_whole(module, call) if role.is_whole else call()


def _run_segments(chain: Any, role: Role, input: Any) -> Any:
    for index, span in role.segments:
        if layers := list(chain)[span]:
            input = role.recorder.run_block(index, layers, partial(_chain, layers), (input,), {})
    return input


def _chain(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def cast_roles(
    module: nn.Module, blocks: Sequence[Block], recorder: Recorder
) -> dict[nn.Module, Role]:
    """The roles in which `module` and its `blocks` report to `recorder`."""
    roles = {module: Role(recorder, is_whole=True)} if has_forward(module) else {}
    for index, block in enumerate(blocks):
        role = roles.setdefault(block.module, Role(recorder))
        if block.start is None:
            role.index = index
        else:
            role.segments.append((index, slice(block.start, block.stop)))
    return roles


def recorder_in(module: nn.Module) -> Recorder | None:
    """That of the outermost module at or below `module` that has a role."""
    return next(
        (vars(part)[_KEY].recorder for part in module.modules() if _KEY in vars(part)), None
    )


def replace_roles(module: nn.Module, roles: dict[nn.Module, Role]) -> dict[nn.Module, Role]:
    """Makes `roles` the only ones at or below `module`, and returns those that were there."""
    before = {}
    for inner in module.modules():
        if _KEY in inner.__dict__:
            before[inner] = inner.__dict__.pop(_KEY)
        if inner in roles:
            inner.__dict__[_KEY] = roles[inner]
            add_mixin(inner, Checkpointed)
        elif can_remove_mixin(inner, Checkpointed):
            # Under FSDP2's subclass the mixin has to stay, and without a role it does nothing.
            remove_mixin(inner, Checkpointed)
    return before
