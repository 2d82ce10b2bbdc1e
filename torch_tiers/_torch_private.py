"""Every private torch API that the package uses, so that a new torch is checked in one place."""

from __future__ import annotations

import torch


def in_backward() -> bool:
    """Whether this thread is running a backward pass, or a recomputation inside one."""
    return torch._C._current_graph_task_id() != -1
