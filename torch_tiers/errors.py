"""The errors and the warning that this package raises on purpose."""

from __future__ import annotations

import re

# Control characters, but for tabs and line ends, and the undecodable bytes that stand for them.
_CONTROLS = re.compile("[\0-\b\v\f\x0e-\x1f\x7f-\x9f\udc80-\udc9f]|\r(?!\n)")
# Unicode keeps these three for a program's own use. No message leaves this package with them.
_WORDED = re.compile("\ufdd0(.*?)\ufdd1(.*?)\ufdd2", re.DOTALL)


def printable(text: str) -> str:
    """`text`, with whatever a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def worded(python: str, command: str) -> str:
    """A part of a message that differs between Python and the command line."""
    return f"\ufdd0{python}\ufdd1{command}\ufdd2"


def option(name: str, *value: object) -> str:
    """Names an argument in a message, with its value if one is given. A command shows its flag.

    >>> message = Wording(f"{option('ram', '8MiB')} is too small. Raise {option('ram')}.")
    >>> message, message.for_command
    ('ram="8MiB" is too small. Raise ram.', '--ram 8MiB is too small. Raise --ram.')
    """
    flag = f"--{name.removesuffix('=').replace('_', '-')}"
    if not value:
        return worded(name, flag)
    (given,) = value
    python = f'{name}="{given}"' if isinstance(given, str) else f"{name}={given!r}"
    return worded(python, flag if given is True else f"{flag} {given}")


class Wording(str):
    """A message as Python's callers read it, made of text with `option` and `worded` parts.

    That of an error keeps both wordings, whereas its `str` is a plain one, which any file can hold.

    >>> error = TiersError(f"Raise {option('ram')}.")
    >>> Wording(error).for_command, type(str(error))
    ('Raise --ram.', <class 'str'>)
    """

    for_command: str

    def __new__(cls, message: object) -> Wording:
        if isinstance(message, _Message) and len(message.args) == 1:
            message = message.args[0]
        if isinstance(message, Wording):
            return message
        text = str(message)
        self = super().__new__(cls, printable(_WORDED.sub(r"\1", text)))
        self.for_command = printable(_WORDED.sub(r"\2", text))
        return self


class _Message(Exception):
    """It may quote a name that came from a file."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(Wording(each) if isinstance(each, str) else each for each in args))

    def __str__(self) -> str:
        return printable(super().__str__())


class TiersError(_Message):
    """Base of every error that torch_tiers raises on purpose."""


class BudgetError(TiersError):
    """A budget is mistyped, or too small for the work.

    `needed_bytes` is the smallest budget that would do, where that is known.
    """

    def __init__(self, message: str, needed_bytes: int | None = None) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class FormatError(TiersError):
    """A format is unknown, or a tensor cannot be held in it."""


class StorageError(TiersError):
    """A file or folder is missing, damaged, full or not writable."""


class TiersWarning(_Message, UserWarning):
    """The work goes on, but not as the caller would assume."""
