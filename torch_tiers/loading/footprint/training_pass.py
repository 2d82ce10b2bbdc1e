"""What a dry run adds for training: a LoRA adapter on each linear layer, and backward."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tiers import training
from torch_tiers._base.mixins import add_mixin
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.loading.footprint.block_replay import BlockReplay
from torch_tiers.loading.footprint.dry_run import meta_example, meta_twin
from torch_tiers.loading.footprint.live_bytes import LiveBytes, with_kernel_scratch
from torch_tiers.loading.footprint.measure import EXAMPLE, Footprint, measuring
from torch_tiers.training.recompute.blocks import find_blocks

TRAINING_CODE_BYTES = 6 * MiB
"""Measured: the further code that backward and an optimizer page in."""
LORA_RANK = 8
# CTC holds the most: the log-softmax, its gradient, a contiguous copy, and the logits' gradient.
_LOSS_COPIES = 4
# An adapter and its two moments. The dry run has counted its gradient.
_ADAPTER_COPIES = 3


def measure_training(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Footprint:
    """Of a LoRA step on one call, with every block recomputed. The module is left as it was."""
    twin, adapter_bytes = meta_twin(module), 0
    for layer in twin.modules():
        if isinstance(layer, nn.Linear):
            add_adapter(layer, layer.in_features, layer.out_features)
            adapter_bytes += sum(p.nbytes for p in layer.parameters() if p.requires_grad)
    training.checkpoint(twin.train(), training.RecomputeAll())
    blocks = [block.module for block in find_blocks(twin) if block.start is None]
    try:
        with measuring(twin) as counter, torch.enable_grad():
            replay = BlockReplay(blocks, counter, skips=False)
            run_backward(twin(*meta_example(args), **meta_example(kwargs)), counter)
    # The module's code is foreign, and fails in its own way.
    except Exception as error:
        raise TiersError(
            f"{type(module).__name__} does not train on the example ({type(error).__name__}: "
            f"{error}). Pass the arguments of its forward, as a tuple or a dict."
        ) from error
    nbytes = with_kernel_scratch(counter.peak_bytes) + _ADAPTER_COPIES * adapter_bytes
    nbytes += TRAINING_CODE_BYTES
    return Footprint(0, nbytes, replay.largest_bytes, replay.calls, occasion=EXAMPLE)


def add_adapter(layer: nn.Module, inputs: int, outputs: int) -> None:
    for name, shape in ("lora_down", (LORA_RANK, inputs)), ("lora_up", (outputs, LORA_RANK)):
        setattr(layer, name, nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta")))
    add_mixin(layer, _Adapted)


class _Adapted(nn.Module):
    """LoRA's ops, which peft runs in fp32."""

    lora_down: Tensor
    lora_up: Tensor

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(x, *args, **kwargs)
        change = F.linear(F.linear(x.float(), self.lora_down), self.lora_up) * 2
        return (result + change).to(result.dtype)


def run_backward(output: Any, counter: LiveBytes) -> None:
    """From the loss, or without one from the first output that has a gradient."""
    fields = dict(output) if isinstance(output, Mapping) else output
    roots = (each for each in tensors_in(fields) if getattr(each, "requires_grad", False))
    if (root := next(roots, None)) is not None:
        loss_bytes = _LOSS_COPIES * root.numel() * torch.float32.itemsize
        counter.peak_bytes = max(counter.peak_bytes, counter.live_bytes + loss_bytes)
        loss = root.float().log_softmax(-1).sum() if root.ndim else root
        # Given the tensor itself, torch would hide the recomputation from the dry run's functions.
        edge = torch.autograd.graph.get_gradient_edge(loss)
        torch.autograd.backward([edge], [torch.ones_like(loss)])
