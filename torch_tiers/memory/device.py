"""Opens a GPU as the kind of `Device` that it is."""

from __future__ import annotations

import functools

import torch

from torch_tiers.memory.device_base import Device
from torch_tiers.memory.device_cuda import CudaDevice


@functools.cache
def open_device(device: torch.device) -> Device:
    """The one `Device` of a GPU. Opening it starts the driver."""
    has_cuda_interface = hasattr(torch.get_device_module(device), "cudart")
    return CudaDevice(device) if has_cuda_interface else Device(device)
