"""benchmarks/gpu.py on the simulated GPU, or gpu_runner.py if the first argument is "runner".

accelerate knows no such device, and runs on the CPU.
"""

import importlib
import sys
from pathlib import Path

import simulated_gpu
import simulated_ops
import simulated_triton
import torch

from torch_tiers.hardware.accelerators import Gpu
from torch_tiers.tiers import machine

if __name__ == "__main__":
    simulated_ops.install()
    simulated_triton.install()
    device = torch.device(simulated_gpu.NAME, 0)
    found = Gpu(device, "The simulated GPU", simulated_gpu.gpu.capacity_bytes, None, True)
    machine.find_gpus = lambda: (found,)
    sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
    name = f"gpu_{sys.argv.pop(1)}" if sys.argv[1:2] == ["runner"] else "gpu"
    importlib.import_module(name).main()
