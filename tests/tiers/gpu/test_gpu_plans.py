"""Plans for a GPU that is only described."""

import json
import shutil
import types

import pytest
import torch
import transformers
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers import cli, hardware
from torch_tiers._base.units import GiB
from torch_tiers.hardware.accelerators import Gpu
from torch_tiers.tiers import machine as this_machine
from torch_tiers.tiers.plan.rates import Rates

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a GPU")
BUDGET = {"gpu": "24GiB", "ram": "32GiB"}


@pytest.fixture(autouse=True)
def large_disk(monkeypatch):
    """The disk is only described too, as nothing is written to it."""
    usage = types.SimpleNamespace(total=1024 * GiB, used=0, free=1024 * GiB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama_70b")
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


def test_a_70b_model_in_q4_streams_nothing_from_disk(llama_70b, capsys):
    arguments = ["--format", "q4", "--gpu", "24GiB", "--ram", "32GiB", "--json"]
    cli.main(["plan", str(llama_70b), *arguments])
    plan = json.loads(capsys.readouterr().out)
    tables = 2 * 128_256 * 8192
    expected_bytes = (70.55e9 - tables) * 9 / 16 + tables * 17 / 16
    assert plan["weight_bytes"] == pytest.approx(expected_bytes, 1e-3)
    assert plan["disk_bytes"] == 0 and 21 * GiB < plan["gpu_bytes"] < 24 * GiB
    assert plan["gpu_bytes"] + plan["ram_bytes"] == plan["weight_bytes"]


def test_each_policy_plans_what_it_says(llama_70b):
    def plan(policy):
        return tt.plan(llama_70b, format="q4", policy=policy, **BUDGET)

    assert 'gpu="24GiB" is too small' in plan(tt.KeepOnGpu()).problem
    assert 11.9 * GiB < plan(tt.OffloadToRam(0.5)).gpu_bytes < 12.01 * GiB
    assert 7.9 * GiB < plan(tt.OffloadToDisk(0.25)).ram_bytes <= 8 * GiB
    shared = plan(tt.Hybrid(0.4))
    assert shared.gpu_bytes == pytest.approx(0.4 * shared.weight_bytes, 0.01)


@pytest.fixture(scope="module")
def qwen_30b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen_30b")
    transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=151_936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("cores", "ram_bytes_per_s"), [(8, None), (8, 2e9), (0, None)])
def test_a_30b_mixture_on_8_gib_leaves_its_experts_to_a_cpu_that_is_fast_enough(
    qwen_30b, cores, ram_bytes_per_s, monkeypatch
):
    monkeypatch.setattr(this_machine, "_read_rates", lambda _: Rates(cores, ram_bytes_per_s))
    plan = tt.plan(qwen_30b, format="q4", gpu="8GiB", ram="24GiB")
    assert plan.fits and plan.disk_bytes == 0 and plan.gpu_bytes > 6 * GiB
    is_fast = (cores, ram_bytes_per_s) == (8, None)
    # RAM holds only experts and the table of embeddings, which is int8.
    assert plan.cpu_bytes == (plan.ram_bytes - 151_936 * 2048 * 17 // 16) * is_fast
    assert ("On the CPU" in str(plan)) == is_fast


def describe(monkeypatch, gpu):
    monkeypatch.setattr(this_machine, "find_gpus", lambda: [gpu])
    free = types.SimpleNamespace(free_bytes=lambda: gpu.memory_bytes)
    monkeypatch.setattr(this_machine, "open_device", lambda device: free)


@pytest.mark.parametrize(("major", "dtype"), [(7, torch.float32), (8, torch.bfloat16)])
def test_a_gpu_without_bfloat16_computes_in_float32(major, dtype, llama_70b, monkeypatch):
    describe(
        monkeypatch, Gpu(torch.device("cuda", 0), "Described", 24 * GiB, (major, 5), major > 7)
    )
    plan = tt.plan(llama_70b, format="q4", context=128, **BUDGET)
    assert plan.kv_cache_bytes == 80 * 2 * 8 * 128 * 128 * dtype.itemsize


def test_the_plan_allows_for_attention_that_an_old_gpu_does_not_fuse(tmp_path, monkeypatch):
    def activation_bytes(major):
        describe(monkeypatch, Gpu(torch.device("cuda", 0), "Described", GiB, (major, 0), major > 7))
        options = {"dtype": torch.bfloat16, "context": 2048, "training": True}
        return tt.plan(tmp_path, format="q4", **options).activation_bytes

    build_tiny("llama", max_position_embeddings=2048)[0].save_pretrained(tmp_path)
    # Four heads of scores in float32.
    assert activation_bytes(7) - activation_bytes(8) > 4 * 2048 * 2048 * 4


def test_a_mac_computes_on_its_cpu_unless_asked_and_counts_its_memory_once(monkeypatch):
    describe(monkeypatch, Gpu(torch.device("mps"), "Apple M2", 1024 * GiB, None, False))
    memory = hardware.read_memory()
    monkeypatch.setattr(hardware, "read_memory", lambda: memory)
    assert this_machine.BudgetOptions().resolve().device.type == "cpu"
    for options in ({"device": "mps"}, {"gpu": "1GiB"}, {"device": "mps", "ram": "1GiB"}):
        budget = this_machine.BudgetOptions(**options).resolve()
        assert budget.device.type == "mps"
        assert 0.8 < (budget.gpu_bytes + budget.ram_bytes) / memory.available_bytes < 1


def test_max_memory_describes_a_gpu():
    net = torch.nn.Linear(2048, 8192, device="meta")
    plan = tt.plan(net, max_memory={0: "32MiB", "cpu": "1GiB"})
    assert 0 < plan.gpu_bytes < plan.gpu_budget_bytes == 2**25 and plan.disk_bytes == 0


@pytest.mark.parametrize(("rank", "index"), [("1", 1), ("4", 1), ("-1", 0), ("", 0)])
def test_the_local_rank_picks_the_gpu_unless_it_says_that_there_is_none(rank, index, monkeypatch):
    gpus = [Gpu(torch.device("cuda", i), "A described GPU", 24 * GiB, None, True) for i in range(3)]
    monkeypatch.setattr(this_machine, "find_gpus", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert this_machine.BudgetOptions(gpu="1GiB").resolve(described=True).device.index == index
