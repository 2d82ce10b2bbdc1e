"""An estimate of which is faster for a weight in RAM: the CPU's product, or a copy to the GPU."""

from __future__ import annotations

from dataclasses import dataclass

# PCIe 3.0 with 16 lanes or 4.0 with 8, which is what small GPUs have. A plan does not measure it.
_BUS_BYTES_PER_S = 12e9
# What Python and the driver take for one copy and its product, and Python for one on the CPU.
_COPY_S, _CALL_S = 120e-6, 40e-6
# One core reads RAM at the first rate, and multiplies packed bytes by tokens at the second.
_CORE_BYTES_PER_S, _CORE_TOKEN_BYTES_PER_S = 10e9, 25e9
_RAM_BYTES_PER_S = 40e9
# More would need buffers in RAM that no plan has set aside.
_MOST_TOKENS = 8


@dataclass(frozen=True)
class Rates:
    """`cores` run the native kernels. The rate of RAM is None unless it has been measured."""

    cores: int = 0
    ram_bytes_per_s: float | None = None

    def tokens_faster_on_cpu(self, nbytes: int) -> int:
        """The most tokens for which the CPU is the faster with `nbytes` of a weight, or 0."""
        if not self.cores:
            return 0
        assumed = min(self.cores * _CORE_BYTES_PER_S, _RAM_BYTES_PER_S)
        spare_s = max(nbytes / _BUS_BYTES_PER_S, _COPY_S) - _CALL_S
        if nbytes / (self.ram_bytes_per_s or assumed) >= spare_s:
            return 0
        return min(int(spare_s * self.cores * _CORE_TOKEN_BYTES_PER_S / nbytes), _MOST_TOKENS)
