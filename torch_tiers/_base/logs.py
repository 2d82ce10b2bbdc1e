"""Loggers whose messages may quote names that came from a file."""

from __future__ import annotations

import logging

from torch_tiers.errors import printable


def get_logger(name: str = "torch_tiers") -> logging.Logger:
    """The logger of that name. Whatever a terminal would obey is spelled out in its messages."""
    logger = logging.getLogger(name)
    logger.addFilter(_spell_out)
    return logger


def _spell_out(record: logging.LogRecord) -> bool:
    if (text := printable(message := record.getMessage())) != message:
        record.msg, record.args = text, ()
    return True
