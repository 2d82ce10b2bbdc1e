"""Peak memory of some work in a process that has only done its imports.

The imports take most of a fresh process's time, so one process does them and forks a child for
each piece of work. Linux maps none of the parent's code into a child, so the child first maps the
pages that the parent has. Its peak then rises as that of a fresh process does.
"""

import ctypes
import json
import mmap
import os
import re
import sys
import traceback
from pathlib import Path

import numpy as np


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _resident_file_pages():
    pages = []
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, rights, *_, name = line.split()
            if name.startswith("/") and rights.startswith("r"):
                first, last = (int(each, 16) // mmap.PAGESIZE for each in addresses.split("-"))
                entries = os.pread(pagemap.fileno(), 8 * (last - first), 8 * first)
                pages.append(first + np.flatnonzero(np.frombuffer(entries, np.int64) < 0))
    return np.concatenate(pages)


def in_child(work, *arguments):
    """What `work` returns as a dictionary, with `peak`: the rise of the kernel's VmHWM."""
    pages, (reading, writing) = _resident_file_pages(), os.pipe()
    if not (child := os.fork()):
        try:
            for page in pages:
                ctypes.string_at(int(page) * mmap.PAGESIZE, 1)
            Path("/proc/self/clear_refs").write_text("5")
            start = status_bytes("VmRSS")
            result = work(*arguments) or {}
            result["peak"] = status_bytes("VmHWM") - start
        except BaseException:
            result = {"error": traceback.format_exc()}
        os.write(writing, json.dumps(result).encode())
        sys.stderr.flush()
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return json.loads(text) if text else {"error": f"The child ended with status {status}."}
