import errno
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from torch_tiers.errors import StorageError
from torch_tiers.memory import events

PROGRAM = """
import logging, sys
from torch_tiers.memory import events
from torch_tiers.memory.pool import MemoryPool
pool = MemoryPool()
for _ in range(3):
    pool.empty((512, 512))
pool.trim()
events.tier_bytes("ram", 3 << 20)
events.tier_bytes("ram", -(1 << 20))
events.moved("head.weight", 3 << 20, "disk", "ram")
if "configured" in sys.argv:
    logging.basicConfig(stream=sys.stdout)
"""


def run_logged(setting, *arguments):
    environment = {**os.environ, "TORCH_TIERS_LOG": setting}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def read(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def test_spans_nest_on_the_named_track_of_their_thread(tmp_path):
    def reader():
        with events.span("read", "block 1", nbytes=4096, file=tmp_path, share=float("nan")):
            pass

    path = tmp_path / "run.json"
    with events.trace(path):
        token = events.begin("compute", "block 0")
        with events.span("wait", "block 1"):
            thread = threading.Thread(target=reader, name="prefetch")
            thread.start()
            thread.join()
        events.end(token)
    inner, middle, outer = spans = read(path, "X")
    names = {event["tid"]: event["args"]["name"] for event in read(path, "M")}
    assert [(span["cat"], names[span["tid"]]) for span in spans] == [
        ("read", "prefetch"),
        ("wait", "MainThread"),
        ("compute", "MainThread"),
    ]
    assert inner["args"] == {"nbytes": 4096, "file": str(tmp_path), "share": "nan"}
    assert 0 <= outer["ts"] <= middle["ts"] <= inner["ts"]
    assert inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_a_counter_starts_from_the_bytes_held_before_the_trace(tmp_path):
    path = tmp_path / "run.json"
    events.tier_bytes("attic", 100)
    with events.trace(path):
        events.tier_bytes("attic", 50)
        events.moved("head", 150, "attic", "cellar")
        events.tier_bytes("attic", -150)
    levels = [event["args"]["bytes"] for event in read(path, "C") if event["name"] == "attic"]
    assert levels == [100, 150, 0, 0]
    moves = [(event["name"], event["args"]) for event in read(path, "i")]
    assert moves == [("attic -> cellar", {"name": "head", "bytes": 150})]


def test_no_count_is_lost_between_threads(tmp_path):
    def work(_):
        for _ in range(5000):
            events.tier_bytes("crowd", 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    with events.trace(path := tmp_path / "run.json"):
        events.tier_bytes("crowd", -20000)
    levels = [event["args"]["bytes"] for event in read(path, "C") if event["name"] == "crowd"]
    assert levels == [20000, 0, 0]


def test_each_trace_gets_only_what_happens_while_it_is_open(tmp_path):
    assert (events.tracing(), events.begin("compute", "early")) == (False, None)
    events.end(None)
    with events.trace(tmp_path / "outer.json"):
        with events.trace(tmp_path / "inner.json"), events.span("read", "both"):
            assert events.tracing()
        with events.span("write", "one"):
            late = events.begin("compute", "late")
    events.end(late)
    assert [span["name"] for span in read(tmp_path / "inner.json", "X")] == ["both"]
    assert [span["name"] for span in read(tmp_path / "outer.json", "X")] == ["both", "one"]


def test_the_trace_is_written_when_the_block_raises(tmp_path):
    path = tmp_path / "run.json"
    with pytest.raises(KeyboardInterrupt), events.trace(path), events.span("compute", "cut short"):
        raise KeyboardInterrupt
    assert [span["name"] for span in read(path, "X")] == ["cut short"]
    assert not events.tracing()


@pytest.mark.parametrize("name", ["missing/run.json", ".", "x" * 300])
def test_a_bad_path_fails_before_the_block_runs(tmp_path, name):
    with pytest.raises(StorageError, match=re.escape(str(tmp_path))), events.trace(tmp_path / name):
        pytest.fail("the block ran")
    assert not events.tracing()


def test_a_full_disk_leaves_the_earlier_trace_whole(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "run.json"
    path.write_text("earlier")
    with pytest.raises(StorageError, match="No space"), events.trace(path):
        monkeypatch.setattr(json, "dumps", no_room)
    monkeypatch.undo()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("run.json", "earlier")
    ]


def test_the_memory_log_reaches_stderr_and_an_unknown_word_is_named():
    log = run_logged("Memory, statz").stderr
    assert 'unknown word "statz"' in log
    assert re.findall(r"^torch_tiers.memory: (.*)", log, re.MULTILINE) == [
        "allocate 1.00 MiB: miss",
        "release 1.00 MiB to the cache",
        "allocate 1.00 MiB: hit",
        "release 1.00 MiB to the cache",
        "allocate 1.00 MiB: hit",
        "release 1.00 MiB to the cache",
        "release 1.00 MiB to the system",
        "move head.weight, 3.00 MiB: disk -> ram",
    ]


def test_the_summary_goes_once_to_where_the_application_logs():
    done = run_logged("stats", "configured")
    assert done.stderr == ""
    _, resident, *rest = map(str.strip, done.stdout.splitlines())
    assert re.fullmatch(r"resident memory: [\d.]+ [MG]iB, peak [\d.]+ [MG]iB", resident)
    assert rest == [
        "pools: 2 hits, 1 misses",
        "ram tier: 2.00 MiB, peak 3.00 MiB",
        "moved disk -> ram: 3.00 MiB",
    ]
