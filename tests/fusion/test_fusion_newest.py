"""Families whose blocks stay in torch, but whose experts and known mixers run natively."""

import copy
import itertools

import pytest
import torch
from causal_models import build
from decoders import in_steps, note, tokens
from test_fusion_experts import median_error

import torch_tiers as tt
from torch_tiers.fusion.block import Fused
from torch_tiers.quant.tensor import weight_of
from torch_tiers.tiers.plan.placement import Tier, TierBytes

LOOPED = "inkling2_loop_text"
LOOP = {
    **{"num_hidden_layers": 6, "layer_types": None, "n_layers_per_attn_res_block": 2},
    **{"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 3},
}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 1024, "ngram_vocab_size_base": 4000}
NGRAMS |= {"eos_token_id": 2, "number_of_conv_states": 3}
SETTINGS = {LOOPED: LOOP, "qwen4_exp_text": NGRAMS}
# The endings of the classes that are fused.
NATIVE_PARTS = {
    "qwen4_exp_text": {"DecoderLayer", "GatedDeltaNet", "GatedResidual", "SparseMoeBlock"},
    "deepseek_v4": {"HyperConnection", "SparseMoeBlock", "Experts", "MLP"},
    LOOPED: {"SparseMoeBlock"},
}


@pytest.mark.parametrize("family", NATIVE_PARTS)
def test_experts_and_known_mixers_are_fused_between_the_rest(family):
    ordinary = tt.quantize(build(family, **SETTINGS.get(family, {})), "int8")
    fused, ids, steps = tt.optimize(copy.deepcopy(ordinary)), tokens(2, 20), [18, 1, 1]
    exact = in_steps(tt.materialize(copy.deepcopy(ordinary)), ids, steps)
    errors = [median_error(in_steps(model, ids, steps), exact) for model in (fused, ordinary)]
    assert errors[0] <= 1.25 * errors[1]
    names = {type(part).__name__ for part in fused.modules() if isinstance(part, Fused)}
    assert all(any(name.endswith(end) for name in names) for end in NATIVE_PARTS[family]), names
    assert note(fused)["ordinary_calls"] == {}


def test_looped_blocks_get_the_memory_first(tmp_path):
    model = tt.quantize(build(LOOPED, **LOOP), "int8")
    tt.offload(model, ram="64MiB", offload_folder=tmp_path)
    blocks = [[*filter(None, map(weight_of, b.self_attn.parameters()))] for b in model.model.layers]
    items = [weight.blob.item for block in blocks for weight in block]
    looped = [index in (2, 3) for index, block in enumerate(blocks) for _ in block]
    room = TierBytes(0, sum(item.nbytes for item in itertools.compress(items, looped)))
    tiers = tt.Smart()._place(items, [[0, item.nbytes] for item in items], room, {})
    assert any(looped) and [each == [Tier.RAM] for each in tiers] == looped


def test_an_ngram_table_is_read_by_rows(tmp_path):
    model, ids = tt.quantize(build("qwen4_exp_text", **NGRAMS), "int8"), tokens(1, 4)
    expected = model(ids).logits
    table = model.model.layers[0].ple.ple_embedding.ngram_embedding.weight
    table_bytes = weight_of(table).layout.nbytes
    tt.offload(model, ram="64MiB", policy=tt.OffloadToDisk(0), offload_folder=tmp_path)
    assert torch.equal(model(ids).logits, expected)
    before = tt.report(model).bytes_read
    model.model.layers[0].ple.ple_embedding(ids[:, :1], None)
    assert 0 < tt.report(model).bytes_read - before < table_bytes / 20
