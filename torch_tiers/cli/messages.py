"""What the commands say on stderr."""

from __future__ import annotations

import re
import sys

# The library's messages name Python keywords, each of which is a flag here.
_NAMES = (
    "ram|gpu|disk|device|context|batch|bits|format|dtype|tokens|original|offload_folder|kv_format"
    "|skip|revision|prompt_cache|prompt_cache_size|draft"
)
_KEYWORD = re.compile(rf'(?<!\S)({_NAMES})=(?:"([^"]*)"|\'([^\']*)\'|(-?\d+(?:\.\d+)?))?')
_VERBS = "[Rr]aise|[Ll]ower|smaller|[Ss]et"
_ADVICE = re.compile(rf"\b((?:{_VERBS}) )((?:{_NAMES})(?: or (?:{_NAMES}))*)\b(?!=)")
# Ways out that are code in Python, and the nearest on the command line.
_PHRASES = {
    "trust_remote_code=True": "--trust-remote-code",
    "calibration=True": "--calibration without a file",
    "Pass texts or example inputs instead": "Give it a text file",
    ", or pass token ids": "",
    "Pass token ids": "Use a file that has one",
    "pass token=": "set HF_TOKEN",
    "Correct the config, or pass ignore_mismatched_sizes=True to start those weights fresh": (
        "Correct the config"
    ),
}


def in_flags(message: str) -> str:
    """A message of the library, as it applies to the command line.

    >>> in_flags('ram="8MiB" is too small at context=64. Raise ram or lower context.')
    '--ram 8MiB is too small at --context 64. Raise --ram or lower --context.'
    """

    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    message = _ADVICE.sub(lambda m: m[1] + " or ".join(map(flag, m[2].split(" or "))), message)
    message = _KEYWORD.sub(lambda m: f"{flag(m[1])} {m[2] or m[3] or m[4] or ''}".rstrip(), message)
    for phrase, own in _PHRASES.items():
        message = message.replace(phrase, own)
    return message


def complain(kind: str, message: object, *, has_batch: bool = True) -> None:
    """One line, where `kind` is `error` or `warning`. It names no --batch that a command lacks."""
    line = in_flags(" ".join(str(message).splitlines()))
    line = line if has_batch else line.replace("--batch or ", "")
    print(f"torch-tiers: {kind}: {line}", file=sys.stderr)
