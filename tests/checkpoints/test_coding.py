import pytest
import torch

from torch_tiers.checkpoints.coding import describe
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.quant.codecs import FORMATS


def decoded(rows=32, cols=64, kind="FP8", format="int8"):
    return LazyTensor.of(torch.randn(rows, cols)).coded(kind, FORMATS[format])


def test_a_decoded_weight_keeps_its_format_through_what_loading_does():
    pairs = [torch.cat([decoded(format="q4_min"), decoded(format="q4_min")]) for _ in range(3)]
    stack = torch.stack(pairs).to(torch.bfloat16)
    assert (stack.coding.format.name, stack.coding.dim) == ("q4_min", 2)
    assert stack[1].t().coding.layout((64, 64)).transposed
    assert LazyTensor.of(torch.ones(32, 64)).t().coding is None


@pytest.mark.parametrize("other", [decoded(format="q4"), torch.ones(32, 64)])
def test_parts_in_different_formats_are_joined_in_int8(other):
    assert torch.cat([decoded(format="q4_min"), other]).coding.format.name == "int8"


def test_the_plan_is_told_which_weights_are_rounded():
    coding = decoded().coding
    text = describe([(coding, coding.layout((32, 64)))] * 2)
    assert text == "2 FP8 weights decoded and rounded to int8, as no format holds those exactly"
