import pytest
import torch

from torch_tiers import kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=kernels.available_kernels())
def kernel(request, monkeypatch):
    """Runs a test on the reference and on each instruction set of this CPU."""
    monkeypatch.setenv("TORCH_TIERS_KERNEL", request.param)
    return request.param


@pytest.fixture(params=kernels.available_kernels()[1:])
def native_kernel(request, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", request.param)
    return request.param


@pytest.fixture(autouse=True)
def set_threads():
    """One thread, unless a test asks for more: on a busy machine small ops wait for the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)
