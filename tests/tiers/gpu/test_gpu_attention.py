"""Inference keeps off cuDNN's attention, which plans anew for each length, and leaves no trace."""

import pytest
import torch
from tiny_models import build_tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tiers as tt
from torch_tiers.tiers.plan import chunking

IDS = torch.randint(3, 100, (1, 300), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    build_tiny("llama", head_dim=64, max_position_embeddings=512)[0].save_pretrained(folder)
    return folder


def load(source, **options):
    options |= {"format": None, "dtype": torch.bfloat16, "context": 512}
    return tt.from_pretrained(source, gpu="256MiB", **options)


def generate(model):
    model.generate(IDS.to(model.device), max_new_tokens=3, min_new_tokens=3, do_sample=False)


def cudnn_in(rig, work):
    """Whether cuDNN ran any attention of `work`. In simulation, whether it was allowed to."""
    if rig.machine is not None:
        rig.machine.attentions.clear()
        work()
        assert rig.machine.attentions
        return any(rig.machine.attentions)
    with torch.autograd.profiler.profile() as profile:
        work()
    names = {event.name for event in profile.function_events if "scaled_dot" in event.name}
    assert names
    return any("cudnn" in name for name in names)


@pytest.mark.parametrize("kv_format", [None, "int8"])
@pytest.mark.parametrize("chunk_tokens", [128, 512])
def test_generation_keeps_off_cudnn(rig, source, kv_format, chunk_tokens, monkeypatch):
    monkeypatch.setattr(chunking, "_MOST_TOKENS", chunk_tokens)
    model = load(source, kv_format=kv_format)
    assert not cudnn_in(rig, lambda: generate(model))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_loop_that_leaves_gradients_on_keeps_off_it_too(rig, source):
    model, ids = load(source), IDS.to(rig.device)
    cache = model(ids[:, :8]).past_key_values
    assert not cudnn_in(rig, lambda: model(ids[:, 8:9], past_key_values=cache))


def test_a_backend_that_the_user_picks_is_kept(rig, source):
    model = load(source)
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad():
        model(IDS.to(rig.device))  # torch's first choice would overwrite the order below.
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others], set_priority=True):
            assert cudnn_in(rig, lambda: model(IDS.to(rig.device)))
    with sdpa_kernel(others):
        generate(model)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_training_keeps_the_choice_that_a_recomputation_would_make(rig, source):
    model, seen = load(source).train(), []
    model.model.norm.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    model(IDS.to(rig.device))
    assert seen == [True]


def test_a_call_that_fails_turns_it_back_on(rig, source):
    model = load(source)
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(model)
    assert torch.backends.cuda.cudnn_sdp_enabled()
