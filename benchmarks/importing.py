"""What `import torch_tiers` adds to importing torch, and what the first use of a name adds.

    python benchmarks/importing.py [--json]

Bytecode is compiled first, as it is in an install.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
from pathlib import Path

from harness import Row, show

import torch_tiers

CODE = """
import time, torch
start = time.perf_counter()
import torch_tiers
middle = time.perf_counter()
torch_tiers.offload
print(middle - start, time.perf_counter() - middle)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(torch_tiers.__file__).parent, quiet=1)
    runs = [subprocess.check_output([sys.executable, "-c", CODE]).split() for _ in range(7)]
    imported, used = (statistics.median(map(float, times)) for times in zip(*runs, strict=True))
    rows = [
        Row("The import, s", imported, "the limit", 0.2, most=1),
        Row("The first use of a name, s", used, "the import", imported),
    ]
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
