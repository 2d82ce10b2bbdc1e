"""Calls that must be refused before any memory is touched."""

import ctypes
import pickle
import struct

import pytest
import torch
from kernel_oracles import FORMATS, matrix_of

from torch_tiers.errors import FormatError, TiersError
from torch_tiers.kernels import Matrix, library, quantize


@pytest.fixture
def matrix(kernel):
    return matrix_of(torch.randn(20, 40), "q4")


@pytest.mark.parametrize("format", FORMATS)
def test_data_must_be_exactly_the_matrix(format):
    data = matrix_of(torch.randn(20, 40), format).data
    for wrong in data[:-1], data.repeat(2), data.repeat(2)[::2], data.char(), data[None]:
        with pytest.raises(FormatError, match=rf"shape \[{len(data)}\]"):
            Matrix(wrong, format, 20, 40)
    for shape in (33, 40), (20, 65), (-20, -40), (2**62, 2**62):
        with pytest.raises(FormatError):
            Matrix(data, format, *shape)


def test_quantize_takes_a_float_matrix_and_a_packed_format():
    for format in "q7", "bf16", None:
        with pytest.raises(FormatError, match="Choose from int8, q4, q4_min"):
            quantize(torch.ones(4, 4), format)
    for values in torch.ones(4), torch.ones(2, 2, 2), torch.ones(4, 4, dtype=torch.int32):
        with pytest.raises(FormatError, match="2-D tensors"):
            quantize(values, "q4")


def test_a_product_checks_its_input_and_bias(matrix):
    for x in torch.ones(2, 39), torch.ones(2, 41), torch.tensor(1.0), torch.ones(2, 40).long():
        with pytest.raises(TiersError, match=r"floats of shape \[\.\.\., 40\]"):
            matrix.linear(x)
    for bias in torch.ones(19), torch.ones(1), torch.ones(1, 20):
        with pytest.raises(TiersError, match=r"bias must have shape \[20\]"):
            matrix.linear(torch.ones(2, 40), bias)
    with pytest.raises(TiersError, match="input is on meta"):
        matrix.linear(torch.ones(2, 40, device="meta"))
    with pytest.raises(TiersError, match="bias is on meta"):
        matrix.linear(torch.ones(2, 40), torch.ones(20, device="meta"))


def test_out_must_have_room_of_its_own_for_every_value(matrix):
    def wrong(rows, cols):
        yield from (torch.ones(rows - 1, cols), torch.ones(rows, cols - 1))
        yield from (torch.ones(rows, cols).half(), torch.ones(rows, cols, device="meta"))
        yield from (torch.ones(cols, rows).T, torch.ones(cols).expand(rows, cols))

    for out in wrong(3, 20):
        with pytest.raises(TiersError, match="out must be"):
            matrix.linear(torch.ones(3, 40), out=out)
    for out in wrong(20, 40):
        with pytest.raises(TiersError, match="out must be"):
            matrix.dequantize(torch.float32, out=out)
    with pytest.raises(TiersError, match="float dtype"):
        matrix.dequantize(torch.int32)


def test_indices_must_name_rows(matrix):
    for index in -1, 20, 31, 2**40:
        with pytest.raises(IndexError, match=f"Index {index} is out of range for 20 rows"):
            matrix.gather(torch.tensor([0, index]), torch.float32)
    for indices in torch.tensor([1.0]), torch.tensor([True]):
        with pytest.raises(TiersError, match="integers"):
            matrix.gather(indices, torch.float32)


def test_data_that_lost_its_storage_is_refused(native_kernel):
    matrix = matrix_of(torch.randn(20, 40), "q4")
    matrix.data.untyped_storage().resize_(0)
    with pytest.raises(TiersError, match="lost its storage"):
        matrix.linear(torch.ones(40))
    with pytest.raises(TiersError, match="lost its storage"):
        matrix.dequantize(torch.float32)


def test_a_matrix_follows_its_data_when_moved_or_pickled(matrix):
    x = torch.randn(40)
    expected = matrix.linear(x)
    matrix.data.share_memory_()
    assert torch.equal(matrix.linear(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(matrix)).linear(x), expected)


WRONG_FIELDS = {
    "kernel": (-1, 99),
    "data": (0,),
    "nbytes": (0, 1151, 1153),
    "format": (-1, 0, 3, 6),
    "rows": (-20, 33, 2**62),
    "cols": (-40, 65, 2**62),
    "tokens": (-1, 2**62),
    "floats": (0,),
    "dtype": (-1, 3),
    "row_stride": (-1, 2**62),
    "col_stride": (-1, 2**62),
    "out": (0,),
    "out_dtype": (3,),
    "out_row_stride": (19,),
    "out_col_stride": (2,),
    "bias_dtype": (3,),
    "count": (-1, 21),
    "trial_count": (-1, 1),
    "reach": (-1, 1 << 40),
}


@pytest.mark.parametrize("function", ["tt_quantize", "tt_unpack", "tt_linear"])
def test_the_c_interface_checks_every_field_itself(function):
    data, floats = quantize(torch.randn(20, 40), "q4").data, torch.ones(20, 40)
    out = torch.ones(20, 20)
    matrix = {
        "kernel": 0,
        "data": data.data_ptr(),
        "nbytes": 1152,
        "format": 4,
        "rows": 20,
        "cols": 40,
    }
    values = {"floats": floats.data_ptr(), "dtype": 0, "row_stride": 40, "col_stride": 1}
    result = {"out": out.data_ptr(), "out_dtype": 0, "out_row_stride": 20, "out_col_stride": 1}
    bias = {"bias": floats.data_ptr(), "bias_dtype": 0}
    search = dict.fromkeys(["prices", "trials", "trial_count", "reach", "emphasis"], 0)
    fields = {
        "tt_quantize": {**matrix, **values, **search},
        "tt_unpack": {**matrix, **values, "indices": 0, "count": 20},
        "tt_linear": {**matrix, "tokens": 20, **values, **result, **bias},
    }[function]

    def status(**changes):
        call = struct.pack(f"{len(fields)}q", *(fields | changes).values())
        sums = [(ctypes.c_double * 2)()] if function == "tt_quantize" else []
        return getattr(library._open(), function)(call, *sums)

    assert status() == 0
    for name in fields:
        for value in WRONG_FIELDS.get(name, ()):
            assert status(**{name: value}) == 1, (name, value)
