"""Proves on a twin that a stand-in gives what a module's own code gives in training.

They must agree in the result, in the gradients, and in the random numbers that they draw.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.fusion import probe
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.training.parts import Part
from torch_tiers.fusion.twin import WIDTH, Random, bare_copy
from torch_tiers.training.recompute.saved_tensors import saved_apart

_TOKENS = 5


def check(module: nn.Module, part: Part, unread: str | None = None) -> None:
    """Raises `NotFusable` if they differ, or if its code looks at the argument `unread`."""
    with probe.foreign_code(), saved_apart(), torch.enable_grad():
        twin, random = bare_copy(module).train(), Random()
        part.fill(twin, random)
        # The gradient of the keys' bias is zero but for rounding.
        named = twin.named_parameters()
        weights = [x.requires_grad_() for name, x in named if not name.endswith("bias")]
        for samples in part.samples(_TOKENS, random):
            x, seed = probe.hidden_states(_TOKENS, random), random(probe.BATCH, _TOKENS, WIDTH)
            options = probe.arguments(twin, samples, None)
            given = options | probe.unreadable(unread)
            expected = _outcome(partial(probe.call, twin, options=given), x, weights, seed)
            actual = _outcome(partial(part.run, twin, options=options), x, weights, seed)
            if not torch.equal(actual.pop(), expected.pop()):
                raise NotFusable("it draws random numbers, as for dropout")
            if not probe.is_alike(actual, expected):
                raise NotFusable(probe.DIFFERS)


def understood(module: nn.Module, part: Part) -> frozenset[str]:
    """The arguments that the probe gives to the module."""
    with probe.foreign_code():
        return frozenset(probe.arguments(module, part.samples(1, Random())[0], None))


def _outcome(
    run: Callable[[Tensor], Any], x: Tensor, weights: list[Tensor], seed: Tensor
) -> list[Any]:
    """What `run` returns, its gradients, and last the state that it leaves the generator in."""
    with torch.random.fork_rng(devices=[]):
        x = x.detach().requires_grad_()
        result = run(x.clone())
        out, *rest = result if type(result) is tuple else (result,)
        for_x, *for_weights = torch.autograd.grad(out, [x, *weights], seed, allow_unused=True)
        # Sample by sample, since one is faint.
        return [*out.detach(), rest, *for_x, for_weights, torch.get_rng_state()]
