import pytest
from gguf import GGMLQuantizationType
from gguf_subjects import exported, rewritten


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A folder with a tiny Qwen3: `qwen3/`, `qwen3.gguf` in floats, and `q4.gguf` in Q4_0."""
    folder = tmp_path_factory.mktemp("qwen")
    _, path = exported(folder, "qwen3")
    rewritten(path, folder / "q4.gguf", type=GGMLQuantizationType.Q4_0)
    return folder
