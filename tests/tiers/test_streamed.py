import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from twins import relative_error, run_python

import torch_tiers as tt

DATA = torch.randn(203, 3, 40, generator=torch.Generator().manual_seed(0))
KEYS = [
    0,
    -1,
    slice(None),
    slice(17, 150, 7),
    slice(5, 5),
    (slice(10, 70), 1, slice(3, 9)),
    (Ellipsis, 2),
    (None, 4),
    [200, 3, 3, -2],
    [],
    torch.tensor([[1, 99], [202, 0]]),
    (torch.tensor([5, 100]), torch.tensor([2, 0])),
    (slice(30, 40), [2, 0]),
    DATA[:, 0, 0] > 1,
]


@pytest.mark.parametrize("format", [None, "bf16", "int8", "q4"])
def test_it_indexes_and_iterates_as_a_tensor(format):
    streamed = tt.StreamedTensor.from_chunks(DATA.split(50), format=format, chunk_rows=32)
    whole = torch.cat(list(streamed.chunks()))
    assert (streamed.shape, streamed.dtype, streamed.format) == (DATA.shape, DATA.dtype, format)
    assert relative_error(whole, DATA) <= {None: 0, "q4": 0.1}.get(format, 0.01)
    streamed.load(1)
    assert torch.equal(torch.stack(list(streamed)), whole)
    for key in KEYS:
        assert torch.equal(streamed[key], whole[key]), key
    for key in (203, [-204], 1.5):
        with pytest.raises(IndexError):
            streamed[key]


def test_it_opens_files_without_copying_them(tmp_path, own_cache):
    safetensors.torch.save_file({"a": DATA, "ids": torch.arange(9)}, tmp_path / "a.safetensors")
    np.save(tmp_path / "a.npy", DATA.numpy())
    (tmp_path / "raw").write_bytes(b"abc" + DATA.numpy().tobytes())
    opened = [
        tt.StreamedTensor.from_file(tmp_path / "a.safetensors", "a", chunk_rows=10),
        tt.StreamedTensor.from_file(tmp_path / "a.npy", chunk_rows=10),
        tt.StreamedTensor.from_file(tmp_path / "raw", shape=DATA.shape, dtype=DATA.dtype, offset=3),
    ]
    assert all(torch.equal(streamed[:], DATA) for streamed in opened)
    assert tt.StreamedTensor.from_file(tmp_path / "a.safetensors", "ids")[4] == 4
    assert not list(own_cache.iterdir())
    with pytest.raises(tt.StorageError, match="ids"):
        tt.StreamedTensor.from_file(tmp_path / "a.safetensors")
    with pytest.raises(tt.StorageError, match="raw"):
        tt.StreamedTensor.from_file(tmp_path / "raw", shape=(204, 3, 40), dtype=DATA.dtype)


def test_it_opens_a_packed_weight_that_was_saved(tmp_path):
    table = tt.save(tt.quantize(nn.Embedding(100, 64), "int8"), tmp_path)
    streamed = tt.StreamedTensor.from_file(tmp_path / "tiers.safetensors", "weight", chunk_rows=20)
    assert streamed.format == "int8" and streamed.nbytes == table.weight.nbytes
    assert torch.equal(streamed[37:], table.weight.dequantize()[37:])


def test_chunks_are_loaded_and_unloaded_under_the_limit():
    data = torch.randn(2048, 512)
    streamed = tt.StreamedTensor.from_tensor(data, chunk_rows=512, limit="2MiB")
    streamed.load(0).zero_()
    assert torch.equal(streamed.load(-1), data[1536:]) and torch.equal(streamed[:9], data[:9])
    assert (streamed.loaded, streamed.loaded_bytes) == ((0, 3), 2 << 20)
    with pytest.raises(tt.BudgetError, match="unload"):
        streamed.load(1)
    streamed.unload(0)
    streamed.load(1)
    assert streamed.loaded == (1, 3)
    with pytest.raises(tt.BudgetError, match="one chunk"):
        tt.StreamedTensor.from_tensor(data, chunk_rows=2048, limit="2MiB")


@pytest.mark.parametrize(
    "chunks", [[], [DATA, DATA[:, :2]], [DATA, DATA.double()], [DATA * torch.inf]]
)
def test_chunks_that_do_not_go_together_are_refused(chunks):
    with pytest.raises(tt.FormatError):
        tt.StreamedTensor.from_chunks(chunks, format="int8")


def test_a_tensor_many_times_its_limit_is_written_and_read_within_it():
    code = """
        import torch, torch_tiers as tt
        from torch_tiers import hardware
        def total(count):
            chunk = torch.empty(256, 1024)
            chunks = (chunk.fill_(i) for i in range(count))
            streamed = tt.StreamedTensor.from_chunks(chunks, limit="16MiB")
            return sum(float(chunk[:, 0].sum()) for chunk in streamed.chunks())
        total(2)
        start = hardware.restart_peak()
        print(total(300), (hardware.peak_resident_bytes() - start) / 2**20)
    """
    total, peak_mib = map(float, run_python(code).split())
    assert total == 256 * sum(range(300)) and peak_mib < 16
