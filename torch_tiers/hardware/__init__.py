"""What the machine is and what it allows. Reading changes nothing; tuning is a separate call."""

from torch_tiers.hardware.bandwidth import measure_disk, measure_ram
from torch_tiers.hardware.cpu import blas_is_narrow, fast_half_dtypes
from torch_tiers.hardware.filesystem import describe_folder
from torch_tiers.hardware.machine import Hardware, detect
from torch_tiers.hardware.measurements import Bandwidth, measure, remembered
from torch_tiers.hardware.memory import (
    peak_resident_bytes,
    read_memory,
    resident_bytes,
    resident_parts,
    restart_peak,
    thread_faulted_bytes,
)

__all__ = [
    "Bandwidth",
    "Hardware",
    "blas_is_narrow",
    "describe_folder",
    "detect",
    "fast_half_dtypes",
    "measure",
    "measure_disk",
    "measure_ram",
    "peak_resident_bytes",
    "read_memory",
    "remembered",
    "resident_bytes",
    "resident_parts",
    "restart_peak",
    "thread_faulted_bytes",
]
