"""Files, faults and child processes for the tests of the disk layer."""

import ctypes
import errno
import json
import mmap
import os
import random
import signal
import sys
import traceback
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_tiers._base.system import system
from torch_tiers.storage import StoredWriter

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's own books")
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

with closing(system.open(Path(__file__))) as file:
    SystemFile = type(file)


def noise(nbytes, seed=0):
    return random.Random(seed).randbytes(nbytes)


def tensor_of(data):
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def whole(extent):
    return raw(extent.read(0, extent.nbytes))


def declared(blobs):
    return {name: (torch.uint8, (len(data),)) for name, data in blobs.items()}


def store(path, blobs, metadata=None):
    metadata = metadata or {}
    with StoredWriter(path, declared(blobs), len(json.dumps(metadata))) as writer:
        for data in blobs.values():
            writer.write(tensor_of(data))
        writer.commit(metadata)
    return path


def split(content):
    """A safetensors file's header, parsed, and its data."""
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def joined(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def sealed(header, data):
    """A stored file whose header checksum is right, made as docs/file-format.md says."""
    text = json.dumps(header, separators=(",", ":")).encode()
    front = joined(text + b" " * (-(len(text) + 8) % 4096), b"")
    return front[:53] + b"%08x" % zlib.crc32(front[:53] + front[61:]) + front[61:] + data


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def listing(folder):
    """Everything under a folder, hidden or not, with the contents of the files."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def failing(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def refuse_direct(monkeypatch, when):
    """Acts as a file system that refuses O_DIRECT: the `"flag"` itself, or each `"transfer"`."""
    if sys.platform == "win32":
        return refuse_unbuffered(monkeypatch, when)
    import fcntl

    real_fcntl = fcntl.fcntl

    def no_flag(descriptor, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            failing(errno.EINVAL)()
        return real_fcntl(descriptor, command, flags)

    def no_transfer(real):
        def call(descriptor, *args):
            if real_fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                failing(errno.EINVAL)()
            return real(descriptor, *args)

        return call

    if when == "flag":
        monkeypatch.setattr(fcntl, "fcntl", no_flag)
    elif when == "transfer":
        monkeypatch.setattr(os, "preadv", no_transfer(os.preadv))
        monkeypatch.setattr(os, "pwrite", no_transfer(os.pwrite))


def refuse_unbuffered(monkeypatch, when):
    from torch_tiers._base.system import windows

    def no_flag(path, access, creation, flags, real=windows._open):
        if flags & windows._NO_BUFFERING:
            raise ctypes.WinError(87)
        return real(path, access, creation, flags)

    def no_transfer(file, *args, real=SystemFile._call):
        return (failing(errno.ENOTSUP) if file.direct else real)(file, *args)

    if when == "flag":
        monkeypatch.setattr(windows, "_open", no_flag)
    elif when == "transfer":
        monkeypatch.setattr(SystemFile, "_call", no_transfer)


@contextmanager
def file_size_limit(nbytes):
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def open_files(folder):
    """This process's descriptors of files in a folder, named or not, as paths under /proc."""
    links = Path("/proc/self/fd").iterdir()  # Others may close meanwhile, which realpath allows.
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


def cached_bytes(path):
    """How much of a file is in the page cache, by mincore(2)."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        flags = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), flags) == 0
    return sum(flag & 1 for flag in flags) * mmap.PAGESIZE


def added_peak_bytes(work):
    """What `work()` adds to the peak resident memory of this process."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


class Child:
    """Runs `work(pause)` in a forked process. `pause()` waits there until `resume` or `kill`."""

    def __init__(self, work):
        if not hasattr(os, "fork"):
            pytest.skip("Windows has no fork")
        self._paused, announce = os.pipe()
        wait, self._resume = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(120)  # A hang fails the test, and leaves no process behind.
                work(lambda: (os.write(announce, b"."), os.read(wait, 1)))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(announce)
        os.close(wait)

    def paused(self):
        assert os.read(self._paused, 1) == b".", "the child ended early"
        return self

    def resume(self):
        os.write(self._resume, b".")
        return self

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert self.exit_code() == -signal.SIGKILL

    def exit_code(self):
        _, status = os.waitpid(self.pid, 0)
        os.close(self._paused)
        os.close(self._resume)
        return os.waitstatus_to_exitcode(status)
