"""The native decoder program, against plain torch."""

import dataclasses

import pytest
import torch
from program_oracle import CASES, make_case

from torch_tiers import kernels
from torch_tiers.errors import TiersError
from torch_tiers.kernels.decoder import Buffer, Code, Inputs, Span, pack_part, pack_piece


def test_a_program_matches_torch(native_kernel):
    for settings in CASES:
        case = make_case(*settings)
        program, one_pass = case.bind()
        program.native.run([one_pass])
        case.assert_result(case.out)


@pytest.mark.parametrize("index", [5, 12, 19, 21])
def test_pieces_and_threads_change_no_bit(native_kernel, index, set_threads):
    case = make_case(*CASES[index])
    states = [state.clone() for state in case.states]
    program, one_pass = case.bind()
    program.native.run([one_pass])
    expected = case.out.clone()
    case.out.zero_()
    for state, before in zip(case.states, states, strict=True):
        state.copy_(before)
    program, one_pass = case.bind(streamed=True)
    set_threads(3)
    for number, op in enumerate(case.ops):
        if op.code is not Code.PRODUCT:
            program.native.run_part(one_pass, pack_part(number, number + 1))
            continue
        data, _, rows, _ = case.weights[op.weight]
        starts = range(0, rows, kernels.PANEL)
        pieces = data.split(kernels.PANEL) if data.ndim == 2 else data.chunk(len(starts))
        for row, piece in zip(starts, pieces, strict=True):
            end, piece = min(row + kernels.PANEL, rows), piece.view(-1).view(torch.uint8)
            program.native.run_part(one_pass, pack_piece(number, row, end, piece))
    assert torch.equal(case.out, expected)


def test_parts_and_pieces_out_of_range_are_refused(native_kernel):
    case = make_case(*CASES[0])
    program, one_pass = case.bind()
    data, _, rows, _ = case.weights[case.ops[2].weight]
    pieces = (0, 0, rows, data), (2, 16, rows + 16, data), (2, 0, rows, data[1:])
    parts = [pack_part(-1, 1), pack_part(0, len(case.ops) + 1), *(pack_piece(*p) for p in pieces)]
    program.native.run_part(one_pass, pack_piece(2, 0, rows, data))
    for part in parts:
        with pytest.raises(TiersError, match="refused"):
            program.native.run_part(one_pass, part)


@pytest.mark.parametrize(
    ("index", "lacking"), [(0, "angles"), (0, "cache"), (20, "recurrence"), (0, "matrices")]
)
def test_a_pass_that_lacks_an_input_is_refused_before_it_writes(native_kernel, index, lacking):
    case = make_case(*CASES[index])
    setattr(case.inputs, lacking, getattr(Inputs, lacking, None))
    program, one_pass = case.bind(streamed=lacking == "matrices")
    with pytest.raises(TiersError, match="refused"):
        program.native.run([one_pass])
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
