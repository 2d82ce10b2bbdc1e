"""Compiles and launches a model's programs without a GPU, and prints what each kernel takes.

python program_builds.py FOLDER ARCHITECTURE DTYPE MODEL KV_FORMAT ROWS [ROWS ...]
"""

import sys
from pathlib import Path

import torch
from triton_cases import disassembled, idle

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.runners.gpu.buffers import Buffers
from torch_tiers.engine.runners.gpu.call import GpuCall
from torch_tiers.engine.runners.gpu.lowering import Lowering
from torch_tiers.kernels import gpu
from torch_tiers.kernels.gpu_ops import Pages, token_places
from torch_tiers.kernels.kv_layout import KvLayout
from torch_tiers.kv.page_shape import PageShape

TESTS, CPU = Path(__file__).parents[2], torch.device("cpu")
sys.path += [str(TESTS), str(TESTS.parent / "benchmarks")]
# The sizes that a kernel's registers depend on, as in published models.
SIZES = {
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 2},
    "lfm2 moe": {"num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 4},
    "deepseek v3": {
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64},
        **{"qk_rope_head_dim": 64, "first_k_dense_replace": 0, "n_routed_experts": 256},
        **{"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 32},
    },
}


def packed_model(name, dtype, folder):
    """On the CPU, whose tensors the idle driver takes. "8b" is one block of Llama 3 8B."""
    if name == "8b":
        import random_llama

        random_llama.save_packed(random_llama.config_of(1, 4096, 256), "q4", folder)
        return tt.from_pretrained(folder, dtype=dtype, device="cpu")
    from runner_subjects import built

    model = built(name, **{"head_dim": 128, "num_hidden_layers": 1} | SIZES.get(name, {}))
    model = model.to(dtype)
    return tt.optimize(tt.quantize(model, "q4"))


def main(folder, architecture, dtype, name, kv_format, *counts):
    driver, dtype = idle(folder, architecture), getattr(torch, dtype)
    model = packed_model(name, dtype, Path(folder, "model"))
    whole, kernels = Engine.of(model).whole_model(), gpu.program_kernels(CPU)
    format, _, exact = kv_format.partition("+")
    mixer = whole.mixers[-1]
    is_latent = hasattr(mixer, "rank")
    heads = 1 if is_latent else mixer.kv_heads
    widths = (mixer.rank, mixer.shared_cols) if is_latent else (mixer.head_width,) * 2
    layout = KvLayout(None if format == "plain" else format, dtype, *widths, (1, 5) * bool(exact))
    shape, lowering = PageShape.of(layout, 1, heads, None), Lowering(whole, CPU)
    shapes = {len(whole.mixers) - 1: shape}
    whole.why_no_graphs = "no GPU"
    call = GpuCall(whole, lowering, Buffers(lowering, 64, kernels, CPU), shapes, kernels, NoGpu)
    for rows in map(int, counts):
        for _ in range(2):  # By Triton's call, and then by our shortcut.
            before = driver.count("launches")
            call.run(rows, rows)
            assert driver.count("launches") - before == 1 + len(lowering.body + lowering.head)
    call.commit_states(1)
    numbers, places = torch.zeros(2, 2, dtype=torch.long), torch.tensor(token_places(layout))
    cache = kernels.Cache(0, Pages.of(layout, shape.heads, shape.tokens), layout.panel_bytes, None)
    kernels.move(numbers, numbers[0], places, numbers[0], 5, cache)
    for build in sorted(Path(folder).glob("*/*_kernel.cubin")):
        print(build.stem, *disassembled(build, "-res-usage").splitlines()[-1].split()[:2])


class NoGpu:
    device = CPU


if __name__ == "__main__":
    main(*sys.argv[1:])
