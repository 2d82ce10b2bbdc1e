"""`torch-tiers detect`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from torch_tiers import hardware


def run(arguments: argparse.Namespace) -> None:
    machine = hardware.detect()
    with machine.tune():
        rates = (hardware.measure if arguments.measure else hardware.remembered)(
            arguments.offload_folder
        )
    if arguments.json:
        measured = None if rates is None else dataclasses.asdict(rates)
        print(json.dumps({**machine.to_dict(), "bandwidth": measured}, indent=2))
        return
    print(machine)
    if rates is not None:
        print(f"RAM reads        {rates.ram_bytes_per_s / 1e9:.1f} GB/s")
        print(f"Disk reads       {rates.disk_bytes_per_s / 1e9:.2f} GB/s")
