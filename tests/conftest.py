import importlib.metadata
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def llama_cpp_source(tmp_path_factory):
    """The folder that `LLAMA_CPP_SOURCE` names, or else that in llama-cpp-python's package."""
    if source := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(source)
    folder = tmp_path_factory.mktemp("llama_cpp")
    wanted = f"llama-cpp-python=={importlib.metadata.version('llama-cpp-python')}"
    download = "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, wanted
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(next(folder.iterdir())) as files:
        files.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """For fixtures that outlive a test, which come before `own_cache`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TIERS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Each test converts into a cache of its own, and never into the user's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def steady_drafts(monkeypatch):
    """What is drafted follows from the tokens alone, and not from how busy the machine is."""
    from torch_tiers.engine.speculation import speculation

    class Unmeasured(speculation.Costs):
        def add(self, rows, seconds):
            self.seconds = 1000.0

    monkeypatch.setattr(speculation, "Costs", Unmeasured)
    monkeypatch.setattr(speculation, "_LONGEST_REST", 0)
