import errno
import json
import os
import random
import shutil
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from disk_samples import (
    Child,
    SystemFile,
    added_peak_bytes,
    declared,
    failing,
    file_size_limit,
    flip,
    linux_only,
    listing,
    noise,
    open_files,
    raw,
    sealed,
    split,
    store,
    tensor_of,
    whole,
)

from torch_tiers.errors import StorageError
from torch_tiers.storage import StoredFile, StoredWriter, stored_bytes

MiB = 2**20
SEGMENT = 256 * 1024
SIZES = {"odd": 3, "none": 0, "large": 65536, "small": 65535, "long": 2 * MiB + 9, "end": 0}
BLOBS = {name: noise(nbytes, seed=nbytes) for name, nbytes in SIZES.items()}


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "weights.safetensors", BLOBS, {"source": "test"})


def contents(path):
    return {name: whole(entry.extent) for name, entry in StoredFile(path).tensors.items()}


@pytest.mark.parametrize("aligned", [True, False])
def test_pieces_of_any_size_make_a_file_that_both_readers_open(tmp_path, aligned):
    metadata = {"text": '"\\é\n' * 900, "nested": [{"a": None}, 1.5]}
    room = len(json.dumps(metadata))
    rng = random.Random(0)
    with StoredWriter(tmp_path / "f", declared(BLOBS), room, aligned=aligned) as writer:
        for data in map(tensor_of, BLOBS.values()):
            while data.numel():
                cut = rng.choice([0, 1, 4097, MiB + 1])
                writer.write(data[:cut])
                data = data[cut:]
        writer.commit(metadata)
    assert list(listing(tmp_path)) == ["f"]
    assert (tmp_path / "f").stat().st_size == stored_bytes(declared(BLOBS), room, aligned=aligned)
    assert list(contents(tmp_path / "f").items()) == list(BLOBS.items())
    assert StoredFile(tmp_path / "f").metadata == metadata
    theirs = safetensors.torch.load_file(tmp_path / "f")
    assert {name: raw(theirs[name]) for name in BLOBS} == BLOBS
    assert aligned or theirs.keys() == BLOBS.keys()


def test_the_bytes_are_as_the_specification_says(path):
    content = path.read_bytes()
    header, data = split(content)
    assert sealed(header, data) == content
    ours = header["__metadata__"]
    assert ours["torch_tiers.version"] == "1"
    assert int(ours["torch_tiers.segment_bytes"]) == SEGMENT
    sums = [zlib.crc32(data[i : i + SEGMENT]) for i in range(0, len(data), SEGMENT)]
    assert ours["torch_tiers.data_crc32"] == "".join(f"{value:08x}" for value in sums)
    for name, nbytes in SIZES.items():
        offset = len(content) - len(data) + header[name]["data_offsets"][0]
        assert offset % (4096 if nbytes >= 65536 else 64) == 0


def test_a_file_may_hold_no_data(tmp_path):
    stored = StoredFile(store(tmp_path / "new" / "ü f", {}))
    stored.verify()
    assert stored.tensors == safetensors.torch.load_file(stored.path) == {}


def test_a_terabyte_of_experts_fits_in_one_file():
    names = (f"model.layers.{i // 1000}.mlp.experts.{i}.down_proj.weight" for i in range(100_000))
    tensors = dict.fromkeys(names, (torch.uint8, (11_000_001,)))
    assert 1.1e12 < stored_bytes(tensors, 20 * 10**6) < 1.101e12


def test_a_flipped_bit_anywhere_is_found(tmp_path):
    path = store(tmp_path / "weights", {"a": b"abc", "b": noise(70)}, {"k": 1})
    content = path.read_bytes()
    text_end = content.index(b"    ")
    spots = [*range(text_end + 3), *range(4090, len(content))]
    for offset, bit in [(at, bit) for at in spots for bit in (at % 8, 5)]:
        flip(path, offset, bit)
        with pytest.raises(StorageError, match="weights"):
            contents(path)
        flip(path, offset, bit)
    assert contents(path)["a"] == b"abc"


@pytest.mark.parametrize("spot", [0, 100, 5000, 5100, SEGMENT - 1])
def test_a_partial_read_checks_its_whole_segment_and_fails_until_it_is_mended(tmp_path, spot):
    data = noise(3 * SEGMENT)
    path = store(tmp_path / "weights", {"a": data})
    flip(path, 4096 + SEGMENT + spot)
    extent = StoredFile(path).tensors["a"].extent
    assert raw(extent.read(10, SEGMENT)) == data[10:SEGMENT]
    assert raw(extent.read(2 * SEGMENT, 2 * SEGMENT + 1)) == data[2 * SEGMENT :][:1]
    for _ in range(2):
        with pytest.raises(StorageError, match=r"weights is damaged.*checksum"):
            extent.read(SEGMENT + 5000, SEGMENT + 5100)
    flip(path, 4096 + SEGMENT + spot)
    os.utime(path, (0, 0))  # The two flips may fall in one tick of the file system's clock.
    assert whole(extent) == data


def test_a_segment_is_read_in_full_only_once(path, monkeypatch):
    extent = StoredFile(path).tensors["long"].extent
    counts, read = [], SystemFile.read_at
    monkeypatch.setattr(SystemFile, "read_at", lambda *a: counts.append(read(*a)) or counts[-1])
    extent.read(MiB, MiB + 10)
    assert SEGMENT <= sum(counts) <= SEGMENT + 8192
    counts.clear()
    extent.read(MiB + 20, MiB + 30)
    assert counts == [4096]


@pytest.mark.parametrize("segment", [4096, SEGMENT, 2 * MiB, 2**40])
def test_verify_finds_late_damage_at_every_segment_size(tmp_path, segment):
    path = store(tmp_path / "weights", {"a": noise(5 * MiB + 1)})
    header, data = split(path.read_bytes())
    sums = (zlib.crc32(data[i : i + segment]) for i in range(0, len(data), segment))
    header["__metadata__"]["torch_tiers.segment_bytes"] = str(segment)
    header["__metadata__"]["torch_tiers.data_crc32"] = "".join(f"{value:08x}" for value in sums)
    path.write_bytes(sealed(header, data))
    for back in (1, MiB + 7, 2 * MiB + 7, len(data)):
        stored = StoredFile(path)
        stored.verify()
        flip(path, path.stat().st_size - back)
        with pytest.raises(StorageError, match="checksum"):
            stored.verify()
        with pytest.raises(StorageError, match="checksum"):
            whole(stored.tensors["a"].extent)
        flip(path, path.stat().st_size - back)


def test_threads_make_their_first_reads_at_once(path):
    extent = StoredFile(path).tensors["long"].extent
    starts = range(0, 2 * MiB, 50_000)
    with ThreadPoolExecutor(6) as pool:
        pieces = pool.map(lambda i: raw(extent.read(i, min(i + 50_000, extent.nbytes))), starts)
        assert b"".join(pieces) == BLOBS["long"]


@linux_only
def test_writing_and_verifying_take_a_few_mebibytes(tmp_path):
    piece = tensor_of(noise(16 * MiB))

    def work():
        with StoredWriter(tmp_path / "f", {"a": (torch.uint8, (64 * MiB,))}, 2) as writer:
            for _ in range(4):
                writer.write(piece)
            writer.commit({})
        StoredFile(tmp_path / "f").verify()

    assert added_peak_bytes(work) < 8 * MiB


@pytest.mark.parametrize("size", [0, 7, 100, 4096, MiB, -1])
def test_a_file_cut_short_is_refused_when_opened(path, size):
    os.truncate(path, size % path.stat().st_size)
    with pytest.raises(StorageError, match=r"weights\.safetensors.*cut short.*again"):
        StoredFile(path)


def test_a_newer_version_asks_for_an_upgrade_whatever_else_changed(path):
    header, data = split(path.read_bytes())
    header["__metadata__"]["torch_tiers.version"] = "99"
    header["odd"]["dtype"] = "FUTURE"
    path.write_bytes(sealed(header, data))
    with pytest.raises(StorageError, match=r"weights\.safetensors has format version 99.*Upgrade"):
        StoredFile(path)


def test_somebody_elses_file_is_refused(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "theirs", {"format": "pt"})
    with pytest.raises(StorageError, match="theirs was not written by torch_tiers"):
        StoredFile(tmp_path / "theirs")


def test_a_reader_keeps_its_file_when_a_writer_replaces_it(path):
    extent = StoredFile(path).tensors["long"].extent
    store(path, {"long": b"new"})
    assert whole(extent) == BLOBS["long"]
    assert contents(path) == {"long": b"new"}


def overwrite(path, midway=lambda: None):
    with StoredWriter(path, {"a": (torch.uint8, (4 * MiB,))}, 2) as writer:
        writer.write(tensor_of(bytes(2 * MiB)))
        midway()
        writer.write(tensor_of(bytes(2 * MiB)))
        writer.commit({})


def test_too_little_space_is_found_before_anything_is_made(tmp_path):
    nbytes = shutil.disk_usage(tmp_path).total * 2
    writer = StoredWriter(tmp_path / "new" / "f", {"a": (torch.uint8, (nbytes,))}, 2)
    with pytest.raises(StorageError, match=r"new has too little disk.*iB is needed.*iB is free"):
        writer.__enter__()
    assert listing(tmp_path) == {}


@pytest.mark.parametrize("call", ["write_at", "truncate", "sync"])
def test_a_disk_that_fills_midway_leaves_the_earlier_file_alone(path, monkeypatch, call):
    before = listing(path.parent)
    with pytest.raises(StorageError, match=r"weights\.safetensors: No space.*Free some"):
        overwrite(path, lambda: monkeypatch.setattr(SystemFile, call, failing(errno.ENOSPC)))
    assert listing(path.parent) == before
    monkeypatch.undo()
    overwrite(path)
    assert contents(path) == {"a": bytes(4 * MiB)}


@linux_only
@pytest.mark.parametrize("can_reserve", [True, False])
def test_a_limit_on_file_size_leaves_no_file_and_no_descriptor(path, monkeypatch, can_reserve):
    before = listing(path.parent)
    if not can_reserve:
        monkeypatch.setattr("torch_tiers._base.system.linux.fallocate", failing(errno.EOPNOTSUPP))
    with pytest.raises(StorageError, match="File too large"), file_size_limit(3 * MiB + 1):
        overwrite(path)
    assert listing(path.parent) == before
    assert open_files(path.parent) == []


def test_ctrl_c_leaves_the_earlier_file_alone(path):
    before = listing(path.parent)
    with pytest.raises(KeyboardInterrupt):
        overwrite(path, lambda: signal.default_int_handler(signal.SIGINT, None))
    assert listing(path.parent) == before


def test_the_leftovers_of_a_killed_writer_are_swept_and_those_of_a_live_one_are_not(path):
    folder = path.parent
    (folder / ".torch_tiers-notes.partial").write_text("the user's")
    before = listing(folder)
    live = Child(lambda pause: overwrite(folder / "live", pause)).paused()
    with_live = set(listing(folder))
    Child(lambda pause: overwrite(path, pause)).paused().kill()
    assert set(listing(folder)) > with_live
    store(folder / "later", {})
    assert set(listing(folder)) == with_live | {"later"}
    assert live.resume().exit_code() == 0
    assert set(listing(folder)) == {*before, "later", "live"}
    assert contents(path) == BLOBS
    assert contents(folder / "live") == {"a": bytes(4 * MiB)}


def test_a_forked_child_that_unwinds_leaves_the_parents_temporary_alone(tmp_path):
    with StoredWriter(tmp_path / "f", declared({"a": b"abc"}), 2) as writer:
        assert Child(lambda pause: writer.__exit__(None, None, None)).exit_code() == 0
        store(tmp_path / "sweeper", {})
        writer.write(tensor_of(b"abc"))
        writer.commit({})
    assert contents(tmp_path / "f") == {"a": b"abc"}


def test_a_writer_that_failed_cannot_commit(tmp_path, monkeypatch):
    with StoredWriter(tmp_path / "f", {"a": (torch.uint8, (MiB,))}, 2) as writer:
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(SystemFile, "write_at", failing(errno.EIO))
            writer.write(tensor_of(bytes(MiB)))
        with pytest.raises(ValueError, match="has failed"):
            writer.commit({})
    assert listing(tmp_path) == {}


def test_bytes_that_do_not_match_the_declaration_are_refused(tmp_path):
    with StoredWriter(tmp_path / "f", declared({"a": b"12", "b": b"34"}), 2) as writer:
        with pytest.raises(ValueError, match="'a' has 2 bytes to go"):
            writer.write(tensor_of(b"123"))
        with pytest.raises(ValueError, match="uint8"):
            writer.write(torch.ones(1, dtype=torch.float16))
        writer.write(tensor_of(b"12"))
        with pytest.raises(ValueError, match="'b' has not been written"):
            writer.commit({})
        writer.write(tensor_of(b"34"))
        with pytest.raises(ValueError, match="follow the last"):
            writer.write(tensor_of(b"5"))
        with pytest.raises(ValueError, match="twice"):
            writer.commit({1: "a", "1": "b"})
        with pytest.raises(StorageError, match="Raise metadata_bytes"):
            writer.commit({"long": "x" * 5000})
    assert listing(tmp_path) == {}


@pytest.mark.parametrize(
    "tensors",
    [
        {"__metadata__": (torch.uint8, (1,))},
        {"__padding__.0": (torch.uint8, (1,))},
        {"\ud800": (torch.uint8, (1,))},
        {"a": (torch.complex128, (1,))},
        {"a": (torch.uint8, (-1,))},
    ],
)
def test_what_could_not_be_read_back_is_not_written(tmp_path, tensors):
    with pytest.raises(StorageError):
        StoredWriter(tmp_path / "f", tensors, 2)


def test_a_header_past_the_limit_is_refused_before_writing():
    with pytest.raises(StorageError, match="100,000,000"):
        stored_bytes({}, 10**8)
