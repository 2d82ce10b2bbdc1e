"""Tells an adapter's folder which rounding of the base it was trained over.

peft copies a model's tags into the README.md of each adapter that it saves, and nothing else of
ours gets there. The tag is `torch_tiers:q4`, or `torch_tiers:mixed` where a format's name is not
enough to round the base the same way again.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from torch import nn

from torch_tiers._base.notes import read_notes
from torch_tiers.quant.codecs import FORMATS
from torch_tiers.quant.tensor import weight_of

MIXED = "mixed"

_PREFIX = "torch_tiers:"
_CARD_BYTES = 1 << 16


def add_tag(model: Any, converted: nn.Module) -> None:
    """`converted` is the module that was loaded or quantized: `model`, or one that holds it."""
    remove_tag(model)
    if any(weight and weight.layout.format.packed for weight in map(weight_of, model.parameters())):
        note = read_notes(converted) if "format" in read_notes(converted) else read_notes(model)
        is_plain = (
            "calibration" not in note and "named in skip" not in note.get("skipped", {}).values()
        )
        format = note["format"] if is_plain and note.get("format") in FORMATS else MIXED
        model.model_tags = [*(model.model_tags or ()), _PREFIX + format]


def remove_tag(model: Any) -> None:
    tags = vars(model).pop("model_tags", None) or ()
    if others := [tag for tag in tags if not tag.startswith(_PREFIX)]:
        model.model_tags = others


def read_tag(folder: Path) -> str | None:
    """The format in an adapter's tag, `MIXED` for one that cannot be made again, or None."""
    if not (folder / "README.md").is_file():
        return None
    with (folder / "README.md").open("rb") as card:
        found = re.search(rb"^- %b(\w+)\s*$" % _PREFIX.encode(), card.read(_CARD_BYTES), re.M)
    if found is None:
        return None
    name = found[1].decode()
    return name if name in FORMATS else MIXED
