"""Plans for a GPU that is only described."""

import json

import pytest
import torch
import transformers

import torch_tiers as tt
from torch_tiers import cli
from torch_tiers._base.units import GiB
from torch_tiers.hardware.accelerators import Gpu
from torch_tiers.tiers import machine as this_machine

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a GPU")
BUDGET = {"gpu": "24GiB", "ram": "32GiB"}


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
