import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """The ops here are tiny, and on a busy machine threads spend their time waiting for others."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
