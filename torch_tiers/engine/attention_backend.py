"""Keeps cuDNN out of attention whose lengths change from call to call.

torch prefers it on Hopper and Blackwell, and it builds a plan for each new length of the keys.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_tiers._base.torch_private import allows_all_attention_backends

_lock = threading.Lock()  # Guards `_holders` and torch's switch, which is the whole process's.
_holders: set[object] = set()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns it off until the last such block ends, unless the user has picked backends."""
    token = object()
    try:
        with _lock:
            if _holders or allows_all_attention_backends():
                is_first = not _holders
                _holders.add(token)
                if is_first:
                    torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        with _lock:
            if _holders == {token}:
                torch.backends.cuda.enable_cudnn_sdp(True)
            _holders.discard(token)
