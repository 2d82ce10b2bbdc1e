"""The wheels of `make wheels`. Its build folders stay, so only the first call compiles."""

import os
import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / os.environ.get("TOOLS", ".venv-wheels")


def make_wheel(platform, folder):
    command = "make", f"wheel-{platform}", f"DIST={folder}", f"TOOLS={TOOLS}"
    subprocess.run(command, cwd=ROOT, check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def extract_library(wheel, folder):
    """The one file of the wheel that was compiled."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if "libtorch_tiers" in name)
        return Path(archive.extract(name, folder))
