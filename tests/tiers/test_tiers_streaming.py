import itertools
import os
import signal
import threading
from concurrent import futures
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import torch_tiers as tt
from torch_tiers.storage import Extent
from torch_tiers.tiers.runtime.read_queue import Lane, Read, ReadQueue

PARTS = [None, ..., True, 1, slice(1, None, 2), [0, 2], torch.eye(3).bool()]
PARTS += [torch.arange(6) % 3 == 0, (torch.arange(6) % 3 == 0).byte()]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_mixed_keys_pick_what_they_pick_from_a_tensor():
    plain = torch.randn(6, 3, 3)
    streamed = tt.StreamedTensor.from_tensor(plain, chunk_rows=4)
    for key in itertools.chain(*(itertools.product(PARTS, repeat=n) for n in range(5))):
        try:
            expected = plain[key]
        except IndexError:
            continue
        if sum(part is ... for part in key) <= 1:
            assert torch.equal(streamed[key], expected), key


def test_narrow_indices_pick_from_more_rows_than_they_can_count():
    streamed = tt.StreamedTensor.from_tensor(torch.arange(40_000))
    assert streamed[np.array([5, -1], dtype=np.int16)].tolist() == [5, 39_999]


def test_the_values_of_a_npy_file_begin_after_all_of_its_header(tmp_path):
    header = b"{'descr': '<i8', 'fortran_order': False, 'shape': (3,)}".ljust(20_469) + b"\n"
    opening = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little")
    (tmp_path / "a.npy").write_bytes(opening + header + np.arange(3, dtype="<i8").tobytes())
    assert tt.StreamedTensor.from_file(tmp_path / "a.npy")[:].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "array", [np.ones((2, 3), order="F"), np.ones(3, ">f4"), np.array(["a"]), np.array([None])]
)
def test_a_npy_file_of_anything_but_plain_numbers_in_rows_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(tt.StorageError, match="not a plain numeric array"):
        tt.StreamedTensor.from_file(tmp_path / "a.npy")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_chunks_that_its_parent_is_reading_ahead(monkeypatch):
    streamed = tt.StreamedTensor.from_tensor(torch.arange(40), chunk_rows=10)
    parent, read = os.getpid(), Extent.read
    reading, forked = threading.Event(), threading.Event()

    def slow_read(*arguments):
        if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
            reading.set()
            forked.wait(60)
        return read(*arguments)

    monkeypatch.setattr(Extent, "read", slow_read)
    chunks = streamed.chunks()
    next(chunks)
    assert reading.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            os._exit(torch.cat(list(chunks)).tolist() != list(range(10, 40)))
        finally:
            os._exit(1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "values", [torch.arange(4.0).view(1, 4)[:, 1], torch.tensor([1 + 2j, 3j]).conj()], ids=str
)
def test_a_buffer_that_is_a_view_is_saved_with_the_values_that_it_shows(values, tmp_path):
    saved, loaded = nn.Module(), nn.Module()
    saved.view, loaded.view = nn.Buffer(values), nn.Buffer(torch.zeros_like(values))
    tt.save(saved, tmp_path)
    assert tt.load(loaded, tmp_path).view.tolist() == values.tolist()


def test_a_failed_read_takes_the_failures_of_those_after_it_along():
    def read(*_):
        if is_broken:
            raise tt.StorageError("cut short")
        return torch.ones(1)

    queue, lane, is_broken = ReadQueue(), Lane(2), True
    first, second = (Read("weight", SimpleNamespace(read=read), 0, 1, key=key) for key in range(2))
    queue.expect(lane, [first, second])
    futures.wait(queue._ahead[lane].values())
    with pytest.raises(tt.StorageError):
        queue.take(lane, first, [second])
    is_broken = False
    assert queue.take(lane, second, []).item() == 1


def test_one_lane_keeps_its_reads_while_another_moves_on():
    starts = []
    extent = SimpleNamespace(read=lambda start, *_: starts.append(start))
    queue, weights, pages = ReadQueue(), Lane(1), Lane(1)
    reads = [Read("weight", extent, start, start + 1, key=start) for start in range(2)]
    for lane, read in zip((weights, pages), reads, strict=True):
        queue.expect(lane, [read])
    for lane, read in zip((weights, pages), reads, strict=True):
        queue.take(lane, read, [])
    assert sorted(starts) == [0, 1]
