"""Every private torch API that the package uses, so that a new torch is checked in one place."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def in_backward() -> bool:
    """Whether this thread is running a backward pass, or a recomputation inside one."""
    return torch._C._current_graph_task_id() != -1


def after_backward(call: Callable[[], None]) -> None:
    """Has `call` run when the backward pass that this thread is in has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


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


def tensor_version(tensor: torch.Tensor) -> int:
    """It rises with each write in place, except through `.data` or to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of the module's own parameters and of its own buffers."""
    return module._parameters, module._buffers


Op = torch._ops.OpOverload
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
"""A number that is another one after any change to a dictionary."""


def wrapper_tensor(
    cls: type[torch.Tensor],
    size: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """A tensor of class `cls` that has a geometry and no memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=device
    )


def forbid_address(tensor: torch.Tensor) -> None:
    """Has native code that asks a wrapper's storage for memory raise, where it would crash."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def is_being_unwrapped() -> bool:
    """Whether `torch.export` is making parameters of a subclass's inner tensors, in this call."""
    return sys._getframe(2).f_globals.get("__name__", "").endswith(".subclass_parametrization")


def written_arguments(op: Op) -> list[tuple[int, str]]:
    """The position and name of each argument that `op` writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def is_composite(op: Op) -> bool:
    """Whether `op` is defined by other ops. Under `inference_mode` a subclass gets it whole."""
    return op._can_decompose()


PARAMETER_MARK = "_is_param"
"""The attribute that makes a tensor subclass count as a parameter."""


def is_parameter(tensor: torch.Tensor) -> bool:
    """`isinstance(tensor, nn.Parameter)` for a subclass, without touching the tensor."""
    return bool(tensor.__dict__.get(PARAMETER_MARK))


def can_swap(tensor: torch.Tensor) -> bool:
    """Whether `torch.utils.swap_tensors` takes `tensor`: no graph, view or weakref holds it."""
    return tensor._use_count() == 1 and not weakref.getweakrefs(tensor)  # type: ignore[attr-defined]


def share_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Has `target` run the very tables of hooks that watch the gradient of `source`.

    Copies would not do: a hook's handle knows only its table, and `swap_tensors` leaves each table
    with its Python object, where later hooks are added.
    """
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (table := getattr(source, name)) is not None:
            setattr(target, name, table)


def is_transformed() -> bool:
    """Whether ops are being watched or rewritten: by vmap, grad, jvp or the JIT tracer."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def without_modes() -> AbstractContextManager[object]:
    """Hides a block's ops from dispatch modes, such as those that trace a graph."""
    if torch._C._len_torch_dispatch_stack():
        return torch.utils._python_dispatch._disable_current_modes()
    return nullcontext()


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor is all of a storage that torch allocated, and nothing else shares it."""
    storage = tensor.untyped_storage()
    is_all = storage.resizable() and storage.nbytes() == tensor.nbytes and not storage.is_shared()
    return is_all and storage_users(tensor) == 1


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A mode that does not import the compiler, which takes seconds and tens of MiB."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class HiddenFromModuleCasts:
    """Decorates `__tensor_flatten__`, so that `module.to()` assigns to `.data` as it usually does.

    torch swaps a parameter that has this method for a new one instead. That fails while a graph or
    a view holds the parameter, and drops its hooks and attributes.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Any:
        frame = sys._getframe(1)
        # Past the functions of `is_traceable_wrapper_subclass`, to their caller.
        while frame.f_back is not None and frame.f_globals is vars(torch.utils._python_dispatch):
            frame = frame.f_back
        if frame.f_code is _MODULE_APPLY:
            raise AttributeError(self._method.__name__)
        return self._method.__get__(instance, owner)


_MODULE_APPLY = torch.nn.Module._apply.__code__
tensors_in = torch.utils._pytree.tree_leaves


def without_override(function: Any) -> Callable[..., Any]:
    """A Python function of torch's that runs its own body, so that a mode sees the calls inside."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


def allows_all_attention_backends() -> bool:
    """False once a backend is turned off, as by any `sdpa_kernel` that does not list all five."""
    names = "cudnn", "flash", "mem_efficient", "math", "overrideable"
    return all(getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in names)


def empty_pinned_cache() -> None:
    """Frees the pinned RAM that torch keeps for reuse. The public call is newer than torch 2.11."""
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    elif torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def uncompile(module: torch.nn.Module) -> None:
    """Undoes `module.compile()`."""
    module.__dict__.pop("_compiled_call_impl", None)


class DataAssignmentHook:
    """Once installed, calls `check(a, b)` before `a.data = b` where either is a subclass.

    No subclass hook sees that assignment, but it asks this op first. Plain tensors lack the key.
    """

    def __init__(self, check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        self._check = check
        self._library: torch.library.Library | None = None
        self._lock = threading.Lock()  # Guards `_library`: torch takes one kernel for a key.

    def install(self) -> None:
        if self._library is not None:
            return
        op = torch.ops.aten._has_compatible_shallow_copy_type.default

        def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
            self._check(target, source)
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

        with self._lock:
            if self._library is None:
                library = torch.library.Library("aten", "IMPL")
                library.impl(op, kernel, "PythonTLSSnapshot")
                self._library = library


DDP_IGNORED_NAMES = "_ddp_params_and_buffers_to_ignore"
"""The attribute of a module from which DDP's constructor reads what it is to leave alone."""


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live dictionary of the module's own children."""
    return module._modules


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The live dictionaries of every hook that runs around the module's forward."""
    everywhere = torch.nn.modules.module
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        everywhere._global_forward_pre_hooks,
        everywhere._global_forward_hooks,
    )


def copied_forward_hooks(module: torch.nn.Module) -> dict[str, dict[int, Any]]:
    """By their keys in the module's `__dict__`, copies of the tables of its own forward hooks."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return {}
    names = ("_forward_pre_hooks", "_forward_hooks")
    flags = (*(f"{name}_with_kwargs" for name in names), "_forward_hooks_always_called")
    return {name: vars(module)[name].copy() for name in (*names, *flags)}


def has_modes() -> bool:
    """Whether a dispatch or function mode sees ops. One that only sets a device does not count."""
    if torch._C._len_torch_dispatch_stack():
        return True
    if not torch._C._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(isinstance(mode, torch.utils._device.DeviceContext) for mode in modes)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_hooks(module: torch.nn.Module) -> bool:
    return any(hook_tables(module))


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The live dictionaries of every hook that runs around the module's forward or backward."""
    everywhere = torch.nn.modules.module
    own = module._backward_hooks, module._backward_pre_hooks
    shared = everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks
    return [*forward_hook_tables(module), *own, *shared]


cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
"""What `scaled_dot_product_attention` runs on a CPU. It also returns each query's logsumexp."""
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
