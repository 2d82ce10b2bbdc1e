"""Weights that are not in memory in one piece. csrc/chunks.h declares the other side."""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import POINTER, c_double, c_int64, c_void_p

from torch_tiers.errors import BudgetError
from torch_tiers.kernels.native import Native


class Chunk(ctypes.Structure):
    _fields_ = (
        ("owner", c_int64),
        ("start", c_int64),
        ("nbytes", c_int64),
        ("data", c_int64),
        ("buffer", c_int64),
        ("buffer_bytes", c_int64),
        ("descriptor", c_int64),
        ("offset", c_int64),
        ("version", c_int64),
        ("heat", c_double),
    )


class Chunks(ctypes.Structure):
    _fields_ = (
        ("chunks", POINTER(Chunk)),
        ("count", c_int64),
        ("found_bytes", c_int64),
        ("missed_bytes", c_int64),
    )


Fetch = ctypes.CFUNCTYPE(c_void_p, POINTER(Chunk), c_void_p)


class Reading(ctypes.Structure):
    _fields_ = (
        ("reader", c_void_p),
        ("slots", POINTER(c_void_p)),
        ("slot_count", c_int64),
        ("slot_bytes", c_int64),
        ("fetch", Fetch),
        ("is_traced", c_int64),
        ("bytes_read", c_int64),
    )


class ReaderThreads:
    """The library's reading threads, which end with this object. A forked child has none."""

    def __init__(self, native: Native) -> None:
        library, self.pid = native.library, os.getpid()
        library.tt_open_reader.restype = c_void_p
        self.address = library.tt_open_reader()
        if not self.address:
            raise BudgetError("The operating system refused the memory for reading. Free some.")
        weakref.finalize(self, _close, library, self.address, self.pid).atexit = False


def _close(library: ctypes.CDLL, address: int, pid: int) -> None:
    if pid == os.getpid():
        library.tt_close_reader(c_void_p(address))
