"""What an import takes is no model's, unless it is of this package, as each first load's are."""

import sys
from types import ModuleType

import pytest

from torch_tiers import hardware
from torch_tiers._base.units import MiB
from torch_tiers.tiers.runtime.meter import Meter


@pytest.mark.parametrize(("package", "counted_mib"), [("a_library", 0), ("torch_tiers", 20)])
def test_growth_beside_imports(monkeypatch, package, counted_mib):
    readings = iter([(500 * MiB, 0), (520 * MiB, 0)])
    monkeypatch.setattr(hardware, "resident_parts", lambda: next(readings))
    meter = Meter(512 * MiB)
    for index in range(100):
        monkeypatch.setitem(sys.modules, f"{package}.new_{index}", ModuleType("new"))
    assert meter.read(0, working=True) == counted_mib * MiB
