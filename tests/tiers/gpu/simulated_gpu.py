"""A GPU that torch treats as a foreign device, behind the part of `torch.cuda` that we use.

Ops run at once, on RAM, and are booked on a simulated clock. A copy is carried out only when it is
waited for, and until then its target is poison, as is all new and freed memory. Whatever would be a
race on a real GPU goes into `faults`. A process that has this device cannot be rid of it.
"""

import contextlib
import ctypes
import threading
import types
import weakref
import zlib

import torch

NAME = "sim"
POISON = 0xFF  # A NaN in every float type.
lock = threading.RLock()


class Machine:
    """The state of the GPU, and its speeds. Times are in simulated seconds."""

    def __init__(self):
        self.used_bytes, self.pinned = 0, {}
        self.default_stream, self.streams = None, []
        self.reset()

    def reset(self):
        self.workspace_bytes, self.workspaces = 512, {}
        """What the first product with each of cuBLAS's handles takes on each stream, and keeps."""
        self.epoch = object()
        """Stands for the process. A thread takes a new handle in each."""
        self.attentions = []
        """For each call of attention, whether cuDNN was allowed."""
        self.capacity_bytes = 1 << 32
        self.peak_bytes, self.peak_pinned_bytes = self.used_bytes, self.pinned_bytes
        self.pin_limit_bytes = 1 << 40
        self.bus_bytes_per_s = 1e9
        self.product_bytes_per_s = None
        """If set, a matrix product takes the time to read its second operand at this rate."""
        self.now = self.compute_s = self.bus_s = 0.0
        self.faults, self.copies = [], []
        self.blocking_copies = self.queued_copies = self.launches = self.pin_calls = 0
        self.fails_at = None
        """If set, the allocation after so many more runs out of memory."""
        self.waits = 0
        """How often the host has had to wait for the queue of computation."""
        self.is_capturing = False
        self.graph_launches = 0
        self.last_error = self.copy_error = None
        for stream in self.streams:
            stream.free_at = 0.0

    @property
    def pinned_bytes(self):
        return sum(list(self.pinned.values()))

    def advance(self, time):
        """The CPU has waited until `time`."""
        with lock:
            self.now = max(self.now, time)
            for copy in [copy for copy in self.copies if copy.ends_at <= self.now]:
                copy.finish()


gpu = Machine()


class Block:
    """What stands behind a storage."""

    def __init__(self, nbytes):
        with lock:
            if isinstance(gpu.is_capturing, Graph):
                gpu.faults.append("memory was allocated during a capture")
            is_failing = gpu.fails_at == 0
            gpu.fails_at = gpu.fails_at - 1 if gpu.fails_at else None
            if is_failing or gpu.used_bytes + nbytes > gpu.capacity_bytes:
                raise torch.OutOfMemoryError(f"The simulated GPU has no {nbytes} bytes left.")
            gpu.used_bytes += nbytes
            gpu.peak_bytes = max(gpu.peak_bytes, gpu.used_bytes)
        self.ram = torch.UntypedStorage(nbytes, device="cpu").fill_(POISON)
        # Like torch's allocator at its worst, this hands out what the last op has just used.
        self.home = current_stream()
        self.last_use, self.users, self.declared = (self.home, self.home.count), {}, {self.home}

    def free(self):
        with lock:
            gpu.used_bytes -= self.ram.nbytes()
            if any(self.users[user] > gpu.now for user in self.users.keys() - self.declared):
                gpu.faults.append("memory was freed while another stream may be using it")
            for copy in gpu.copies:
                if copy.block is self and not self.declared & copy.waiters:
                    gpu.faults.append("device memory was freed under a copy")
            self.ram.fill_(POISON)
            del self.ram


class Copy:
    """A queued copy. Like a DMA engine, it knows addresses and keeps no tensor alive.

    A whole pass of them may be queued, so each holds no RAM that a meter would take for a model's.
    """

    def __init__(self, target, source, stream):
        near, far = (source, target) if source.is_cpu else (target, source)
        self.block, self.stream, self.waiters = far.untyped_storage().block, stream, set()
        self.target, self.source, self.nbytes = target.data_ptr(), source.data_ptr(), near.nbytes
        self.near, self.is_upload = weakref.ref(near.untyped_storage()), source.is_cpu
        self.is_sound, self.is_done, self._far_ram = True, False, self.block.ram
        user, count = self.block.last_use
        if stream.seen.get(user, -1) < count and user is not stream:
            self._fault("a copy did not wait for the computation that uses its memory")
        earlier = [copy for copy in gpu.copies if copy.target == self.source and not copy.is_done]
        self._checksum = None if earlier else self._source_checksum()
        ctypes.memset(self.target, POISON, self.nbytes)
        self.count, self.ends_at = stream.book(self.nbytes / gpu.bus_bytes_per_s)
        gpu.bus_s += self.nbytes / gpu.bus_bytes_per_s
        gpu.queued_copies += 1
        gpu.copies.append(self)

    def carry_out(self):
        if not self.is_done and self._has_its_ram() and self.is_sound:
            self._check_source()
            ctypes.memmove(self.target, self.source, self.nbytes)
        self.is_done, self._far_ram = True, None

    def finish(self):
        """The CPU knows it to be complete. Up to here it could have read its source at any time."""
        was_done = self.is_done
        self.carry_out()
        if was_done and self.is_upload and self._has_its_ram():
            self._check_source()
        gpu.copies.remove(self)

    def _has_its_ram(self):
        if self.near() is None:
            self._fault("RAM was let go under a copy")
        return self.near() is not None

    def _source_checksum(self):
        return zlib.crc32((ctypes.c_char * self.nbytes).from_address(self.source))

    def _check_source(self):
        if self._checksum not in (None, self._source_checksum()):
            self._fault("a source was overwritten under a copy")

    def _fault(self, text):
        self.is_sound = False
        gpu.faults.append(text)


class Event:
    def __init__(self, stream):
        self.stream, self.count, self.time = stream, stream.count, stream.free_at

    def query(self):
        if self.time <= gpu.now:
            gpu.advance(self.time)
        return self.time <= gpu.now

    def synchronize(self):
        gpu.advance(self.time)


class Stream(torch.Stream):
    def __new__(cls, device=None):
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=len(gpu.streams), device_index=0, device_type=kind)

    def __init__(self, device=None):
        self.count, self.free_at, self.seen = 0, 0.0, {}
        gpu.streams.append(self)

    def __hash__(self):
        return self.stream_id

    def book(self, seconds):
        self.count += 1
        self.free_at = max(self.free_at, gpu.now) + seconds
        return self.count, self.free_at

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        with lock:
            self.free_at = max(self.free_at, event.time)
            self.seen[event.stream] = max(self.seen.get(event.stream, -1), event.count)
            for copy in list(gpu.copies):
                if copy.stream is event.stream and copy.count <= event.count:
                    copy.waiters.add(self)
                    copy.carry_out()

    def synchronize(self):
        gpu.advance(self.free_at)


class Graph:
    """It keeps addresses and no tensor, so a replay after its memory was freed is a fault."""

    def capture_begin(self, capture_error_mode):
        assert current_stream() is not gpu.default_stream and not gpu.is_capturing
        self.kernels, gpu.is_capturing = [], self

    def capture_end(self):
        gpu.is_capturing = False

    def replay(self):
        launches = gpu.launches
        for kernel in self.kernels:
            kernel()
        gpu.launches, gpu.graph_launches = launches, gpu.graph_launches + 1


class _Current(threading.local):
    stream = handle = None


_current = _Current()


class _Handle:
    """As in torch, a thread that ends leaves its handle of cuBLAS to the next."""

    def __init__(self):
        self.name = _idle_handles.pop() if _idle_handles else object()
        self.epoch = gpu.epoch
        self.release = weakref.finalize(self, _idle_handles.append, self.name)


_idle_handles = []


def use_blas():
    if _current.handle is not None and _current.handle.epoch is not gpu.epoch:
        _current.handle.release.detach()  # Autograd's thread outlives a test, unlike its handle.
        _current.handle = None
    _current.handle = _current.handle or _Handle()
    key = _current.handle.name, current_stream().stream_id
    if key not in gpu.workspaces:
        gpu.workspaces[key] = torch.empty(gpu.workspace_bytes, dtype=torch.uint8, device=NAME)


def current_stream(device=None):
    return _current.stream or gpu.default_stream


@contextlib.contextmanager
def stream(stream):
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


def synchronize(device=None):
    gpu.advance(max(each.free_at for each in gpu.streams))


def _register(address, nbytes, flags):
    if address in gpu.pinned:
        gpu.faults.append("pages were pinned twice, or unmapped while pinned")
    if gpu.pinned_bytes + nbytes > gpu.pin_limit_bytes:
        gpu.last_error = "CUDA error: out of memory"
        return 2
    gpu.pinned[address] = nbytes
    gpu.pin_calls += 1
    gpu.peak_pinned_bytes = max(gpu.peak_pinned_bytes, gpu.pinned_bytes)
    return 0


def _unregister(address):
    del gpu.pinned[address]
    gpu.pin_calls += 1
    return 0


def is_pinned(tensor):
    address = tensor.data_ptr()
    return any(start <= address < start + size for start, size in list(gpu.pinned.items()))


class _Backend(types.ModuleType):
    """`torch.sim`."""


backend = _Backend(f"torch.{NAME}")
CUDA_FUNCTIONS = {
    "current_stream": current_stream,
    "stream": stream,
    "synchronize": synchronize,
    "device": lambda device: contextlib.nullcontext(),
    "cudart": lambda: types.SimpleNamespace(
        cudaHostRegister=_register, cudaHostUnregister=_unregister
    ),
    "memory_stats_as_nested_dict": lambda device=None: {
        "allocated_bytes": {"all": {"current": gpu.used_bytes, "peak": gpu.peak_bytes}}
    },
    "is_current_stream_capturing": lambda: gpu.is_capturing,
    "memory_allocated": lambda device=None: gpu.used_bytes,
    "memory_reserved": lambda device=None: gpu.used_bytes,
    "max_memory_allocated": lambda device=None: gpu.peak_bytes,
    "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak_bytes", gpu.used_bytes),
    "mem_get_info": lambda device=None: (gpu.capacity_bytes - gpu.used_bytes, gpu.capacity_bytes),
    "get_device_properties": lambda device=None: types.SimpleNamespace(
        total_memory=gpu.capacity_bytes
    ),
    "empty_cache": lambda: None,
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "current_device": lambda: 0,
    "device_count": lambda: 1,
    "manual_seed_all": lambda seed: None,
    "get_rng_state": lambda device="cuda": torch.get_rng_state(),
    "set_rng_state": lambda new_state, device="cuda": None,
}
vars(backend).update(CUDA_FUNCTIONS, Stream=Stream, CUDAGraph=Graph, _is_in_bad_fork=lambda: False)
backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
