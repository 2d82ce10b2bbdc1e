"""Decodes one token through all of a stack's fused blocks in one native call.

The stack's own forward runs first, over stand-ins for its blocks. They note their arguments, and
hand on a placeholder that fails at any use. So the stack makes its own embeddings, masks and
angles, whatever its family, and each step proves that it does nothing between its blocks. The bits
are those of the blocks one by one.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import is_
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import mixins_of, original_class
from torch_tiers._base.torch_private import child_table, forward_hook_tables
from torch_tiers._base.transformers_private import OUTPUT_ATTENTIONS_KEY, cache_argument
from torch_tiers.decode import call_checks, repeat, tape
from torch_tiers.decode.block import KEY, Fused, Match
from torch_tiers.decode.call_hints import main_input
from torch_tiers.decode.not_fusable import NotFusable
from torch_tiers.decode.reach import foreign_in
from torch_tiers.decode.runner import Runner
from torch_tiers.decode.watch import Watch, has_hooks
from torch_tiers.decode.workspace import workspaces
from torch_tiers.memory import events
from torch_tiers.tiers.module.offload import RemovableMixin

_LAST_NORMS = "norm", "ln_f", "final_layernorm", "final_layer_norm", "final_norm", "embedding_norm"
_OUTPUTS = (
    "output_hidden_states",
    "output_attentions",
    OUTPUT_ATTENTIONS_KEY,
    "output_router_logits",
)

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def blocks_name(module: nn.Module) -> str | None:
    """The name of the module's list of blocks, if it is a stack of which some are fused."""
    children = child_table(module)
    if "config" in vars(module) and sum(name in children for name in _LAST_NORMS) == 1:
        for name, child in children.items():
            if type(child) is nn.ModuleList and any(isinstance(block, Fused) for block in child):
                return name
    return None


class _Pending:
    """Stands for the hidden states after so many blocks, which are yet to be computed."""

    __slots__ = "calls", "count", "shape_wanted", "x"

    def __init__(self, x: Any, calls: list[_Call]) -> None:
        self.x, self.calls, self.count = x, calls, len(calls)
        self.shape_wanted: tuple[Any, ...] = ()

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    def view(self, *shape: Any) -> _Pending:
        self.shape_wanted = shape
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("the hidden states are not known yet")


class _StandIn:
    """Takes the place of a block, or of the last norm, which counts as one more."""

    def __init__(self, module: nn.Module, index: int) -> None:
        self._module, self._index = module, index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> _Pending:
        if self._index == 0 and type(x) is Tensor:
            return _Pending(x, [(args, kwargs)])
        if not x.count == len(x.calls) == self._index or x.shape_wanted:
            raise TypeError("the blocks are not called one after another")
        x.calls.append((args, kwargs))
        return _Pending(x.x, x.calls)


class _Plan:
    """A stack's parts as they were found. It has no matches if they will not do."""

    def __init__(self, stack: nn.Module) -> None:
        self._children, name = dict(child_table(stack)), blocks_name(stack)
        self._layers = self._children[name] if name else nn.ModuleList()
        self._watch, self.blocks = Watch(self._layers), list(self._layers)
        others = (
            part
            for child in stack.children()
            if child is not self._layers
            for part in child.modules()
        )
        self._hook_tables = [table for part in others for table in forward_hook_tables(part)]
        self._forward = _forward_of(stack)
        # Such a forward may count on each block having run when its call returns.
        self._is_custom = bool(foreign_in(self._forward, "forward"))
        self.refused: set[tuple[object, ...]] = set()
        """The kinds of call in which the stack does more than run its blocks."""
        try:
            self.matches = [] if self._watch.objection else [*map(_match_of, self.blocks)]
        except NotFusable:
            self.matches = []
        self.runner = Runner([match.pattern for match in self.matches])
        if name:
            norm = next(name for name in _LAST_NORMS if name in self._children)
            self.norm = self._children[norm]
            self.stand_ins = {
                name: [_StandIn(block, index) for index, block in enumerate(self.blocks)],
                norm: _StandIn(self.norm, len(self.blocks)),
            }

    def is_current(self, stack: nn.Module) -> bool:
        return (
            child_table(stack) == self._children
            and _forward_of(stack) is self._forward
            and self._watch.is_unchanged(self._layers)
        )

    def is_free(self) -> bool:
        watch = self._watch
        return bool(self.matches) and not (
            self._is_custom
            or watch.has_training_part()
            or watch.has_hooks()
            or has_hooks(self._hook_tables)
        )


def _forward_of(stack: nn.Module) -> Any:
    cls: Any = original_class(stack)
    return cls.forward


def _match_of(block: nn.Module) -> Match:
    if mixins_of(block) != (Fused,) or "forward" in vars(block) or KEY not in vars(block):
        raise NotFusable("a block has another forward")
    return vars(block)[KEY].judge(block)[0]


class StackFusion:
    """A stack's state. A copy shares the note of its own model, and plans afresh."""

    def __init__(self, note: dict[str, Any]) -> None:
        self.note = note
        self._plan: _Plan | None = None
        self.last_tape: tuple[object, set[int]] = None, set()
        """The outline of the last step that was recorded, and lengths at which it was the same."""

    def __reduce__(self) -> Any:
        return StackFusion, (self.note,)

    @property
    def is_streamed(self) -> bool:
        """Whether the last step through all blocks had weights on disk."""
        return self._plan is not None and self._plan.runner.is_streamed

    def plan_for(self, stack: nn.Module, options: Mapping[str, Any]) -> _Plan | None:
        """None unless the call is a plain one, in which nothing looks between the blocks."""
        if type(main_input(options)) is not Tensor or stack.training or events.tracing():
            return None
        if any(map(options.get, _OUTPUTS)) or any(map(vars(stack.config).get, _OUTPUTS)):
            return None
        try:
            call_checks.check_torch_state()
        except NotFusable:
            return None  # Each block will say why.
        if (plan := self._plan) is None or not plan.is_current(stack):
            plan = self._plan = _Plan(stack)
        return plan if plan.is_free() else None

    def finish(self, plan: _Plan, pending: _Pending) -> Tensor:
        """Computes what the placeholder stands for."""
        with tape.unrecorded() as recorder:
            x = self._run_blocks(plan, pending.x, pending.calls[:-1], recorder)
        args, options = pending.calls[-1]
        x = plan.norm(x, *args, **options)
        return x.view(*pending.shape_wanted) if pending.shape_wanted else x

    def _run_blocks(
        self, plan: _Plan, x: Tensor, calls: list[_Call], recorder: tape.Recorder | None
    ) -> Tensor:
        def count() -> None:
            self.note["fused_calls"] += len(plan.blocks)
            self.note["whole_stack_steps"] += 1

        try:
            named = []
            for block, match, (args, options) in zip(plan.blocks, plan.matches, calls, strict=True):
                named.append(match.signature.split((x, *args), options)[1])
                match.check_arguments(block, named[-1])
            out = plan.runner.run(plan.blocks, x, named)
        except NotFusable:
            # Each block decides for itself, and tells the report.
            for block, (args, options) in zip(plan.blocks, calls, strict=True):
                x = block(x, *args, **options)
            return x
        count()
        if recorder is not None:
            repeat.record(recorder, plan.runner, plan.blocks, named, x, out, count)
        return out


def _rehearse(stack: nn.Module, plan: _Plan, options: Mapping[str, Any]) -> Any:
    """The stack's output with a placeholder in it, or None if it does more than run its blocks."""
    twin: Any = object.__new__(original_class(stack))
    # An instance's own attributes are found before its child modules.
    state = vars(stack) | plan.stand_ins
    vars(twin).update(state)
    try:
        output = type(twin).forward(twin, **options)
        pending = output["last_hidden_state"]
    except Exception:
        # The stack's forward runs again, and raises again if the stand-ins were not the cause.
        return None
    is_plain = (
        type(pending) is _Pending
        and pending.count == len(plan.blocks) + 1
        and output.keys() <= {"last_hidden_state", cache_argument()}
        and len(state) == len(vars(twin))
        and all(map(is_, state.values(), vars(twin).values()))
    )
    return output if is_plain else None


class FusedStack(RemovableMixin, nn.Module):
    """The mixin."""

    _tiers_state = (KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or KEY not in self.__dict__:
            return super().forward(*args, **kwargs)
        fusion: StackFusion = self.__dict__[KEY]
        options = dict(zip(call_checks.signature(self).names, args, strict=False), **kwargs)
        kind = tuple(name for name, value in options.items() if value is not None)
        with tape.unrecorded():
            is_usual = len(options) == len(args) + len(kwargs) and mixins_of(self)[-1:] == (
                FusedStack,
            )
            plan = fusion.plan_for(self, options) if is_usual else None
            if plan is None:
                return super().forward(*args, **kwargs)
            if main_input(options).shape[1:2] != (1,) or kind in plan.refused:
                with workspaces.shared(len(plan.blocks)):
                    return super().forward(*args, **kwargs)
        if (output := _rehearse(self, plan, options)) is not None:
            output.last_hidden_state = fusion.finish(plan, output["last_hidden_state"])
            return output
        with tape.unrecorded():
            output = super().forward(*args, **kwargs)
        plan.refused.add(kind)
        return output
