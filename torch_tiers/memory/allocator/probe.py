"""Tries a newly built shim. Run as a script, so that a mismatch with torch crashes only this."""

from __future__ import annotations

import ctypes
import sys

import torch


def _compute() -> torch.Tensor:
    # A convolution reaches oneDNN, which uses the raw interface; a resize, the storage's allocator.
    images = torch.arange(2.0**18).view(4, 16, 64, 64) % 7
    return torch.conv2d(images, torch.ones(16, 16, 3, 3)).resize_(2**20)[: 2**17].clone()


def _probe(path: str) -> None:
    library = ctypes.CDLL(path)
    library.tiers_install.restype = ctypes.c_bool
    library.tiers_configure.argtypes = [ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t]
    expected = _compute()
    if not library.tiers_install():
        sys.exit("torch did not accept the allocator")
    library.tiers_configure(True, 2**30, 2**30)
    results = [_compute() for _ in range(3)]
    library.tiers_configure(False, 0, 0)
    counts = (ctypes.c_uint64 * 5)()
    library.tiers_take_counts(counts)
    if not counts[0]:
        sys.exit("torch's tensors did not come from the allocator")
    if not all(torch.equal(result, expected) for result in results):
        sys.exit("results changed under the allocator")


if __name__ == "__main__":
    _probe(sys.argv[1])
