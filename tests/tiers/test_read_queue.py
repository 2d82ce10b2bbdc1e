import queue
import threading
import weakref

from torch_tiers.storage import pages
from torch_tiers.storage.scratch import Scratch
from torch_tiers.tiers.runtime.read_queue import Read, ReadQueue


def held_back(go):
    def allocate(nbytes):
        assert go.wait(60)
        return pages(nbytes)

    return allocate


def test_a_read_lets_go_of_its_extent_before_its_result_is_seen(tmp_path):
    extent, go, seen = Scratch(tmp_path).allocate(4096), threading.Event(), queue.Queue()
    alive = weakref.ref(extent)
    future = ReadQueue().submit(Read("page", extent, 0, 4096, held_back(go)))
    del extent
    future.add_done_callback(lambda _: seen.put(alive() is None))
    go.set()
    assert seen.get(timeout=60) and future.result().numel() == 4096


def test_a_cancelled_read_lets_go_of_its_extent_at_once(tmp_path):
    scratch, reads, go = Scratch(tmp_path), ReadQueue(), threading.Event()
    first, last = scratch.allocate(4096), scratch.allocate(4096)
    alive = weakref.ref(last)
    try:
        for _ in range(16):  # More than there are threads.
            reads.submit(Read("page", first, 0, 4096, held_back(go)))
        assert reads.submit(Read("page", last, 0, 4096)).cancel()
        del last
        assert alive() is None
    finally:
        go.set()
