"""Scripts whose memory is measured, each in a process of its own."""

import json

from twins import run_python

SETUP = """
import json, warnings, torch, torch_tiers as tt
from torch_tiers import hardware
from twins import mlp
torch.set_grad_enabled(False)
tt.offload(mlp(width=1024), ram="4MiB")(torch.randn(300, 1024))  # Pages in the code.
start = hardware.restart_peak()
def added(): return (hardware.peak_resident_bytes() - start) / 2**20
def resident(): return tt.report(net).ram_bytes / 2**20
"""


def scenario(code):
    return json.loads(run_python(SETUP + code))
