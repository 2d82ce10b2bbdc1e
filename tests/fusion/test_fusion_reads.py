"""Streamed weights in the native program: what is read, and what happens when that goes wrong."""

import dataclasses
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from decoders import floats, in_steps, note, tokens

import torch_tiers as tt
from torch_tiers.errors import StorageError
from torch_tiers.kernels import library
from torch_tiers.storage import Extent
from torch_tiers.tiers.plan.placement import TierBytes
from torch_tiers.tiers.runtime.chunk_table import COOLING

SETTINGS = {"llama": {}, "mixtral": {"num_local_experts": 16, "num_experts_per_tok": 2}}
STEPS = [5, 1, 1, 1]


class Subject:
    """A model that streams from its packed folder, and what it gives when it is resident."""

    def __init__(self, family, folder):
        resident = tt.optimize(tt.quantize(floats(family, **SETTINGS[family]), "int8"))
        tt.save(resident, folder)
        self.file, self.ids = folder / "tiers.safetensors", tokens(1, sum(STEPS))
        self.expected = in_steps(resident, self.ids, STEPS)
        self.model = tt.from_pretrained(folder, context=32, dtype=torch.float32, ram="1GiB")
        self.store = self.model.lm_head.weight._weight.blob.store
        self.weight_bytes = tt.report(self.model).weight_bytes
        self.hold(0.5)

    def hold(self, share):
        limits = TierBytes(0, int(share * self.weight_bytes))
        self.store.replan(dataclasses.replace(self.store.split, weight_limits=limits))

    @torch.no_grad()
    def is_right(self):
        return torch.equal(in_steps(self.model, self.ids, STEPS), self.expected)

    def bytes_read_by(self, ids):
        before = tt.report(self.model).bytes_read
        self.model(ids)
        return tt.report(self.model).bytes_read - before


@pytest.fixture(params=SETTINGS)
def subject(request, tmp_path):
    found = Subject(request.param, tmp_path / "packed")
    assert found.is_right() and tt.report(found.model).disk_bytes > 0
    yield found
    assert note(found.model)["ordinary_calls"] == {}


@pytest.fixture
def mixture(tmp_path):
    return Subject("mixtral", tmp_path / "packed")


def test_bytes_that_have_passed_their_checksums_are_read_without_python(subject, monkeypatch):
    if not subject.model.lm_head.weight._weight.blob.source.direct:
        pytest.skip("this file system has no direct reads")
    subject.model(tokens(8, 16))  # Every chunk is checked at its first read.
    threads, read = set(), Extent.read

    def noted(*args):
        threads.add(threading.current_thread().name)
        return read(*args)

    monkeypatch.setattr(Extent, "read", noted)
    assert subject.bytes_read_by(subject.ids) > 0
    assert not any(name.startswith("Dummy") for name in threads)


def test_a_read_that_fails_is_raised_and_the_next_call_works(subject, monkeypatch):
    os.utime(subject.file)  # Each chunk is to be checked again.

    def fail(*args):
        raise StorageError("The disk has failed.")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk has failed"):
        patch.setattr(Extent, "read", fail)
        subject.model.model.layers[0](**first_block_inputs(subject))
    assert subject.is_right()


def first_block_inputs(subject):
    x, positions = torch.randn(4, 16, 128), torch.arange(16)[None]
    angles = subject.model.model.rotary_emb(x, positions)
    return {"hidden_states": x, "position_embeddings": angles}


@pytest.mark.parametrize("damage", ["cut short", "overwritten"])
def test_a_damaged_file_is_an_error_until_it_is_mended(subject, damage):
    whole = subject.file.read_bytes()
    with subject.file.open("r+b") as file:
        file.truncate(len(whole) // 8)
        if damage == "overwritten":
            file.truncate(len(whole))
    with pytest.raises(StorageError):
        subject.model.model.layers[1](**first_block_inputs(subject))
    with subject.file.open("r+b") as file:
        file.write(whole)
    assert subject.is_right()


def test_a_forked_child_reads_with_threads_of_its_own(subject):
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not subject.is_right())
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert subject.is_right()


def test_four_threads_get_the_right_answer_while_weights_come_and_go(subject):
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(subject.is_right) for _ in range(12)]
        while not answers[-1].done():
            for share in 0.1, 1.0, 0.0, 0.6:
                subject.hold(share)
    assert all(answer.result() for answer in answers)


def test_ctrl_c_during_a_read_surfaces_and_the_next_call_works(subject, monkeypatch):
    os.utime(subject.file)
    read, once = Extent.read, threading.Lock()

    def interrupted(*args):
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return read(*args)

    monkeypatch.setattr(Extent, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        subject.model.model.layers[0](**first_block_inputs(subject))
    assert subject.is_right()


def test_ctrl_c_surfaces_in_a_trace_too(mixture, monkeypatch, tmp_path):
    read, once = Extent.read, threading.Lock()

    def interrupted(*args):
        if once.acquire(blocking=False):
            time.sleep(0.1)  # By now the caller waits in the library.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return read(*args)

    monkeypatch.setattr(Extent, "read", interrupted)
    with pytest.raises(KeyboardInterrupt), tt.trace(tmp_path / "trace.json"):
        mixture.model.model.layers[0](**first_block_inputs(mixture))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert mixture.is_right()


def test_a_trace_shows_every_read_and_wait(subject, tmp_path):
    with tt.trace(tmp_path / "trace.json"):
        nbytes = subject.bytes_read_by(subject.ids)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    reads, waits = (
        [event for event in events if event.get("cat") == kind and ".layers." in event["name"]]
        for kind in ("read", "wait")
    )
    assert (
        sorted(event["name"] for event in reads) == sorted(event["name"] for event in waits) != []
    )
    assert sum(event["args"]["bytes"] for event in events if event.get("cat") == "read") == nbytes


def streamed_handles(subject):
    weights = (p._weight for p in subject.model.model.layers.parameters() if hasattr(p, "_weight"))
    return [weight.blob for weight in weights if weight.blob.resident is None]


def test_lending_the_same_weights_again_enters_one_file_of_the_package(subject):
    handles, native, files = streamed_handles(subject), library.load(), []
    with subject.store.native_reads.lend(native, handles):
        pass
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    with subject.store.native_reads.lend(native, handles):
        pass
    sys.setprofile(None)
    names = {Path(code.co_filename).name for code in files}
    assert names == {"native_reads.py", "contextlib.py"}


def test_native_calls_and_python_share_the_planned_staging(subject):
    pool, staging_bytes = subject.store.pool, subject.store.split.staging_bytes
    subject.hold(0)
    assert subject.is_right() and pool.peak_bytes <= staging_bytes
    with subject.store.native_reads.lend(library.load(), streamed_handles(subject)):
        pass
    assert 0 < pool.live_bytes <= staging_bytes
    tt.empty_cache()
    assert pool.live_bytes == pool.cached_bytes == 0
    assert subject.is_right()


def test_a_prompt_reads_each_expert_at_most_once(mixture):
    on_disk = tt.report(mixture.model).disk_bytes
    assert 0.8 * on_disk < mixture.bytes_read_by(tokens(12, 32)) <= on_disk


def test_the_library_heats_and_cools_the_experts_that_python_ranks(mixture):
    stack = next(each for each in streamed_handles(mixture) if each.item.slices)
    mixture.model(mixture.ids[:, :1])
    before = torch.tensor(stack.table.heat)
    mixture.model(mixture.ids[:, :1])
    added = torch.tensor(stack.table.heat) - COOLING * before
    chunks = len(added) // 16  # Of each expert. A token picks two.
    assert sorted(added.tolist()) == pytest.approx([0] * 14 * chunks + [1] * 2 * chunks, abs=1e-5)


def test_experts_in_use_take_the_places_of_the_others(mixture):
    one, before = mixture.ids[:, :1], tt.report(mixture.model)
    reads = [mixture.bytes_read_by(one) for _ in range(40)]
    after = tt.report(mixture.model)
    assert reads[-1] < reads[0] and reads[-1] <= mixture.model.model.embed_tokens.weight.nbytes
    assert after.ram_bytes == before.ram_bytes and 0.5 < after.hit_rate < 1
    assert mixture.is_right()


def test_small_slots_of_a_long_call_are_one_mapping(tmp_path):
    """Only then can they lie on huge pages."""
    resident = tt.optimize(tt.quantize(floats(num_hidden_layers=6, intermediate_size=4096), "int8"))
    tt.save(resident, tmp_path)
    model = tt.from_pretrained(tmp_path, context=32, dtype=torch.float32, ram="1GiB")
    store, ids = model.lm_head.weight._weight.blob.store, tokens(1, 5)
    store.replan(dataclasses.replace(store.split, weight_limits=TierBytes(0, 0)))
    with torch.no_grad():
        assert torch.equal(model.model(ids)[0], resident.model(ids)[0])
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, resident)))
    buffers = store.read_queue.native_buffers
    assert len(buffers) > 1 and len({each.untyped_storage().data_ptr() for each in buffers}) == 1
    assert sum(map(len, buffers)) == store.split.staging_bytes
