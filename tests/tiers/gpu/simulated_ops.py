"""Makes the simulated GPU a PrivateUse1 device, whose ops are the CPU's."""

import contextlib
import functools
import re
import weakref

import torch
from simulated_gpu import (
    CUDA_FUNCTIONS,
    NAME,
    Block,
    Copy,
    Stream,
    backend,
    current_stream,
    gpu,
    is_pinned,
    lock,
    use_blas,
)
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def over(storage, dtype, offset, size, stride):
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    return aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, offset, size, stride
    )


def _empty_strided(size, stride, *, dtype=None, **options):
    dtype = dtype or torch.get_default_dtype()
    count = 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))
    block = Block(count * dtype.itemsize)
    storage = torch._C._construct_storage_from_data_pointer(
        block.ram.data_ptr(), torch.device(NAME, 0), block.ram.nbytes()
    )
    storage.block = block
    weakref.finalize(storage, block.free).atexit = False
    return over(storage, dtype, 0, size, stride)


def _empty(size, *, dtype=None, memory_format=None, **options):
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, strides, dtype=dtype)


def _in_ram(tensor):
    """The same memory as a CPU tensor, which an op is about to use."""
    block, running = tensor.untyped_storage().block, current_stream()
    block.last_use = running, running.count + 1
    block.users[running] = max(running.free_at, gpu.now)
    if any(copy.block is block and copy.is_upload and not copy.is_done for copy in gpu.copies):
        gpu.faults.append("an op did not wait for the copy of its operand")
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(block.ram, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(values):
    tensor = _empty_strided(values.shape, torch.empty_like(values).stride(), dtype=values.dtype)
    _in_ram(tensor).copy_(values)
    return tensor


def _copy_from(source, target, non_blocking=False):
    with lock:
        running = current_stream()
        if source.is_cpu == target.is_cpu:
            _in_ram(target).copy_(_in_ram(source))
            running.book(0.0)
            gpu.launches += 1
            return target
        if gpu.copy_error and non_blocking:
            raise RuntimeError(gpu.copy_error)
        near = source if source.is_cpu else target
        if source.shape != target.shape and source.ndim:
            source = source.expand(target.shape)
        if non_blocking and near.nbytes and source.dtype == target.dtype == torch.uint8:
            copy = Copy(target, source, running)
            if not is_pinned(near):
                gpu.advance(copy.ends_at)
            return target
        gpu.blocking_copies += 1
        gpu.waits += 1
        gpu.advance(running.free_at)
        (target if target.is_cpu else _in_ram(target)).copy_(
            source if source.is_cpu else _in_ram(source)
        )
        gpu.advance(running.book(near.nbytes / gpu.bus_bytes_per_s)[1])
        return target


def _map(function, value):
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def _refuse_ram(value):
    if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
        raise RuntimeError("Expected all tensors to be on the same device.")


@functools.cache
def _callable(op):
    """A number that stood for a tensor arrives as a number, which the bitwise ops do not take."""
    if op is aten.histc.default:  # The CPU counts only floats.
        return lambda values, *args: op(values.float(), *args).to(values.dtype)
    if op is aten.histc.out:
        return lambda values, *args, out: out.copy_(torch.histc(values.float(), *args))
    return op.overloadpacket if re.search("bitwise|shift|remainder", op.name()) else op


def _run(op, *args, **kwargs):
    """Any op, by the CPU's kernel. As on CUDA, only scalars and indices may be on the CPU."""
    if gpu.last_error:
        error, gpu.last_error = gpu.last_error, None
        raise RuntimeError(error)
    checked = (args[0], *args[2:]) if "index.Tensor" in str(op) or "index_put" in str(op) else args
    _map(_refuse_ram, (checked, kwargs))
    originals = {}

    def down(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        view = _in_ram(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(view)] = view, value
        return view

    def up(value):
        if id(value) in originals:
            return originals[id(value)][1]
        return _on_device(value) if isinstance(value, torch.Tensor) else value

    with lock:
        if op.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            use_blas()
        result = _callable(op)(*_map(down, args), **_map(down, kwargs))
        for view, original in originals.values():
            if view.shape != original.shape:
                _set(original, *_parts(_on_device(view)))
        result, seconds = _map(up, result), 0.0
        if gpu.product_bytes_per_s and op.overloadpacket in (aten.mm, aten.addmm):
            seconds = args[-1].nbytes / gpu.product_bytes_per_s
        gpu.compute_s += seconds
        ends_at = current_stream().book(seconds)[1]
        gpu.launches += 1
        if _waits(op, args):
            gpu.waits += 1
            gpu.advance(ends_at)
        return result


def _waits(op, args):
    """As on CUDA: for a value, for the size of a result, or to bring indices from the host."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@contextlib.contextmanager
def launch(*tensors):
    """A kernel of our own, which works on these tensors as they are in RAM."""
    _map(_refuse_ram, tensors)
    with lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield [None if tensor is None else _in_ram(tensor) for tensor in tensors]
        current_stream().book(0.0)
        gpu.launches += 1


def _parts(tensor):
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = (storage.nbytes() // tensor.itemsize,) if size is None else size
    return aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, offset, size, stride
    )


def _resize(tensor, size, memory_format=None):
    is_same = tuple(size) == tensor.shape
    return tensor if is_same else _set(tensor, *_parts(_empty(size, dtype=tensor.dtype)))


def _declare(tensor, stream):
    tensor.untyped_storage().block.declared.add(gpu.streams[stream.stream_id])


def _as_on_cpu(op):
    return lambda *args, **kwargs: op.redispatch(_ON_CPU, *args, **kwargs)


def _convolution(*args):
    return _run(aten.convolution.default, *args)


def _attention(*args, **kwargs):
    """One op that holds no scores, as on CUDA. With gradients it is written out."""
    op = aten.scaled_dot_product_attention.default
    gpu.attentions.append(torch.backends.cuda.cudnn_sdp_enabled())
    if torch.is_grad_enabled() and any(part.requires_grad for part in args[:3]):
        return op.decompose(*args, **kwargs)
    return _run(op, *args, **kwargs)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. torch's own way needs an allocator in C++."""
    if storage.device.type != NAME:
        return clone(storage)
    return over(storage, torch.uint8, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


_libraries = []


def install():
    """Makes `torch.device("sim")`. It has to precede the process's first backward pass."""
    _setup_privateuseone_for_python_backend(NAME, backend)
    gpu.default_stream = Stream()
    torch.UntypedStorage.clone = _clone_storage
    for name in ("synchronize", "max_memory_allocated", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, CUDA_FUNCTIONS[name])
    ops, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, rest])
    views = (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real)
    own = {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten._copy_from.default: _copy_from,
        aten.set_.source_Storage: _set,
        aten.set_.source_Storage_storage_offset: _set,
        aten.resize_.default: _resize,
        aten.record_stream.default: _declare,
        aten.convolution_overrideable.default: _convolution,
        **{packet.default: _as_on_cpu(packet.default) for packet in views},
    }
    for op, function in own.items():
        ops.impl(op, function, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        ops.impl("scaled_dot_product_attention", _attention, key)
    rest.fallback(_run, "PrivateUse1")
