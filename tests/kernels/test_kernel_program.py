"""The native decoder program, against plain torch."""

import ctypes
import dataclasses
import sys

import pytest
import torch
from program_oracle import CASES, make_case

from torch_tiers import kernels
from torch_tiers.errors import TiersError
from torch_tiers.kernels import library
from torch_tiers.kernels.chunks import Chunk, Chunks, Fetch, ReaderThreads, Reading
from torch_tiers.kernels.decoder import Buffer, Code, Span


def test_a_program_matches_torch(native_kernel):
    for settings in CASES:
        case = make_case(*settings)
        program, passes = case.bind()
        program.native.run(passes)
        case.assert_result(case.out)


def handle_of(file):
    if sys.platform != "win32":
        return file.fileno()
    import msvcrt

    return msvcrt.get_osfhandle(file.fileno())


class OnDisk:
    """A case's matrices in a file, in chunks of 16 rows or of one. Every third is in memory."""

    def __init__(self, case, file):
        self.headers, self.threads = {}, ReaderThreads(library.load())
        for number in case.matrices():
            data, _, rows, _ = case.weights[number]
            size = data.nbytes // (rows if data.ndim == 2 else -(-rows // kernels.PANEL))
            chunks = (Chunk * (data.nbytes // size))()
            for index, chunk in enumerate(chunks):
                chunk.start, chunk.nbytes = index * size, size
                chunk.descriptor, chunk.offset = handle_of(file), file.tell() + chunk.start
                chunk.data = (data.data_ptr() + chunk.start) * (index % 3 == 1)
            file.write(data.view(-1).view(torch.uint8).numpy().tobytes())
            self.headers[number] = Chunks(chunks, len(chunks))
        file.flush()
        self.slots = torch.empty(2, 1 << 15, dtype=torch.uint8)
        addresses = (ctypes.c_void_p * 2)(*(slot.data_ptr() for slot in self.slots))
        self.reading = Reading(self.threads.address, addresses, 2, 1 << 15, Fetch(lambda *_: None))
        tables = {number: ctypes.addressof(header) for number, header in self.headers.items()}
        self.program, self.passes = case.bind(tables)

    def run(self):
        self.program.native.run(self.passes, self.reading)


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "weights").open("w+b") as opened:
        yield opened


@pytest.mark.parametrize("index", [5, 12, 19, 21, -1, -6, -7])
def test_chunks_and_threads_change_no_bit(native_kernel, index, set_threads, file):
    case = make_case(*CASES[index])
    states = [state.clone() for state in case.states]
    program, passes = case.bind()
    program.native.run(passes)
    expected = case.out.clone()
    case.out.zero_()
    for state, before in zip(case.states, states, strict=True):
        state.copy_(before)
    set_threads(3)
    (on_disk := OnDisk(case, file)).run()
    assert torch.equal(case.out, expected)
    assert 0 < on_disk.reading.bytes_read < file.tell()


@pytest.mark.parametrize(("field", "change"), [("start", 16), ("nbytes", -1), ("buffer", 8)])
@pytest.mark.parametrize("index", [0, -7])
def test_chunks_that_do_not_cover_their_matrix_are_refused(
    native_kernel, file, index, field, change
):
    case = make_case(*CASES[index])
    on_disk = OnDisk(case, file)
    chunk = on_disk.headers[case.matrices()[-1]].chunks[0]
    setattr(chunk, field, getattr(chunk, field) + change)
    with pytest.raises(TiersError, match="refused"):
        on_disk.run()
    assert (case.workspace == 255).all()


@pytest.mark.parametrize(
    ("index", "lacking"), [(0, "angles"), (0, "cache"), (20, "recurrence"), (0, "matrices")]
)
def test_a_pass_that_lacks_an_input_is_refused_before_it_writes(native_kernel, index, lacking):
    case = make_case(*CASES[index])
    if lacking != "matrices":
        setattr(case.context, lacking, type(getattr(case.context, lacking))())
    program, passes = case.bind(dict.fromkeys(case.matrices() * (lacking == "matrices"), 0))
    with pytest.raises(TiersError, match="refused"):
        program.native.run(passes)
    assert (case.workspace == 255).all()


@pytest.mark.parametrize(
    ("code", "change"),
    [
        (Code.NORM, {"weight": 1000}),
        (Code.NORM, {"out": Span(Buffer.X, cols=70)}),
        (Code.PRODUCT, {"weight": 0}),
        (Code.ROTATE, {"count": 1}),
        (Code.ATTEND, {"count": 3}),
        (Code.ADD, {"other": Span(Buffer.ROW, col=1 << 20, cols=70)}),
        (Code.ADD, {"other": Span(Buffer.ROW, cols=1 << 62)}),
        (Code.ADD, {"code": 99}),
    ],
    ids=str,
)
def test_an_op_that_leaves_its_buffers_or_weights_has_no_workspace(native_kernel, code, change):
    case = make_case(*CASES[0])
    assert case.bind()[0].workspace_bytes(torch.float32, 1) > 0
    index = next(index for index, op in enumerate(case.ops) if op.code is code)
    case.ops[index] = dataclasses.replace(case.ops[index], **change)
    assert case.bind()[0].workspace_bytes(torch.float32, 1) < 0
