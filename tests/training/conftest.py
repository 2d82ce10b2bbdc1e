import pytest
import torch

import torch_tiers as tt


@pytest.fixture(autouse=True)
def one_thread():
    """The ops here are tiny, and on a busy machine threads spend their time waiting for others."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """A folder with a small Llama whose head is tied, and a tokenizer of bytes."""
    from tuning_subjects import save_llama

    return save_llama(tmp_path_factory.mktemp("tiny_lm"))


@pytest.fixture(params=[0.0, 0.0002, 1.0], ids=["disk", "mixed", "ram"])
def offload(request, tmp_path):
    policy = tt.OffloadToDisk(request.param)
    return lambda net: tt.offload(net, ram="2GiB", policy=policy, offload_folder=tmp_path)


@pytest.fixture
def on_disk(tmp_path):
    policy = tt.OffloadToDisk(0)
    return lambda net, **more: tt.offload(
        net, ram="2GiB", policy=policy, offload_folder=tmp_path, **more
    )
