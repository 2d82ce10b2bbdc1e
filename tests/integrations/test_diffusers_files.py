"""A pipeline's model from one file, against what diffusers makes of that file."""

import json
import shutil

import diffusers
import gguf
import pytest
import torch
from safetensors.torch import save_file
from tiny_pipelines import call_of, picture, transformer_pipeline
from twins import relative_error, run_python

import torch_tiers as tt

CALL, FLUX, Q8 = (
    call_of("transformer"),
    diffusers.FluxTransformer2DModel,
    gguf.GGMLQuantizationType.Q8_0,
)
FLUX_WIDTH = 3072
"""diffusers' conversion of the original names knows no other."""


def write_gguf(path, state):
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in state.items():
        is_packed = tensor.ndim == 2 and tensor.shape[1] % 32 == 0
        values = gguf.quantize(tensor.numpy(), Q8) if is_packed else tensor.numpy()
        writer.add_tensor(name, values, raw_dtype=Q8 if is_packed else None)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


def by_diffusers(pipeline, folder, file):
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    options = {"quantization_config": settings} if file.suffix == ".gguf" else {}
    where = {"config": str(folder), "subfolder": "transformer"}
    pipeline.transformer = FLUX.from_single_file(str(file), **where, **options)
    return picture(pipeline, **CALL)


def without_its_transformer(pipeline, folder):
    pipeline.save_pretrained(folder)
    for file in (folder / "transformer").glob("*.safetensors*"):
        file.unlink()


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder, pipeline = tmp_path_factory.mktemp("flux"), transformer_pipeline(64)
    without_its_transformer(pipeline, folder)
    write_gguf(folder / "a.gguf", state := pipeline.transformer.state_dict())
    save_file(state, folder / "a.safetensors")
    save_file(pipeline.text_encoder.state_dict(), folder / "clip.safetensors")
    return folder, {
        n: by_diffusers(pipeline, folder, folder / n) for n in ("a.gguf", "a.safetensors")
    }


def test_a_gguf_transformer_keeps_its_format_in_a_pipeline_and_alone(flux):
    folder, expected = flux
    where = {"model_class": FLUX, "config": folder, "subfolder": "transformer"}
    for given in folder / "a.gguf", tt.from_pretrained(folder / "a.gguf", **where):
        options = {"format": None, "policy": tt.OffloadToDisk(0), "example": CALL}
        pipeline = tt.from_pretrained(folder, transformer=given, **options)
        assert pipeline.transformer.proj_out.weight.format == "int8"
        assert relative_error(picture(pipeline, **CALL), expected["a.gguf"]) < 2e-3


def test_models_come_from_safetensors_files(flux, tmp_path):
    folder, expected = flux
    folder = shutil.copytree(folder, tmp_path / "flux")
    (folder / "text_encoder" / "model.safetensors").unlink()
    files = {"transformer": folder / "a.safetensors", "text_encoder": folder / "clip.safetensors"}
    found = picture(tt.from_pretrained(folder, format="fp32", example=CALL, **files), **CALL)
    torch.testing.assert_close(found, expected["a.safetensors"], atol=1e-4, rtol=0)


def test_each_model_takes_its_own_dtype(flux):
    folder, dtypes = flux[0], {"text_encoder_2": torch.bfloat16, "default": torch.float16}
    pipeline = tt.from_pretrained(folder, transformer=folder / "a.gguf", torch_dtype=dtypes)
    assert (pipeline.text_encoder_2.dtype, pipeline.vae.dtype) == (torch.bfloat16, torch.float16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transformer": "none.gguf"}, "There is no file none"),
        ({"transformer": "clip.safetensors"}, "does not hold a FluxTransformer2DModel"),
        ({"text_encoder": "a.gguf"}, "only the models of diffusers"),
        ({"scheduler": "a.gguf"}, "takes no file"),
        ({"unet": "a.gguf"}, "takes no file.*has .*transformer"),
        ({"dtype": {"unet": torch.float16}}, "names 'unet'"),
    ],
)
def test_a_wrong_file_or_name_is_refused(flux, options, message, monkeypatch):
    monkeypatch.chdir(flux[0])
    with pytest.raises(tt.TiersError, match=message):
        tt.from_pretrained(flux[0], **options)


def test_a_file_alone_asks_for_its_config(flux):
    with pytest.raises(tt.TiersError, match="config="):
        tt.from_pretrained(flux[0] / "a.gguf", model_class=FLUX)


def original_flux(doubles, singles):
    """Random weights under Black Forest Labs' names."""
    wide = FLUX_WIDTH
    linears = {"img_in": (wide, 16), "txt_in": (wide, 32), "final_layer.linear": (16, wide)}
    linears["final_layer.adaLN_modulation.1"] = 2 * wide, wide
    for name, width in ("time_in", 256), ("vector_in", 32):
        linears |= {f"{name}.in_layer": (wide, width), f"{name}.out_layer": (wide, wide)}
    norms = []
    for block in (f"double_blocks.{i}.{side}" for i in range(doubles) for side in ("img", "txt")):
        multiples = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
        multiples |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
        linears |= {f"{block}_{name}": (a * wide, b * wide) for name, (a, b) in multiples.items()}
        norms.append(f"{block}_attn.norm")
    for block in (f"single_blocks.{i}" for i in range(singles)):
        multiples = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
        linears |= {f"{block}.{name}": (a * wide, b * wide) for name, (a, b) in multiples.items()}
        norms.append(f"{block}.norm")
    state = {f"{name}.weight": torch.randn(x) / (2 * x[1] ** 0.5) for name, x in linears.items()}
    state |= {f"{name}.bias": torch.randn(x[0]) / 10 for name, x in linears.items()}
    return state | {
        f"{n}.{x}_norm.scale": torch.rand(16) + 0.5 for n in norms for x in ("query", "key")
    }


_PEAK = """
    import warnings, torch, diffusers, tiny_pipelines, forked_peaks, json
    import torch_tiers as tt
    from torch_tiers.checkpoints.gguf import reader
    from torch_tiers.integrations.diffusers import source

    warnings.simplefilter("error", tt.TiersWarning)
    diffusers.FluxPipeline, diffusers.loaders.single_file_model

    def work(folder, budget_bytes):
        call, options = tiny_pipelines.call_of("transformer"), {"format": None, "ram": budget_bytes}
        options["transformer"] = f"{folder}/a.gguf"
        pipeline = tt.from_pretrained(folder, example=call, **options)
        torch.save(tiny_pipelines.picture(pipeline, **call), f"{folder}/picture.pt")
        return {"weights": tt.report(pipeline.transformer).weight_bytes}

    print(json.dumps(forked_peaks.in_child(work, sys.argv[1], int(sys.argv[2]))))
"""


@pytest.mark.slow
def test_a_flux_shaped_gguf_draws_diffusers_picture_in_a_third_of_its_size(tmp_path):
    without_its_transformer(pipeline := transformer_pipeline(), tmp_path)
    config = tmp_path / "transformer" / "config.json"
    heads = {"num_attention_heads": FLUX_WIDTH // 16}
    config.write_text(json.dumps(json.loads(config.read_text()) | heads))
    write_gguf(file := tmp_path / "a.gguf", original_flux(1, 1))
    expected, file_bytes = by_diffusers(pipeline, tmp_path, file), file.stat().st_size
    result = json.loads(run_python(_PEAK, tmp_path, str(file_bytes // 3), timeout=900))
    error = relative_error(torch.load(tmp_path / "picture.pt"), expected)
    print(result, file_bytes, error)
    assert result["peak"] <= file_bytes // 3 and result["weights"] <= 1.05 * file_bytes
    assert error < 5e-3
