"""Asks the hub about a model, without letting it hold up one that is on this machine."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import huggingface_hub as hub

T = TypeVar("T")

WAIT_SECONDS = 2
# A program opens a model, its tokenizer, a draft and so on. Only the first of them waits.
_SILENT_SECONDS = 60
_WEIGHTS = re.compile(r".*\.(safetensors|bin|gguf)")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
_silent_until: dict[str, float] = {}


def has_weights(names: list[str]) -> bool:
    """Whether these files of a repository hold weights, and no download of shards is half done."""
    weights = list(filter(_WEIGHTS.fullmatch, names))
    sets = [found.groups() for found in map(_SHARD.fullmatch, weights) if found]
    return bool(weights) and all(sets.count(each) >= int(each[1]) for each in set(sets))


def briefly(ask: Callable[[], T], endpoint: str) -> T:
    """Its result, or a `TimeoutError`.

    A client's own timeout leaves out the name's lookup, and starts again with each byte.
    """
    if time.monotonic() >= _silent_until.get(endpoint, 0):
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(ask())
            except BaseException as error:
                answer.set_exception(error)

        # A pool's thread would be waited for at exit.
        threading.Thread(target=run, name="torch_tiers-hub", daemon=True).start()
        if wait([answer], WAIT_SECONDS).done:
            return answer.result()
        _silent_until[endpoint] = time.monotonic() + _SILENT_SECONDS
        # For its telemetry the client would ask again, even to open a file in its cache.
        hub.constants.HF_HUB_DISABLE_TELEMETRY = True
        # A hub that is only slow is asked again.
        answer.add_done_callback(lambda _: answer.exception() or _silent_until.pop(endpoint, 0))
    raise TimeoutError(f"nothing came in {WAIT_SECONDS} s")
