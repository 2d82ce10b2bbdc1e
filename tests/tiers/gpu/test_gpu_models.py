"""Language models generate and train across all three tiers."""

import functools
import types

import pytest
import torch
import transformers
from gpu_subjects import assert_close, tier_bytes
from huggingface_hub import try_to_load_from_cache
from tiny_models import build_tiny
from twins import values

import torch_tiers as tt
from torch_tiers._base.units import MiB

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICIES = ["KeepOnGpu", "OffloadToRam", "OffloadToDisk", "Hybrid", "Smart"]
IDS = torch.randint(3, 100, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8}
    folder = tmp_path_factory.mktemp("llama")
    build_tiny("llama_tied", **sizes)[0].save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("converted")


def outcome(model):
    """Greedy tokens, their logits, and the loss and adapters of one LoRA step."""
    peft = pytest.importorskip("peft")
    ids, device = IDS.to(model.device), model.device
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.eval().generate(ids, max_new_tokens=3, min_new_tokens=3, **options)
    tokens, logits = result.sequences.cpu(), torch.cat([step.cpu() for step in result.logits])
    del result
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    adapters = [p for p in tuned.train().parameters() if p.requires_grad]
    generator = torch.Generator().manual_seed(1)
    for adapter in adapters:
        adapter.data.copy_(torch.randn(adapter.shape, generator=generator).to(device) / 50)
    optimizer = tt.AdamW(adapters, lr=1e-3)
    loss = tuned(input_ids=ids, labels=ids).loss
    loss.backward()
    gradient = torch.cat([adapter.grad.cpu().flatten() for adapter in adapters])
    optimizer.step()
    return tokens, logits, loss, gradient, torch.cat([p.cpu().flatten() for p in adapters])


@functools.cache
def plain_outcome(source, format, folder):
    """That of transformers' own model on the CPU, holding the dequantized weights."""
    options = {"format": format, "dtype": torch.float32, "offload_folder": folder}
    packed = dict(tt.from_pretrained(source, gpu=0, **options).named_parameters())
    plain = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            parameter.copy_(values(packed[name]))
    return outcome(plain)


def budgets(source, options, name):
    """The policy, and a budget under which it has about a third of the weights on each tier."""
    plan = tt.plan(source, gpu="1GiB", ram="1GiB", **options)
    third = plan.weight_bytes // 3
    ram_bytes = plan.least_ram_bytes + third + min(plan.least_ram_bytes // 6, 8 * MiB)
    gpu_bytes = plan.least_gpu_bytes * 8 // 7 + third
    return {"gpu": gpu_bytes, "ram": ram_bytes} | {
        "KeepOnGpu": {"gpu": gpu_bytes + 4 * third, "policy": tt.KeepOnGpu()},
        "OffloadToRam": {"gpu": gpu_bytes * 2, "policy": tt.OffloadToRam(third / gpu_bytes / 2)},
        "OffloadToDisk": {"ram": ram_bytes * 2, "policy": tt.OffloadToDisk(third / ram_bytes / 2)},
        "Hybrid": {"policy": tt.Hybrid(0.25)},
        "Smart": {},
    }[name]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("source", ["generated", pytest.param(REAL, marks=pytest.mark.slow)])
def test_generation_and_a_lora_step_match_the_plain_model(rig, source, policy, generated, folder):
    if source == REAL and rig.machine is None and not try_to_load_from_cache(REAL, "config.json"):
        pytest.skip("a run on a real GPU downloads nothing")
    source, format = (generated, "int8") if source == "generated" else (source, "q4")
    options = {"format": format, "dtype": torch.float32, "offload_folder": folder}
    options |= {"context": 32, "training": True}
    options |= budgets(source, options, policy)
    expected = plain_outcome(source, format, folder)
    rig.watch()
    model = tt.from_pretrained(source, **options)
    placed = tier_bytes(tt.report(model))
    assert model.device == rig.device and placed == tier_bytes(tt.plan(source, **options))
    assert placed[1:] == (0, 0) if policy == "KeepOnGpu" else all(placed)
    tokens, logits, *trained = outcome(model)
    print(policy, placed, f"GPU peak {rig.peak_bytes:,} of {options['gpu']:,}")
    assert rig.peak_bytes <= options["gpu"]
    assert rig.machine is None or rig.machine.peak_pinned_bytes <= options["ram"] - 44 * MiB
    assert torch.equal(tokens, expected[0])
    # Under Hybrid the CPU's kernels take part in decoding, and they round activations to int8.
    assert_close(logits, expected[1], 0.05 if policy == "Hybrid" else 1e-3)
    for ours, theirs in zip(trained, expected[2:], strict=True):
        assert_close(ours, theirs, 1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "t5", "bert", "vit"])
def test_other_architectures_load_onto_the_gpu(rig, name, tmp_path):
    plain, inputs = build_tiny(name)
    plain.save_pretrained(tmp_path)
    model = tt.from_pretrained(
        tmp_path, format=None, gpu="256MiB", policy=tt.OffloadToRam(0), context=32, example=inputs
    )
    with torch.no_grad():
        result = model(**{key: value.to(model.device) for key, value in inputs.items()})
        assert_close(result[0], plain(**inputs)[0])
    assert tt.report(model).bytes_sent


@pytest.mark.parametrize("format", ["q4", None])
def test_a_resident_token_waits_no_more_than_transformers_own(machine, rig, generated, format):
    def waits(model):
        cache = model(ids).past_key_values
        before = machine.waits
        model(ids[:, :1], past_key_values=cache)
        return machine.waits - before

    ids = IDS[:, :2].to(rig.device)
    plain = transformers.AutoModelForCausalLM.from_pretrained(generated).to(rig.device)
    with torch.no_grad():
        assert waits(tt.from_pretrained(generated, format=format, gpu="1GiB")) == waits(plain)


def test_generate_with_a_static_cache_compiles_only_when_asked(rig, generated, monkeypatch):
    class Compiled(Exception):
        pass

    def compile(*args, **kwargs):
        raise Compiled

    model = tt.from_pretrained(generated, format="q4", gpu="1GiB")
    if rig.machine is not None:  # transformers compiles on the devices that it knows.
        criteria = transformers.GenerationMixin._valid_auto_compile_criteria
        as_on_cuda = types.SimpleNamespace(device=torch.device("cuda"), config=model.config)
        monkeypatch.setattr(
            transformers.GenerationMixin,
            criteria.__name__,
            lambda _, *arguments: criteria(as_on_cuda, *arguments),
        )
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", compile)
    ids, options = (
        IDS[:, :2].to(rig.device),
        {"max_new_tokens": 2, "cache_implementation": "static"},
    )
    model.generate(ids, **options)
    with pytest.raises(Compiled):
        model.generate(ids, **options, compile_config=transformers.CompileConfig())


def test_transformers_own_loader_fills_the_gpu(rig, generated):
    config = tt.TiersConfig(format="int8", gpu="256MiB", policy=tt.OffloadToRam(0.01))
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(generated, quantization_config=config, use_kernels=False)
    assert model.device == rig.device and all(tier_bytes(tt.report(model))[:2])
    with torch.no_grad():
        assert_close(model(IDS.to(rig.device)).logits, load(generated)(IDS).logits, 0.03)
