"""A write that goes on behind its caller is never lost, overtaken or missed by a read."""

import errno
import os
import random
import threading

import pytest
import torch
from disk_samples import SystemFile, failing

from torch_tiers.errors import StorageError
from torch_tiers.storage import Scratch
from torch_tiers.storage.write_queue import PendingWrite, WriteQueue

SIZE = 40_000


def filled(value, count=SIZE):
    return torch.full((count,), value, dtype=torch.uint8)


@pytest.fixture
def extent(tmp_path):
    extent = Scratch(tmp_path).allocate(SIZE)
    extent.write(0, filled(0))
    return extent


@pytest.fixture(params=["running", "held up"])
def queue(request):
    """A thread that is held up leaves every write pending until someone needs it."""
    queue, gate = WriteQueue(), threading.Event()
    if request.param == "held up":
        queue._thread.submit(gate.wait)
    yield queue
    gate.set()


def test_reads_see_all_earlier_writes_in_their_order(extent, queue):
    expected, draw = filled(0), random.Random(0)
    for value in range(1, 250):
        start, stop = sorted(draw.sample(range(SIZE + 1), 2))
        if (choice := draw.random()) < 0.7:
            extent.write(start, filled(value, stop - start), behind=queue if choice < 0.6 else None)
            expected[start:stop] = value
        elif choice < 0.9:
            assert torch.equal(extent.read(start, stop), expected[start:stop])
        else:
            queue.drain(draw.randrange(SIZE))
    assert torch.equal(extent.read(0, SIZE), expected)


def test_a_write_that_fails_is_reported_and_lands_once_the_disk_works(extent, queue, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SystemFile, "write_at", failing(errno.EIO))
        extent.write(0, filled(1), behind=queue)
        for use in queue.drain, lambda: extent.read(9, 10), lambda: extent.place(0, SIZE):
            with pytest.raises(StorageError):
                use()
    extent.write(100, filled(2, SIZE - 100), behind=queue)
    assert torch.equal(extent.read(0, SIZE), torch.cat([filled(1, 100), filled(2, SIZE - 100)]))


def test_draining_leaves_the_newest_writes_that_fit():
    queue, gate = WriteQueue(), threading.Event()
    queue._thread.submit(gate.wait)
    writes = [PendingWrite(0, 1, lambda: None, held_bytes=10) for _ in range(4)]
    for write in writes:
        queue.submit(write)
    queue.drain(25)
    done = [write.is_done for write in writes]
    gate.set()
    assert done == [True, True, False, False]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_reads_what_was_written_behind(extent):
    queue = WriteQueue()
    for start in range(0, SIZE, 400):
        extent.write(start, filled(7, 400), behind=queue)
    if (child := os.fork()) == 0:
        is_right = False
        try:
            is_right = set(extent.read(0, SIZE).tolist()) == {7}
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
