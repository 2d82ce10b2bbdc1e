"""The routers, mixers and formats of the large models, on the GPU runner."""

import pytest
import torch
from runner_subjects import TOKENS, Passes, error, load, plain_logits
from torch import nn
from transformers.cache_utils import LinearAttentionLayer

import torch_tiers as tt
from torch_tiers.engine.sequence import Rows
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs import STORED_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(LinearAttentionLayer(), "cumulative_length_linear"),
        reason="transformers 5.17 has other states and caches no latent",
    ),
]
ONE_MIXTURE = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 64}
# Neither the runs of experts nor their length is a power of two.
ODD_GROUPS = {"n_routed_experts": 15, "n_group": 3}
DENSE = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"], "hidden_size": 64}
FLOAT_LATENT = {"*.kv_b_proj.*": "fp16", "*": "q4"}
CASES = {
    "glm-4.5": (ONE_MIXTURE | ODD_GROUPS, {}),
    "minimax m2": (ONE_MIXTURE, {}),
    "lfm2 moe": ({"hidden_size": 64}, {}),
    "deepseek v2": (ONE_MIXTURE, {"format": FLOAT_LATENT, "dtype": torch.float16}),
    "deepseek v3": (ONE_MIXTURE | {"kv_lora_rank": 160}, {}),
}


@pytest.mark.parametrize("family", CASES)
def test_a_family_has_transformers_logits_alone_and_in_a_tree(rig, family, tmp_path):
    settings, options = CASES[family]
    model, plain = load(family, tmp_path, settings=settings, **options)
    passes, prompt, path = Passes(model), TOKENS[:31], TOKENS[31:35]
    alone = passes.feed(passes.sequence(prompt), path)
    assert error(alone, plain_logits(plain, prompt + path, 4)) < (0.05 if options else 2e-4)
    tree = Rows(sequence := passes.sequence(prompt), [path[0], 5, *path[1:3]], 4, [-1, 0, 0, 2])
    assert passes.run(tree)[[0, 2, 3]].equal(alone[:3])
    passes.accept(tree, 3)
    assert passes.feed(sequence, path[3:]).equal(alone[3:])
    passes.runners.settle(sequence)
    with torch.no_grad():
        last = passes.runners.module.run([Rows(sequence, [7])])
    assert error(last, plain_logits(plain, [*prompt, *path, 7], 1)) < (0.05 if options else 2e-4)


def test_the_matrix_of_a_latent_may_cross_the_bus(rig, tmp_path):
    model, plain = load("glm-4.7 flash", tmp_path, settings=DENSE, policy=tt.OffloadToRam(0))
    passes = Passes(model)
    assert (
        error(passes.feed(passes.sequence(), TOKENS[:2], 2), plain_logits(plain, TOKENS[:2], 2))
        < 2e-4
    )


FORMATS = {
    **{"embed_tokens.weight": "iq3_s", "lm_head.weight": "iq2_s", "q_proj.weight": "iq1_m"},
    **{"k_proj.weight": "tq2_0", "v_proj.weight": "fp8", "o_proj.weight": "nvfp4_scaled"},
    **{"experts.gate_up_proj": "iq2_xxs", "experts.down_proj": "fp8"},
}


def test_formats_that_are_only_kept_run_as_they_are(rig, tmp_path):
    pytest.importorskip("gguf")
    from imported_blocks import source_rows

    settings = {"num_hidden_layers": 1, "hidden_size": 256, "head_dim": 64, "num_experts": 2}
    model, plain = load("qwen3_moe", tmp_path, settings=settings | {"moe_intermediate_size": 128})
    torch.manual_seed(0)
    for name, own in plain.named_parameters():
        if format := FORMATS.get(".".join(name.split(".")[-2:])):
            source, values = source_rows(format, own[..., 0].numel(), own.shape[-1])
            layout = Layout.of(tuple(own.shape), codec := STORED_FORMATS[format])
            data = codec.from_source(source, own.shape[-1]).to(rig.device)
            weight = Weight(
                layout, MemoryBlob(data, layout.panel_bytes), Record(name, 0), fixed=True
            )
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, nn.Parameter(wrap(weight, own.dtype), False))
            own.data = values.view(own.shape)
    passes = Passes(model)
    logits = passes.feed(passes.sequence(), TOKENS[:3], 3)
    assert error(logits, plain_logits(plain, TOKENS[:3], 3)) < 2e-4


@pytest.mark.parametrize("family", ["glm-5", "qwen4"])
def test_sparse_attention_is_left_to_the_models_own_code(rig, family, tmp_path):
    model, plain = load(family, tmp_path)
    ids = torch.tensor([TOKENS[:5]])
    found = model.generate(ids.to(model.device), max_new_tokens=2)
    assert found.cpu().equal(plain.generate(ids, max_new_tokens=2))
    note = tt.report(model).notes["engine"]
    assert note["runner"] == "module" and note["reason"]
