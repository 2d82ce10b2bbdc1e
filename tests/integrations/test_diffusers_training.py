"""A denoiser that is loaded for training gives a LoRA the gradients that diffusers' own does."""

import peft
import pytest
import torch
from tiny_pipelines import PIPELINES, call_of, picture

import torch_tiers as tt


class Saved:
    def __init__(self, name, folder):
        self.name, self.folder, plain = name, folder, PIPELINES[name]()
        plain.save_pretrained(folder)
        self.plain, calls = getattr(plain, name), []
        with self.plain.register_forward_pre_hook(lambda *x: calls.append(x[1:]), with_kwargs=True):
            picture(plain, **call_of(name), num_inference_steps=1)
        ((self.args, self.kwargs),) = calls
        names = ("sample", "timestep")[: len(self.args)]
        self.example = dict(zip(names, self.args, strict=True)) | self.kwargs
        self.expected = self.gradients(self.plain.train())

    def gradients(self, model):
        torch.manual_seed(0)
        targets = ["to_q", "to_v"]
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        model(**self.example)[0].square().mean().backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.fixture(scope="module", params=PIPELINES)
def saved(request, tmp_path_factory):
    return Saved(request.param, tmp_path_factory.mktemp(request.param))


# This process has a history, so its memory says nothing of the model's.
@pytest.mark.filterwarnings("ignore::torch_tiers.TiersWarning")
@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "in its pipeline"])
def test_a_streamed_denoiser_trains_an_adapter(saved, is_alone):
    options = {"format": "fp32", "policy": tt.OffloadToDisk(0)}
    options |= {"subfolder": saved.name} if is_alone else {}
    options["example"] = saved.example if is_alone else call_of(saved.name)
    least_bytes = tt.plan(saved.folder, training=True, **options).least_ram_bytes
    loaded = tt.from_pretrained(saved.folder, training=True, ram=least_bytes, **options)
    model = loaded if is_alone else getattr(loaded, saved.name)
    assert model.training and (is_alone or not loaded.vae.training)
    torch.testing.assert_close(saved.gradients(model), saved.expected)
    assert tt.report(model).notes["checkpoint"]["recomputed"] > 0


def test_a_model_alone_needs_an_example_that_it_takes(saved):
    options = {"subfolder": saved.name, "training": True}
    with pytest.raises(tt.TiersError, match="needs the size of a step"):
        tt.from_pretrained(saved.folder, **options)
    with pytest.raises(tt.TiersError, match="does not train on the example"):
        tt.plan(saved.folder, example={"wrong": torch.ones(1)}, **options)
