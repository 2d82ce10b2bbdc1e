"""What a release has stored opens in every later one. The samples are never made again.

Each samples/vN is a small Llama with a weight in each format that the version brought, and
`values.safetensors` has what each of its tensors unpacks to. Those of v2 are the `gguf` package's,
and those of v3, which is a Mixtral, come from imported_blocks.py.
"""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from imported_blocks import GGML_FORMATS
from safetensors import safe_open
from safetensors.torch import load_file
from twins import values

import torch_tiers as tt
from torch_tiers.storage import FORMAT_VERSION, StoredFile, StoredWriter
from torch_tiers.tiers.module.weights_file import read_file

SAMPLES = Path(__file__).parent / "samples"
FORMATS = {
    1: {"int8", "q4", "q4_min", "nf4", "fp16", "bf16", "fp32"},
    2: {"q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5", "q5_min", "iq4_nl", "iq4_xs", "mxfp4"},
    3: {*GGML_FORMATS, "fp8", "nvfp4_scaled", "iq1_s+iq2_xxs/16"},
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_sample_of_each_version_opens_whole(version):
    folder = SAMPLES / f"v{version}"
    model = tt.from_pretrained(folder, context=8, dtype=torch.float32)
    found = {name: values(parameter).detach() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(
        found, load_file(folder / "values.safetensors"), atol=1e-7, rtol=1e-6
    )
    assert set(tt.report(model).formats.values()) | {"fp32"} == FORMATS[version] | {"fp32"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model(torch.arange(4)[None]).logits.isfinite().all()


def version_of(folder):
    with safe_open(folder / "tiers.safetensors", "pt") as file:
        return int(file.metadata()["torch_tiers.version"])


@pytest.mark.parametrize("version", FORMATS)
def test_a_model_is_saved_in_the_oldest_version_that_holds_it(version, tmp_path):
    tt.from_pretrained(SAMPLES / f"v{version}", context=8).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert version_of(tmp_path) == config["quantization_config"]["version"] == version


@pytest.mark.parametrize("format", sorted(FORMATS[2] | {"q4", "int8"}))
def test_a_module_of_odd_width_comes_back_from_its_file(format, tmp_path):
    layer, x = tt.quantize(torch.nn.Linear(300, 70), format), torch.randn(3, 300)
    tt.save(layer, tmp_path)
    assert version_of(tmp_path) == (2 if format in FORMATS[2] else 1)
    assert torch.equal(tt.load(torch.nn.Linear(300, 70), tmp_path)(x), layer(x))


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**70,
    1e300,
    "",
    "q4",
    "fp32",
    [],
    [0],
    [2**30] * 3,
    [[1]],
    {},
    {"a": []},
]


@pytest.mark.parametrize("seed", range(4))
def test_metadata_that_passes_its_checksum_and_is_wrong_gives_a_storage_error(seed, tmp_path):
    rng, sample = random.Random(seed), StoredFile(SAMPLES / "v1" / "tiers.safetensors")
    declared = {name: (entry.dtype, entry.shape) for name, entry in sample.tensors.items()}
    refused = 0
    for _ in range(40):
        metadata = copy.deepcopy(sample.metadata)
        weights = metadata["weights"]
        holder = rng.choice([metadata, weights, metadata["aliases"], *weights.values()])
        holder[rng.choice(list(holder))] = rng.choice(JUNK)
        with StoredWriter(tmp_path / "file", declared, 8192) as writer:
            for entry in sample.tensors.values():
                writer.write(entry.extent.read(0, entry.extent.nbytes))
            writer.commit(metadata)
        try:
            tensors = read_file(StoredFile(tmp_path / "file"))
        except tt.StorageError as error:
            refused += 1
            assert str(tmp_path) in str(error)
        else:
            assert all(values(tensor).numel() <= 64 * 64 for tensor in tensors.values())
    assert refused > 10
