"""A rounded cache costs a whole model the usual error, however large its keys and values are."""

import pytest
import torch
from decoders import error, floats, in_steps, note, tokens

import torch_tiers as tt

# Three times what fp16, ggml's Q8_0 and its Q4_0 lose of normal values.
MOST_ERROR = {"fp16": 3 * 2**-12, "int8": 3 * 0.0054, "q4": 3 * 0.086}


def one_feature(attention):
    attention.k_proj.bias[3] = 300


def slow_features(attention):
    attention.k_proj.bias.view(2, 2, 16)[..., 13:] = torch.randn(2, 2, 3) * 300
    attention.q_proj.bias.view(4, 2, 16)[..., 13:] = torch.randn(4, 2, 3) * 10


def all_features(attention):
    attention.k_proj.bias.normal_(0, 300)


def large_values(attention):
    for parameter in attention.v_proj.parameters():
        parameter *= 2.0**30
    attention.o_proj.weight /= 2.0**30


@pytest.mark.parametrize(
    "format", ["int8", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fp16", "q4"))]
)
@pytest.mark.parametrize("change", [one_feature, slow_features, all_features, large_values])
def test_every_path_has_the_usual_error_of_the_format(change, format, tmp_path, monkeypatch):
    def assert_usual():
        found = error(in_steps(model, ids, [90] + [1] * 10), expected)
        assert MOST_ERROR[format] / 100 < found < MOST_ERROR[format]

    plain, ids = floats("qwen2"), tokens(2, 100)
    # Scores of hundreds in a later layer would magnify the rounding of this one's values.
    change(plain.model.layers[0].self_attn)
    for block in plain.model.layers:
        block.mlp.down_proj.weight.zero_()  # So that packing it, for fusion's sake, rounds nothing.
    plain.save_pretrained(tmp_path)
    expected = plain(ids).logits
    model = tt.from_pretrained(tmp_path, format=None, kv_format=format, context=128)
    assert_usual()
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_TIERS_KERNEL", "reference")
        assert_usual()
    for block in model.model.layers:
        tt.quantize(block.mlp.down_proj, "int8")
    tt.optimize(model)
    assert_usual()
    assert (note(model)["fused_calls"], note(model)["ordinary_calls"]) == (22, {})
