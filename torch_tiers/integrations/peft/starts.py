"""What PiSSA and OLoRA take out of a weight, to start an adapter with. peft does not save it."""

from __future__ import annotations

import torch


def _pissa(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * (values[:rank] / scale), right[:rank].clone()


def _olora(weight: torch.Tensor, rank: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    left = torch.linalg.qr(weight[:, :rank]).Q
    return left, left.t() @ weight


STARTS = {"pissa": _pissa, "olora": _olora}
"""By `init_lora_weights`, the first `up` and `down` of an adapter over a weight of (out, in).

peft repeats these at each load. Other starts that change the base need data or a random seed.
"""


def work_bytes(start: str, rows: int, cols: int) -> int:
    """The weight as it is read and whole, and for an SVD its factors and LAPACK's workspace."""
    svd = 2 * rows * cols + 5 * min(rows, cols) ** 2 if start == "pissa" else 0
    return torch.float32.itemsize * (2 * rows * cols + svd)
