"""What differs between operating systems. `interface.py` says what each one's file provides."""

import sys

from torch_tiers._base.system.interface import HUGE_PAGE_BYTES, UNSUPPORTED, File, System

if sys.platform == "win32":
    from torch_tiers._base.system.windows import Pages
    from torch_tiers._base.system.windows import Windows as _ThisSystem
elif sys.platform == "darwin":
    from torch_tiers._base.system.macos import MacOS as _ThisSystem
    from torch_tiers._base.system.posix import Pages
else:
    from torch_tiers._base.system.linux import Linux as _ThisSystem
    from torch_tiers._base.system.posix import Pages

system: System = _ThisSystem()

__all__ = ["HUGE_PAGE_BYTES", "UNSUPPORTED", "File", "Pages", "system"]
