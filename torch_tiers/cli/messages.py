"""What the commands say on stderr."""

from __future__ import annotations

import re
import sys

# The library's messages name Python keywords, each of which is a flag here.
_NAMES = (
    "ram|gpu|disk|device|context|batch|bits|format|dtype|tokens|original|offload_folder|kv_format"
)
_KEYWORD = re.compile(rf'(?<!\S)({_NAMES})=(?:"([^"]*)"|(\d+(?:\.\d+)?))?')
_ADVICE = re.compile(rf"\b((?:Raise|[Ll]ower|[Ss]et) )((?:{_NAMES})(?: or (?:{_NAMES}))*)\b(?!=)")


def in_flags(message: str) -> str:
    """A message of the library, as it applies to the command line.

    >>> in_flags('ram="8MiB" is too small at context=64. Raise ram or lower context.')
    '--ram 8MiB is too small at --context 64. Raise --ram or lower --context.'
    """

    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    message = _ADVICE.sub(lambda m: m[1] + " or ".join(map(flag, m[2].split(" or "))), message)
    message = _KEYWORD.sub(lambda m: f"{flag(m[1])} {m[2] or m[3] or ''}".rstrip(), message)
    return message.replace("trust_remote_code=True", "--trust-remote-code")


def complain(kind: str, message: object) -> None:
    """One line, where `kind` is `error` or `warning`."""
    line = in_flags(" ".join(str(message).splitlines()))
    print(f"torch-tiers: {kind}: {line}", file=sys.stderr)
