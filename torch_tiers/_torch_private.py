"""Every private torch API that the package uses, so that a new torch is checked in one place."""

from __future__ import annotations

from typing import Any

import torch


def in_backward() -> bool:
    """Whether this thread is running a backward pass, or a recomputation inside one."""
    return torch._C._current_graph_task_id() != -1


def write_count(tensor: torch.Tensor) -> int:
    """Rises with each in-place change to the tensor or its views. 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def active_saved_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack functions of the innermost `saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`. True outside of one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of the module's own parameters and of its own buffers."""
    return module._parameters, module._buffers


def hollow_like(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with `like`'s geometry and dtype, and no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def subclasses_ignored() -> Any:
    """A block in which no tensor subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()
