"""`detect`, and the `Hardware` value that it returns."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_tiers._base.display import Tabular
from torch_tiers._base.paths import PathLike, as_path, cache_folder
from torch_tiers._base.units import format_size
from torch_tiers.hardware import cpu, nested, tuning
from torch_tiers.hardware.accelerators import Gpu, find_gpus, half_dtype
from torch_tiers.hardware.container import find_container
from torch_tiers.hardware.cores import Cores, count_numa_nodes, read_cores
from torch_tiers.hardware.filesystem import Folder, describe_folder
from torch_tiers.hardware.memory import read_memory
from torch_tiers.kernels import kernel_name

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware(Tabular):
    """The machine as `detect` found it.

    `cores` is the number of threads to run: one for each physical core that this process may
    use, within its CPU quota. `ram_limit` and `ram_available` are bytes. `cores_source` and
    `ram_source` say where the tightest limits came from.
    """

    cpu_name: str
    is_xeon: bool
    cpu_features: frozenset[str]
    cores: int
    cores_source: str
    cpu_quota: float | None
    physical_cores: int
    numa_nodes: int
    ram_limit: int
    ram_available: int
    ram_source: str
    container: str | None
    device: torch.device
    gpus: tuple[Gpu, ...]
    ipex: str | None
    free_threaded: bool
    kernel: str
    spill_folder: Folder
    _cores: Cores = field(repr=False)

    def tune(self) -> tuning.Tuning:
        """Fits torch's threads, their CPUs, oneDNN and cuDNN to this machine.

        What the user has set is left alone. The result lists the changes and can undo them,
        except what a process can set only once: the inter-op threads and oneDNN's cache size.

            with tt.detect().tune() as tuning:
                print(tuning.changes)
        """
        cores = dataclasses.replace(self._cores, threads=self.cores)
        return tuning.tune(cores, self.device, self.ram_limit)

    def autocast(self) -> torch.autocast:
        """`torch.autocast` to a half dtype that `device` has natively; disabled if it has none."""
        dtype = self._half_dtype()
        return torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None)

    def to_device(self, obj: T) -> T:
        """`obj` with its tensors on `device`, through mappings, sequences, sets and dataclasses.

        Containers are copied and keep their types. A module moves in place, as in torch.
        """
        return nested.move(obj, self.device)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return _plain(self)

    def _half_dtype(self) -> torch.dtype | None:
        # The device has no index, so it may come to mean any GPU of its kind: suit the oldest.
        if kin := [half_dtype(gpu) for gpu in self.gpus if gpu.device.type == self.device.type]:
            return next(dtype for dtype in (None, torch.float16, torch.bfloat16) if dtype in kin)
        native = cpu.half_dtypes(self.cpu_features)
        return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in native), None)

    def _rows(self) -> list[tuple[str, str]]:
        """The labels and texts of the table that the command line prints."""
        vector = " ".join(name for name in cpu.VECTOR_FEATURES if name in self.cpu_features)
        quota = "" if self.cpu_quota is None else f", quota {self.cpu_quota:g}"
        cores = f"{self.cores} usable of {self.physical_cores} physical{quota}"
        return [
            ("CPU", self.cpu_name),
            ("Xeon", "yes" if self.is_xeon else "no"),
            ("Vector features", vector or "none found"),
            ("Cores", f"{cores} (from {self.cores_source})"),
            ("NUMA nodes", str(self.numa_nodes)),
            ("RAM limit", f"{format_size(self.ram_limit)} (from {self.ram_source})"),
            ("RAM available", format_size(self.ram_available)),
            ("Container", self.container or "none found"),
            ("Device", str(self.device)),
            *[(f"GPU {gpu.device}", _spell_gpu(gpu)) for gpu in self.gpus],
            ("Kernels", self.kernel),
            ("IPEX", f"{self.ipex} (not used)" if self.ipex else "not installed"),
            ("Free-threaded", "yes" if self.free_threaded else "no"),
            ("Spill folder", _spell_folder(self.spill_folder)),
        ]


def detect(root: PathLike = "/") -> Hardware:
    """Describes this machine, within its container's limits, and changes nothing.

    The CPU, memory and container are read from the `proc` and `sys` folders below `root`.
    Where files are missing or unreadable the result says less.

        hardware = tt.detect()
        print(hardware.cores, hardware.ram_available, hardware.device)
    """
    top = as_path(root)
    processors = cpu.read_processors(top)
    name, features = cpu.identify(top, processors)
    cores = read_cores(top, processors)
    memory = read_memory(top)
    gpus = find_gpus()
    return Hardware(
        cpu_name=name,
        is_xeon=cpu.is_xeon(name),
        cpu_features=features,
        cores=cores.threads,
        cores_source=cores.source,
        cpu_quota=cores.quota,
        physical_cores=cores.physical,
        numa_nodes=count_numa_nodes(top),
        ram_limit=memory.limit_bytes,
        ram_available=memory.available_bytes,
        ram_source=memory.source,
        container=find_container(top),
        device=torch.device(gpus[0].device.type if gpus else "cpu"),
        gpus=gpus,
        ipex=_ipex_version(),
        free_threaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        kernel=kernel_name(),
        spill_folder=describe_folder(cache_folder()),
        _cores=cores,
    )


def _ipex_version() -> str | None:
    # Not imported: it ends the process when its version is not torch's.
    try:
        return importlib.metadata.version("intel_extension_for_pytorch")
    except importlib.metadata.PackageNotFoundError:
        return None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    return str(value) if isinstance(value, Path | torch.device) else value


def _spell_gpu(gpu: Gpu) -> str:
    capability = ", capability {}.{}".format(*gpu.capability) if gpu.capability else ""
    return f"{gpu.name}, {format_size(gpu.memory_bytes)}{capability}{', bf16' if gpu.bf16 else ''}"


def _spell_folder(folder: Folder) -> str:
    notes = [folder.file_system or "unknown file system"]
    if folder.in_ram:
        notes.append("which is RAM")
    if folder.free_bytes is not None:
        notes.append(f"{format_size(folder.free_bytes)} free")
    return f"{folder.path} ({', '.join(notes)})"
