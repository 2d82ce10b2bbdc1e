"""`torch-tiers cache`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import time

from torch_tiers._base.paths import as_path, cache_folder
from torch_tiers._base.units import format_size
from torch_tiers.errors import TiersError, printable
from torch_tiers.storage import Listed, clear_entries, list_entries


def run(arguments: argparse.Namespace) -> None:
    folder = as_path(arguments.offload_folder or cache_folder())
    if arguments.action == "list":
        if arguments.name is not None:
            raise TiersError("A name goes with clear: torch-tiers cache clear NAME.")
        entries = list_entries(folder)
    else:
        entries = clear_entries(folder, arguments.name)
        if not entries and arguments.name is not None:
            raise TiersError(
                f"No entry in {folder} matches {arguments.name!r}. See torch-tiers cache."
            )
    if arguments.json:
        print(json.dumps([dataclasses.asdict(entry) for entry in entries], indent=2, default=str))
        return
    if entries:
        _print_table(entries)
    total = format_size(sum(entry.nbytes for entry in entries))
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {total},"
    print(
        f"{count} in {folder}" if arguments.action == "list" else f"Removed {count} from {folder}"
    )


def _print_table(entries: list[Listed]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Model", "Format", "Size", "Last used", box=None, pad_edge=False)
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        format = "damaged" if entry.damage else entry.format or "as given"
        cells = entry.source or entry.path.name, format, format_size(entry.nbytes), used
        table.add_row(*map(printable, cells))
    # Wide enough that no name is cut, also in a pipe.
    Console(markup=False, highlight=False, color_system=None, width=4096).print(table)
