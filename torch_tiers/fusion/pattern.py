"""What a matcher gives: a guess at what a module computes, which the probe then tests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import Random
from torch_tiers.kernels.decoder import Span

Options = Mapping[str, Any]
"""The arguments of a module's forward by name, but for the hidden states."""
Emit = Callable[[Any, Program, Span, Span], None]


class Inputs:
    """What a module takes besides the hidden states, and what it keeps in the cache: nothing."""

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        """Arguments for the probe. Their names are the ones that `prepare` understands."""
        return {}

    def new_cache(self) -> Any:
        """An empty cache for the probe, if the module takes one."""
        return None

    def comparable(self, result: Any, cache: Any) -> Any:
        """What the module's own code gave in a probe, without what a program may do otherwise."""
        return result

    def prepare(self, options: Options, step: Step) -> None:
        """Checks a call of the module. What the caller can see changes only at the commit."""

    def open_state(self, cache: Any, shared: Any, step: Step) -> Any:
        """A mixer finds its state in the cache, with room for the step's tokens.

        `shared` holds the keys that earlier blocks have left for later ones.
        """


class Pattern(Inputs, ABC):
    """A frozen description that names a module's parts. It holds neither module nor tensor."""

    width: int
    """Of the hidden states that go in, and unless it has another `out_width`, that come out."""
    returns_pair: ClassVar[bool] = False
    """Whether the module returns a second value, as attention does its weights."""
    ndims: ClassVar[tuple[int, ...]] = (3,)
    """The axes that hidden states may have: 2 are [tokens, width]. The probe gives the first."""

    @abstractmethod
    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        """Adds the ops that compute `out` from `x`. The two may be the same span."""

    @abstractmethod
    def fill(self, twin: Any, random: Random) -> Pattern:
        """Gives a bare copy of the module small weights, and returns the pattern of that."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The axes over which callers spread `width`."""
        return (self.width,)

    @property
    def out_width(self) -> int:
        return self.width

    @property
    def probe_tokens(self) -> int:
        """How long a prompt must be to bring out a wrong detail."""
        return 5

    @property
    def probe_calls(self) -> tuple[int, ...]:
        """The tokens of each call that the probe makes."""
        return self.probe_tokens, 1

    @property
    def emitters(self) -> tuple[Emit, ...]:
        """What writes each of its programs. A second one goes on from the first one's result."""
        return (self.emit,)

    @property
    def positional(self) -> tuple[str, ...]:
        """The arguments that callers give in their order, and not by name."""
        return ()

    def as_called(self, options: Options) -> Pattern:
        """The same with the sizes that only a call tells."""
        return self

    def rows_of(self, x: Any, dtype: torch.dtype) -> Any:
        """A call's hidden states, as a program in `dtype` takes them."""
        if len(shape := self.row_shape) == 1:
            return x
        require(isinstance(x, Tensor) and x.shape[2:] == shape, "the input has an unusual shape")
        return x.flatten(2)

    def completed(self, module: Any, x: Tensor, options: Options) -> Options:
        """With the arguments that the module makes for itself if they are not given."""
        return options

    def result(self, out: Tensor, options: Options) -> Any:
        """As `returned`, for a module that also hands some of its arguments on."""
        return self.returned(out)

    def returned(self, out: Tensor) -> Any:
        """What the module's forward makes of its result."""
        return (out, None) if self.returns_pair else out


def require(condition: object, reason: str = "the block's sizes do not fit the pattern") -> None:
    if not condition:
        raise NotFusable(reason)
