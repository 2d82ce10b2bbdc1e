"""A fixture for the folders whose tests only infer."""

import pytest
import torch


@pytest.fixture(autouse=True)
def inference():
    """One thread, unless a test asks for more: on a busy machine small ops wait for the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(before)
