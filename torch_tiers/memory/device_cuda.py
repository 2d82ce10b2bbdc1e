"""The `Device` of CUDA and ROCm. The tiers reach them only through it."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tiers._base.units import format_size
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.kernels import gpu
from torch_tiers.memory.blas_workspaces import BlasWorkspaces
from torch_tiers.memory.device_base import Device

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context, whichever is current.


class CudaDevice(Device):
    """Copies run on a stream of their own, and memory is allocated on the computation's.

    torch's allocator hands a freed block straight to the next request on the same stream. So a
    copy waits for an event that was recorded after its target was allocated.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copies = self._backend.Stream(device)
        self._captures, self._capture_lock = self._backend.Stream(device), threading.Lock()
        self._has_warned = False
        # The context, cuBLAS and Triton's compiler take RAM on first use, under no budget.
        self._workspaces = BlasWorkspaces(device, self.used_bytes)
        gpu.prepare(device)

    def record(self) -> Any:
        return self._backend.current_stream(self.device).record_event()

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Any) -> Any:
        self._copies.wait_event(after)
        # Leaving a stream's context restores the current device's stream, and so would start a
        # context on GPU 0 in a thread that has never chosen a device.
        with self._backend.device(self.device), self._backend.stream(self._copies):
            target.copy_(source, non_blocking=True)
        return self._copies.record_event()

    def wait(self, event: Any, tensor: torch.Tensor) -> None:
        stream = self._backend.current_stream(self.device)
        stream.wait_event(event)
        # This does nothing on the stream that allocated it, which is the usual case.
        tensor.record_stream(stream)

    def pin(self, address: int, nbytes: int) -> bool:
        # torch's own pinned allocator rounds sizes up to a power of two, and keeps what is freed.
        with self._backend.device(self.device):
            code = int(self._backend.cudart().cudaHostRegister(address, nbytes, _PORTABLE))
        if code:
            reason = self._take_error() or f"error {code}"
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"CUDA refuses to pin another {format_size(nbytes)} of RAM ({reason}), so "
                    "some copies to the GPU will be slower. A lower ram budget pins less.",
                    TiersWarning,
                    stacklevel=2,
                )
        return not code

    def unpin(self, address: int) -> None:
        with self._backend.device(self.device):
            if code := int(self._backend.cudart().cudaHostUnregister(address)):
                raise TiersError(f"CUDA cannot unpin RAM: {self._take_error() or code}.")

    def used_bytes(self) -> int:
        return self._allocated("current")

    def peak_bytes(self) -> int:
        return self._allocated("peak")

    def free_bytes(self) -> int:
        cached_bytes = self._backend.memory_reserved(self.device) - self.used_bytes()
        return int(self._backend.mem_get_info(self.device)[0] + cached_bytes)

    def is_capturing(self) -> bool:
        return bool(self._backend.is_current_stream_capturing())

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        # `torch.cuda.graph` would wait for the device, collect garbage and empty the allocator.
        # A graph's first capture makes tensors for the generator, which later ones write to.
        with self._capture_lock, torch.inference_mode(False), self._backend.device(self.device):
            graph, collects = self._backend.CUDAGraph(), gc.isenabled()
            gc.disable()  # Freeing another graph, or pinned RAM, could break the capture.
            try:
                with self._backend.stream(self._captures):
                    graph.capture_begin(capture_error_mode="thread_local")
                    try:
                        for launch in launches:
                            launch()
                    finally:
                        graph.capture_end()
            finally:
                if collects:
                    gc.enable()
        return graph.replay

    def lacking_workspace_bytes(self) -> int | None:
        return self._workspaces.lacking_bytes()

    def take_workspace(self) -> None:
        self._workspaces.take()

    def _allocated(self, which: str) -> int:
        # `memory_allocated` would flatten and sort all the allocator's statistics to give this one.
        statistics = self._backend.memory_stats_as_nested_dict(self.device)
        return int(statistics["allocated_bytes"]["all"][which])

    def _take_error(self) -> str | None:
        """The runtime keeps a call's error until the next launch, which would raise it."""
        try:
            torch.ones(1, device=self.device)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None
