"""A random gradient for a module's output, whose square is on average the loss's curvature.

Sent backwards, it tells how much an error at any point inside would change the predictions.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers._base.torch_private import tensors_in
from torch_tiers.quality.metrics import chunk_rows


def probes(
    example: Any, output: Any, generator: torch.Generator
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Outputs, each with its gradient: for KL divergence if they are logits, else squared error."""
    logits = output.get("logits") if isinstance(output, Mapping) else None
    if isinstance(logits, torch.Tensor) and logits.requires_grad and logits.shape[-1:] > (1,):
        pairs = [(logits, _sampled_labels(logits.detach(), generator))]
    else:
        found = (x for x in tensors_in(output) if isinstance(x, torch.Tensor) and x.requires_grad)
        pairs = [(x, _noise(x, generator)) for x in found]
    mask = example.get("attention_mask") if isinstance(example, Mapping) else None
    for _, gradient in pairs:
        if isinstance(mask, torch.Tensor) and mask.shape == gradient.shape[:-1]:
            gradient.masked_fill_(mask[..., None] == 0, 0)
    return pairs


def draw(probabilities: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """An index for each row, at which its running sum passes a chance between 0 and 1."""
    sums = probabilities.cumsum(-1)
    marks = chances.to(sums.device)[:, None] * sums[:, -1:]
    return torch.searchsorted(sums, marks, right=True).clamp_(max=sums.shape[1] - 1)


def _sampled_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The gradient of cross-entropy, for labels drawn from the predictions themselves."""
    flat = logits.reshape(-1, logits.shape[-1])
    gradient, step = torch.empty_like(flat), chunk_rows(flat.shape[1])
    for rows, out in zip(flat.split(step), gradient.split(step), strict=True):
        p = rows.float().softmax(-1)
        labels = draw(p, torch.rand(len(p), generator=generator, device="cpu"))
        out.copy_(p.scatter_add_(1, labels, p.new_full(labels.shape, -1)))
    return gradient.view(logits.shape)


def _noise(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(output.shape, generator=generator, device="cpu").to(output)
