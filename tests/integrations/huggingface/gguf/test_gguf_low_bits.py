"""Files in the types that have no quantizer of ours keep their values and their size."""

import ctypes
import os

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_subjects import (
    assert_holds_values_of,
    distance,
    exported,
    logits,
    stored_types,
    stored_values,
    token_ids,
)
from imported_blocks import ggml_blocks
from twins import values

import torch_tiers as tt
from torch_tiers.errors import TiersWarning
from torch_tiers.integrations.huggingface.convert import convert

TYPES = {
    **{"token_embd": "iq3_s", "output": "iq2_s", "attn_q": "iq1_m", "attn_k": "tq1_0"},
    **{"attn_v": "tq2_0", "attn_output": "iq2_xs", "ffn_down_exps": "iq1_s"},
    **{"ffn_gate_exps": "iq2_xxs", "ffn_up_exps": "iq3_xxs"},
}
# These give weights of about the size that the model had.
SCALES = {"tq1_0": 0.05, "tq2_0": 0.05, "iq1_s": 0.01, "iq1_m": 0.01}


def with_blocks(path, target, types, more=None):
    """A copy in which the named kinds of tensor have random blocks of these formats."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for tensor in reader.tensors:
            if (format := types.get(tensor.name.split(".")[-2])) is None:
                writer.add_tensor(tensor.name, np.array(tensor.data))
                continue
            *rows, cols = tensor.data.shape
            blocks, _ = ggml_blocks(format, int(np.prod(rows)), cols, SCALES.get(format, 2e-4))
            writer.add_tensor(
                tensor.name, blocks.view(*rows, -1).numpy(), raw_dtype=Type[format.upper()]
            )
    for name, tensor in (more or {}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def file_bytes(path):
    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("low"), "qwen3_moe", width=256, head_dim=64)[1]


@pytest.fixture(scope="module")
def mixture(floats):
    return with_blocks(floats, floats.with_stem("mixed"), TYPES)


@pytest.fixture(scope="module")
def model(mixture):
    return tt.from_pretrained(mixture, context=64, dtype=torch.float32)


@pytest.fixture(scope="module")
def plain(mixture):
    return tt.from_pretrained(mixture, context=64, format="fp32", dtype=torch.float32)


def test_a_mixture_keeps_its_values_and_size_though_gates_and_ups_differ(model, plain, mixture):
    assert_holds_values_of(model, mixture)
    report = tt.report(model)
    assert report.formats["model.layers.0.mlp.experts.gate_up_proj"] == "iq2_xxs+iq3_xxs/256"
    assert report.weight_bytes <= 1.05 * file_bytes(mixture)
    assert "decoded" not in tt.plan(mixture, context=64).chosen
    # Products round their inputs, which may send a token to another expert.
    found, expected = logits(model), logits(plain)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_it_runs_natively_and_to_the_same_bits_from_the_disk(model, mixture):
    streamed = tt.from_pretrained(
        mixture, context=64, dtype=torch.float32, policy=tt.OffloadToDisk()
    )
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True}
    runs = [
        each.generate(token_ids(9), return_dict_in_generate=True, **options)
        for each in (model, streamed)
    ]
    assert torch.equal(*(torch.stack(run.logits) for run in runs))
    report = tt.report(streamed)
    assert report.notes["engine"]["runner"] == "native" and not report.fallbacks


def test_backward_goes_through_the_packed_bytes(model, plain):
    gradients, x = [], torch.randn(12, 256)
    for each in model, plain:
        block, inputs = each.model.layers[0].mlp, x.clone().requires_grad_()
        block(inputs[None]).square().sum().backward()
        gradients.append(inputs.grad)
    assert distance(*gradients) < 0.03


def test_it_is_saved_and_exported_with_the_files_own_blocks(model, mixture, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    convert(tmp_path / "saved", again := tmp_path / "again.gguf", progress=False)
    assert stored_types(again) == stored_types(mixture)
    written, original = (
        {x.name: x.data for x in gguf.GGUFReader(p).tensors} for p in (again, mixture)
    )
    assert all(np.array_equal(written[name], data) for name, data in original.items())


def test_new_values_take_a_format_that_has_a_quantizer(mixture):
    model = tt.from_pretrained(mixture, context=64, dtype=torch.float32)
    before = values(model.model.embed_tokens.weight)
    model.resize_token_embeddings(528, mean_resizing=False)
    assert model.model.embed_tokens.weight.format == "q6_k"
    assert distance(values(model.model.embed_tokens.weight)[:512], before) < 0.02


def test_nvfp4_is_multiplied_by_the_scales_beside_it(floats, tmp_path):
    types = dict.fromkeys(["attn_q", "attn_k", "ffn_down_exps"], "nvfp4")
    factors = {
        "blk.0.attn_q.scale": torch.tensor([0.25]),
        "blk.0.attn_q.input_scale": torch.ones(1),
    }
    factors["blk.1.ffn_down_exps.scale"] = each = torch.tensor([0.5, 1, 2, 4])
    path = with_blocks(floats, tmp_path / "nvfp4.gguf", types, factors)
    (first, second), theirs = tt.from_pretrained(path, context=64).model.layers, stored_values(path)
    query, key = first.self_attn.q_proj.weight, first.self_attn.k_proj.weight
    assert (query.format, key.format) == ("nvfp4_scaled", "nvfp4")
    assert torch.equal(values(query), theirs["blk.0.attn_q.weight"] / 4)
    assert torch.equal(values(key), theirs["blk.0.attn_k.weight"])
    expected = theirs["blk.1.ffn_down_exps.weight"] * each[:, None, None]
    assert torch.equal(values(second.mlp.experts.down_proj), expected)
    with pytest.warns(TiersWarning, match="cannot hold 2 of the weights"):
        convert(path, tmp_path / "again.gguf", progress=False)


def quantized_with_importance(path, kind):
    """By llama.cpp's quantizer, which wants an importance matrix for the smallest types."""
    import llama_cpp

    tensors = [x for x in gguf.GGUFReader(path).tensors if x.data.ndim > 1]
    ones = [torch.ones(x.data.size // x.data.shape[-2]) for x in tensors]
    entries = [
        (x.name.encode(), ctypes.cast(own.data_ptr(), ctypes.POINTER(ctypes.c_float)), len(own))
        for x, own in zip(tensors, ones, strict=True)
    ]
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"].value, 1
    options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    files = os.fsencode(path), os.fsencode(target := path.with_stem(kind))
    assert llama_cpp.llama_model_quantize(*files, ctypes.byref(options)) == 0
    return target


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
)
def test_a_file_of_llama_cpps_quantizer_keeps_its_values_and_size(floats, kind):
    path = quantized_with_importance(floats, kind)
    assert kind.replace("IQ2_M", "IQ2_S") in stored_types(path).values()
    model = tt.from_pretrained(path, context=64)
    assert_holds_values_of(model, path)
    assert tt.report(model).weight_bytes <= 1.05 * file_bytes(path)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q1_0", "q2_0"])
def test_the_types_that_gguf_does_not_decode_have_the_values_of_ggml(format):
    """The kernels' tests hold our formats to the values of `ggml_blocks`."""
    import llama_cpp

    (blocks, expected), found = ggml_blocks(format, 3, 256), torch.empty(3, 256)
    decode = getattr(llama_cpp.llama_cpp._lib, f"dequantize_row_{format}")
    decode(*(ctypes.c_void_p(x.data_ptr()) for x in (blocks, found)), ctypes.c_int64(768))
    assert torch.equal(found, expected)
