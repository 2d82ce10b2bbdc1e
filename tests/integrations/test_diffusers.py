"""Pipelines and models of diffusers, against what diffusers itself makes of the same files."""

import json
import pickle
import shutil

import diffusers
import peft
import pytest
import torch
from kills import left_by_kills
from mock_hub import serving
from tiny_pipelines import CALL, PIPELINES, call_of, picture, unet_pipeline
from twins import relative_error, run_python

import torch_tiers as tt
from torch_tiers.storage import list_entries, sweep

STREAMED = {"ram": "1GiB", "policy": tt.OffloadToDisk(0)}


class Saved:
    def __init__(self, denoiser, folder):
        self.denoiser, self.folder, self.call = denoiser, folder, call_of(denoiser)
        plain = PIPELINES[denoiser]()
        plain.save_pretrained(folder)
        self.picture = self.draw(plain)

    def draw(self, pipeline):
        return picture(pipeline, **self.call)

    def load(self, folder=None, **options):
        return tt.from_pretrained(folder or self.folder, example=self.call, **options)


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    return Saved("unet", tmp_path_factory.mktemp("unet"))


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return Saved("transformer", tmp_path_factory.mktemp("transformer"))


@pytest.fixture(params=PIPELINES)
def saved(request):
    return request.getfixturevalue(request.param)


def test_a_streamed_pipeline_in_fp32_draws_the_plain_picture(saved):
    pipeline = saved.load(format="fp32", **STREAMED)
    torch.testing.assert_close(saved.draw(pipeline), saved.picture, atol=1e-4, rtol=0)
    report = tt.report(pipeline)
    models = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
    assert report.weight_bytes == sum(4 * p.numel() for m in models for p in m.parameters())
    assert report.bytes_read > report.disk_bytes > 0 and report.ram_budget_bytes == 2**30


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_pipeline_on_the_hub_is_planned_without_its_weights(unet, tmp_path, monkeypatch, capsys):
    with serving(unet.folder, tmp_path / "hub", monkeypatch):
        plan = tt.plan("us/model", format="fp32", example=unet.call)
        assert not list((tmp_path / "hub").rglob("*.safetensors"))
        pipeline = unet.load("us/model", format="fp32", progress=False)
    assert "Loading" not in capsys.readouterr().err
    assert plan.weight_bytes == tt.report(pipeline).weight_bytes
    torch.testing.assert_close(unet.draw(pipeline), unet.picture, atol=1e-4, rtol=0)


def test_a_saved_pipeline_opens_with_the_same_picture_and_no_conversion(saved, tmp_path, own_cache):
    pipeline = tt.quantize(PIPELINES[saved.denoiser](), "int8", skip=["vae"])
    expected = saved.draw(pipeline)
    assert 0 < relative_error(expected, saved.picture) < 0.05
    tt.save(pipeline, tmp_path / "packed")
    opened = saved.load(tmp_path / "packed", **STREAMED)
    assert torch.equal(saved.draw(opened), expected)
    assert tt.report(opened).format == "int8" and not list_entries(own_cache)
    assert set(tt.report(opened.vae).formats.values()) == {"fp32"}
    with pytest.raises(ValueError, match="torch_tiers"):
        type(pipeline.vae).from_pretrained(tmp_path / "packed" / "vae")


def test_a_pipeline_that_is_killed_over_another_is_one_of_them_or_refused(unet, tmp_path):
    def files(root):
        paths = (path for path in root.rglob("*") if path.is_file())
        named = {str(path.relative_to(root)): path.read_bytes() for path in paths}
        return {name: data for name, data in named.items() if not name.startswith(".")}

    folder = shutil.copytree(unet.folder, tmp_path / "pipeline")
    (folder / "tokenizer" / "chat_template.jinja").write_text("old")
    pipeline = tt.quantize(unet_pipeline(), "int8")
    states = left_by_kills(lambda: tt.save(pipeline, folder), folder)
    old, new = files(states[0]), files(states[-1])
    assert "tokenizer/chat_template.jinja" not in new
    cut_short = [left for left in states if files(left) not in (old, new)]
    for left in cut_short:
        with pytest.raises(OSError, match=r"model_index\.json"):
            diffusers.DiffusionPipeline.from_pretrained(left)
    assert torch.equal(unet.draw(unet.load(cut_short[-2])), unet.draw(pipeline))
    for left in cut_short:
        sweep(left)
        assert files(left) in (old, new)


def test_a_lora_loads_over_a_packed_pipeline_and_unloads(saved, tmp_path):
    model = getattr(PIPELINES[saved.denoiser](), saved.denoiser)
    targets = ["to_q", "to_v", "proj_out"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    layers = {f"{saved.denoiser}_lora_layers": peft.get_peft_model_state_dict(model)}
    plain = PIPELINES[saved.denoiser]()
    plain.save_lora_weights(tmp_path, **layers)
    plain.load_lora_weights(tmp_path)
    expected = saved.draw(plain)
    pipeline = saved.load(**STREAMED)
    before = saved.draw(pipeline)
    pipeline.load_lora_weights(tmp_path)
    assert relative_error(saved.draw(pipeline), expected) < relative_error(before, expected) / 3
    with pytest.raises(tt.TiersError, match="unload_lora_weights"):
        tt.save(pipeline, tmp_path / "packed")
    unfused = saved.draw(pipeline)
    pipeline.fuse_lora()
    assert relative_error(saved.draw(pipeline), unfused) < relative_error(before, unfused) / 5
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    assert torch.equal(saved.draw(pipeline), before)


def resident_while(pipeline, part, name):
    """Gives a list that gets the bytes of a model's weights in RAM, at each call of `part`."""
    seen = []
    part.register_forward_hook(lambda *_: seen.append(tt.report(getattr(pipeline, name)).ram_bytes))
    return seen


def with_room_for(nbytes):
    return {"ram": "1GiB", "policy": tt.OffloadToDisk(nbytes / 2**30)}


def test_the_model_at_work_gets_the_room(unet):
    pipeline = unet_pipeline()
    sizes = {name: tt.report(getattr(pipeline, name)) for name in ("unet", "vae", "text_encoder")}
    parts = {"unet": pipeline.unet, "vae": pipeline.vae.decoder}
    parts["text_encoder"] = pipeline.text_encoder
    tt.offload(pipeline, **with_room_for(sizes["unet"].weight_bytes))
    seen = {name: resident_while(pipeline, part, name) for name, part in parts.items()}
    torch.testing.assert_close(unet.draw(pipeline), unet.picture, atol=1e-4, rtol=0)
    assert {name: set(found) for name, found in seen.items()} == {
        name: {report.weight_bytes} for name, report in sizes.items()
    }
    assert tt.report(pipeline).disk_bytes > 0


@torch.no_grad()
def test_a_model_of_an_offloaded_pipeline_pickles_and_all_can_be_undone():
    pipeline, latents = tt.offload(unet_pipeline(), **STREAMED), torch.randn(1, 4, 8, 8)
    copy = pickle.loads(pickle.dumps(pipeline.vae))
    tt.materialize(pipeline)
    torch.testing.assert_close(copy.decode(latents).sample, pipeline.vae.decode(latents).sample)
    assert not pipeline.unet._forward_pre_hooks and not tt.report(pipeline).formats


def test_models_that_alternate_share_the_room_and_move_no_more():
    pipeline = unet_pipeline()
    tt.offload(pipeline, **with_room_for(tt.report(pipeline.vae).weight_bytes))
    placed = []
    with torch.no_grad():
        for _ in range(3):
            pipeline.text_encoder(torch.ones(1, 8, dtype=torch.long))
            placed.append(tt.report(pipeline.vae).ram_bytes)
            pipeline.vae.decode(torch.zeros(1, 4, 8, 8))
            placed.append(tt.report(pipeline.vae).ram_bytes)
    assert placed[0] < placed[1] and len(set(placed[2:])) == 1


def test_a_plan_measures_the_picture_and_refuses_one_that_is_too_large(unet):
    large = CALL | {"height": 1024, "width": 1024}
    plan = tt.plan(unet.folder, ram="128MiB", example=large)
    # The decoder holds the input and the result of a convolution, each of 16 channels.
    assert plan.activation_bytes > 2 * 16 * 1024 * 1024 * 4 and "smaller picture" in plan.problem
    assert tt.plan(unet_pipeline(), format="int8", ram="128MiB").weight_bytes == plan.weight_bytes
    with pytest.raises(tt.BudgetError, match="smaller picture"):
        tt.from_pretrained(unet.folder, ram="128MiB", example=large)


def test_one_model_of_a_pipeline_opens_and_saves_by_itself(unet, tmp_path):
    latents = torch.randn(1, 4, 8, 8)
    plain = diffusers.AutoencoderKL.from_pretrained(unet.folder, subfolder="vae")
    vae = tt.from_pretrained(unet.folder, subfolder="vae", format="fp16", **STREAMED)
    tt.save(vae, tmp_path / "vae")
    with torch.no_grad():
        found = vae.decode(latents).sample
        assert 0 < relative_error(found, plain.decode(latents).sample) < 0.01
        assert torch.equal(tt.from_pretrained(tmp_path / "vae").decode(latents).sample, found)
    again = tt.from_pretrained(unet.folder, subfolder="vae", format="fp16")
    assert [tt.report(m).notes["cache"]["written"] for m in (vae, again)] == [True, False]


def test_a_variant_is_taken_where_there_is_one_and_a_model_can_be_passed_in(unet, tmp_path):
    shutil.copytree(unet.folder, tmp_path / "both")
    plain = unet_pipeline()
    torch.nn.init.normal_(plain.unet.conv_out.weight, std=0.1)
    torch.nn.init.normal_(plain.vae.decoder.conv_in.weight, std=0.1)
    plain.unet.save_pretrained(tmp_path / "both" / "unet", variant="ema", max_shard_size="500KB")
    expected = unet.draw(plain)
    pipeline = unet.load(tmp_path / "both", format=None, variant="ema", vae=plain.vae, **STREAMED)
    torch.testing.assert_close(unet.draw(pipeline), expected, atol=1e-4, rtol=0)
    assert pipeline.vae is plain.vae and tt.report(plain.vae).disk_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "bits= does not apply"),
        ({"variant": "fp16"}, "no weights of variant"),
        ({"example": torch.ones(1)}, "keywords of a call"),
        ({"example": {"height": 17, "width": 16}}, "divisible by"),
    ],
)
def test_what_cannot_apply_is_refused(unet, options, message):
    with pytest.raises(tt.TiersError, match=message):
        tt.from_pretrained(unet.folder, **options)


def test_a_checkpoint_that_differs_from_its_config_is_refused(unet, tmp_path):
    path = shutil.copytree(unet.folder / "vae", tmp_path / "vae") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layers_per_block": 2}))
    with pytest.raises(tt.StorageError, match=r"resnets\.1.* has nothing"):
        tt.from_pretrained(tmp_path / "vae")


_PEAKS = """
    import warnings, torch, diffusers, tiny_pipelines, forked_peaks, json
    import torch_tiers as tt
    from torch_tiers.integrations.diffusers import source

    warnings.simplefilter("error", tt.TiersWarning)
    diffusers.StableDiffusionPipeline, diffusers.FluxPipeline

    def work(denoiser, budget_bytes):
        call, folder = tiny_pipelines.call_of(denoiser), f"{sys.argv[1]}/{denoiser}"
        pipeline = tt.from_pretrained(folder, format="fp32", ram=budget_bytes, example=call)
        for _ in range(2):
            torch.save(tiny_pipelines.picture(pipeline, **call), f"{folder}.pt")

    budgets = json.loads(sys.argv[2])
    print(json.dumps({name: forked_peaks.in_child(work, name, budgets[name]) for name in budgets}))
"""


@pytest.mark.slow
def test_a_pipeline_runs_in_a_third_of_its_size(tmp_path):
    expected, budgets = {}, {}
    for denoiser, sizes in {"unet": (640, 2), "transformer": (768, 4)}.items():
        plain = PIPELINES[denoiser](*sizes)
        plain.save_pretrained(tmp_path / denoiser)
        expected[denoiser] = picture(plain, **call_of(denoiser))
        budgets[denoiser] = tt.report(plain).weight_bytes // 3
        del plain
    results = json.loads(run_python(_PEAKS, tmp_path, json.dumps(budgets), timeout=900))
    print(budgets, results)
    for denoiser, result in results.items():
        assert "error" not in result and result["peak"] <= budgets[denoiser]
        found = torch.load(tmp_path / f"{denoiser}.pt")
        torch.testing.assert_close(found, expected[denoiser], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_published_pipeline_streams_and_draws_its_own_picture():
    def draw(pipeline):
        options = {"num_inference_steps": 3, "output_type": "np"}
        return torch.tensor(pipeline(generator=torch.Generator().manual_seed(0), **options).images)

    name = "google/ddpm-cifar10-32"
    expected = draw(diffusers.DDPMPipeline.from_pretrained(name))
    pipeline = tt.from_pretrained(name, format="fp32", ram="128MiB")
    torch.testing.assert_close(draw(pipeline), expected, atol=1e-4, rtol=0)
    assert tt.report(pipeline).disk_bytes > 0
    assert relative_error(draw(tt.from_pretrained(name, ram="128MiB")), expected) < 0.01
