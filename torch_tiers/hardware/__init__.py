"""What the machine is and what it allows. Reading changes nothing; tuning is a separate call."""

from torch_tiers.hardware.cpu import fast_half_dtypes
from torch_tiers.hardware.filesystem import describe_folder
from torch_tiers.hardware.machine import Hardware, detect
from torch_tiers.hardware.memory import peak_resident_bytes, read_memory, resident_bytes

__all__ = [
    "Hardware",
    "describe_folder",
    "detect",
    "fast_half_dtypes",
    "peak_resident_bytes",
    "read_memory",
    "resident_bytes",
]
