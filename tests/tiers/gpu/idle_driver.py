"""Triton's own compiler and launcher, over a CUDA driver that runs nothing.

A process that has installed it cannot be rid of it.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import torch


class Driver:
    def __init__(self, library):
        self._library, self.capability = library, (8, 0)

    def count(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def watch(self, sizes):
        """Has each launch keep its first arguments, which have these sizes in bytes."""
        (ctypes.c_int * 16).in_dll(self._library, "sizes")[: len(sizes)] = sizes
        ctypes.c_int.in_dll(self._library, "watched").value = len(sizes)

    def arguments(self):
        kept = (ctypes.c_ulonglong * 16).in_dll(self._library, "arguments")
        return kept[: self.count("watched")]


def install(folder):
    """Tensors of any device that has addresses now count as those of CUDA device 0."""
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))
    import triton
    from triton.backends.nvidia import driver as nvidia

    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    options = ["-shared", "-fPIC", f"-I{nvidia.include_dirs[0]}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, source, "-o", path], check=True)
    driver = Driver(ctypes.CDLL(str(path)))
    # Triton's modules name more of the driver than they call.
    sys.setdlopenflags(os.RTLD_LAZY)
    active = nvidia.CudaDriver()
    active.get_device_capability = lambda index: driver.capability
    active.get_current_device = torch.cuda.current_device = int
    active.get_current_stream = abs
    triton.runtime.driver.set_active(active)

    from torch_tiers.kernels import gpu, triton_launch

    triton_launch.index_of = lambda device: 0
    gpu._tried = lambda device, setting: triton_launch
    return driver
