"""A mixture of experts, on a GPU that holds all of it or only its dense part."""

import dataclasses

import pytest
import torch
import transformers
from gpu_subjects import assert_close, store_of
from twins import values

import torch_tiers as tt
from torch_tiers.tiers import machine as this_machine
from torch_tiers.tiers.plan.rates import Rates

IDS = torch.randint(3, 100, (1, 48), generator=torch.Generator().manual_seed(0))
OPTIONS = {"format": "q4", "dtype": torch.float32, "context": 64}
EXPERT_BYTES = 2 * 8 * 3 * 256 * 128 * 9 // 16


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Qwen3-30B-A3B in small."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=256,
        moe_intermediate_size=128,
        num_experts=8,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.05,
    )
    folder = tmp_path_factory.mktemp("qwen3_moe")
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(source):
    """The logits of transformers' own model on the CPU, holding the dequantized weights."""
    packed = dict(tt.from_pretrained(source, gpu=0, **OPTIONS).named_parameters())
    plain = transformers.AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            parameter.copy_(values(packed[name]))
        return plain(IDS).logits


def last_tokens(model, count):
    """The cache of all tokens but the last `count`, and a function that feeds those one by one."""
    ids = IDS.to(model.device)
    cache = model(ids[:, :-count]).past_key_values
    steps = ids[:, -count:].split(1, 1)
    return lambda: torch.cat([model(step, past_key_values=cache).logits for step in steps], 1)


def mostly_in_ram(source, monkeypatch, rates):
    monkeypatch.setattr(this_machine, "_read_rates", lambda folder: rates)
    model = tt.from_pretrained(source, gpu="256MiB", ram="1GiB", **OPTIONS)
    store, weight_bytes = store_of(model), tt.report(model).weight_bytes
    limits = store.split.weight_limits._replace(gpu_bytes=weight_bytes - EXPERT_BYTES * 3 // 4)
    store.replan(dataclasses.replace(store.split, weight_limits=limits))
    assert tt.report(model).ram_bytes > EXPERT_BYTES // 2 and tt.report(model).disk_bytes == 0
    return model


def test_resident_experts_are_not_unpacked_and_a_token_never_waits(rig, source, expected):
    model = tt.from_pretrained(source, gpu="256MiB", **OPTIONS)
    assert_close(model(IDS.to(rig.device)).logits, expected)
    decode = last_tokens(model, 2)
    rig.watch()
    waits = rig.machine and rig.machine.waits
    logits = decode()
    assert waits == (rig.machine and rig.machine.waits)
    assert_close(logits, expected[:, -2:])
    # One expert's two matrices take 384 KiB as floats.
    assert rig.peak_bytes < 384 * 1024
    model.generate(IDS[:, :2].to(rig.device), max_new_tokens=3, do_sample=False)
    pages_bytes = 2 * 512 * 1024  # The GPU runner opens a page for each layer.
    assert rig.peak_bytes < 384 * 1024 + pages_bytes and not tt.report(model).fallbacks


def test_the_cpu_multiplies_the_experts_in_ram_and_a_long_prompt_sends_them(
    rig, source, expected, monkeypatch
):
    model = mostly_in_ram(source, monkeypatch, Rates(cores=8))
    decode = last_tokens(model, 4)
    assert (sent_bytes := tt.report(model).bytes_sent) > EXPERT_BYTES // 4
    assert_close(decode(), expected[:, -4:], 0.01)
    assert tt.report(model).bytes_sent == sent_bytes


def test_a_slow_cpu_leaves_all_experts_to_the_gpu(rig, source, expected, monkeypatch):
    model = mostly_in_ram(source, monkeypatch, Rates(cores=8, ram_bytes_per_s=1e8))
    decode = last_tokens(model, 4)
    sent_bytes = tt.report(model).bytes_sent
    assert_close(decode(), expected[:, -4:])
    assert tt.report(model).bytes_sent > sent_bytes


def test_the_cpu_multiplies_experts_from_disk_too(rig, source, expected, monkeypatch):
    model = mostly_in_ram(source, monkeypatch, Rates(cores=8))
    decode = last_tokens(model, 4)
    store_of(model).settle(0)
    before = tt.report(model)
    assert_close(decode(), expected[:, -4:], 0.01)
    after = tt.report(model)
    assert after.bytes_sent == before.bytes_sent and after.bytes_read > before.bytes_read
