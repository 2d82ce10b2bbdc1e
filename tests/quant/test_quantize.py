import json

import pytest
import torch
from torch import nn
from twins import mlp, relative_error, to_disk

import torch_tiers as tt

BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8.5, "q4": 4.5, "q4_min": 5}


@pytest.mark.parametrize("format", BITS)
def test_a_tensor_tells_its_size_and_error(format):
    original = torch.randn(64, 256)
    packed = tt.quantize(original, format)
    assert isinstance(packed, tt.QuantizedTensor) and packed.format == format
    assert (packed.shape, packed.dtype) == (original.shape, original.dtype)
    assert packed.nbytes == original.numel() * BITS[format] / 8
    assert packed.error(original) == pytest.approx(relative_error(packed.dequantize(), original))
    assert packed.error(original) < {"int8": 0.006, "q4": 0.09, "q4_min": 0.08}.get(format, 0.003)


@pytest.mark.parametrize("shape", [(), (1,), (1000,), (3, 5), (2, 3, 40), (8, 4, 3, 3)])
def test_a_tensor_of_any_shape_round_trips(shape):
    original = torch.randn(shape)
    assert relative_error(tt.quantize(original, "int8").dequantize(), original) < 0.01


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("format", ["int8", "q4", "q4_min", "fp16"])
def test_a_weight_that_the_format_cannot_hold_is_named_and_nothing_changes(bad, format):
    net = mlp()
    net[4].weight.data[3, 3] = bad
    before = list(net.parameters())
    with pytest.raises(tt.FormatError, match=r"4\.weight"):
        tt.quantize(net, format)
    assert all(
        a is b and type(a) is nn.Parameter for a, b in zip(net.parameters(), before, strict=True)
    )


def test_large_and_nan_activations_behave_as_in_torch():
    layer = tt.quantize(nn.Linear(64, 64).bfloat16(), "int8")
    x = torch.randn(2, 64).bfloat16() * 1e6
    expected = nn.functional.linear(x, layer.weight.dequantize(), layer.bias)
    assert relative_error(layer(x), expected) < 0.02
    x[0, 5] = float("nan")
    assert layer(x)[0].isnan().all() and layer(x)[1].isfinite().all()


def named_net():
    return nn.ModuleDict({"body": mlp(), "head": nn.Linear(128, 64), "tiny": nn.Linear(4, 4)})


@pytest.mark.parametrize(
    "skip",
    ["head", ["head.weight"], ["he*"], lambda name: "head" in name, lambda _, p: len(p) == 64],
)
def test_skip_takes_names_globs_and_predicates(skip):
    net = tt.quantize(named_net(), "q4", skip=skip)
    assert type(net["head"].weight) is nn.Parameter
    assert isinstance(net["body"][0].weight, tt.QuantizedTensor)
    assert tt.report(net).skipped["head.weight"] == "named in skip"


@pytest.mark.parametrize("skip", [["head", "haed"], lambda name: False])
def test_a_skip_that_matches_nothing_is_an_error(skip):
    net = named_net()
    with pytest.raises(tt.FormatError, match="matches no parameter"):
        tt.quantize(net, "q4", skip=skip)
    assert not tt.report(net).formats


def test_formats_can_be_set_by_name():
    net = tt.quantize(named_net(), {"body.2": "int8", "*": "q4"})
    assert list(tt.report(net).formats.values()) == ["q4", "int8", "q4", "q4"]
    with pytest.raises(tt.FormatError, match="'tail' matches no parameter"):
        tt.quantize(net, {"tail": "int8"})


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(tt.FormatError, match=r"'int4' is not a format.*q4_min"):
        tt.quantize(mlp(), "int4")


def test_the_report_shows_sizes_skips_and_the_worst_errors():
    net = named_net()
    net["body"][2].weight.data[:, ::32] *= 12
    original_bytes = sum(p.nbytes for p in net.parameters())
    report = tt.report(to_disk(tt.quantize(net, "q4")))
    packed = 3 * 128 * 128 + 64 * 128
    assert report.original_bytes == original_bytes
    assert report.disk_bytes == packed * 4.5 / 8
    assert report.weight_bytes == report.disk_bytes + report.ram_bytes
    assert report.ram_bytes == original_bytes - 4 * packed
    assert next(iter(report.errors)) == "body.2.weight"
    assert "tiny.weight: too small" in str(report) and "body.2.weight" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["bytes_read"] == 0


def test_a_failed_offload_changes_nothing(tmp_path):
    net = mlp(width=1024)
    (tmp_path / "file").touch()
    failures = [
        (tt.StorageError, {"ram": "4MiB", "offload_folder": tmp_path / "file" / "below"}),
        (tt.BudgetError, {"ram": "4MiB", "disk": "2MiB"}),
        (tt.BudgetError, {"ram": "100KiB"}),
        (tt.BudgetError, {"ram": "1,5GB"}),
        (tt.TiersError, {"policy": "smart"}),
        (tt.TiersError, {"example": torch.randn(3)}),
    ]
    for error, options in failures:
        with pytest.raises(error):
            tt.offload(net, **options)
        assert all(type(p) is nn.Parameter for p in net.parameters()) and not net._forward_hooks


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_without_one_is_a_clear_error():
    with pytest.raises(tt.BudgetError, match='gpu="6GiB" asks for a GPU'):
        tt.offload(mlp(), gpu="6GiB")
    assert tt.report(tt.offload(mlp(), gpu=0)).gpu_bytes == 0


def test_optimize_keeps_a_module_that_views_its_feature_maps_working():
    class Flattens(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    x = torch.randn(2, 4, 8, 8)
    for net, changes in ((nn.Conv2d(4, 8, 3), True), (Flattens(4, 8, 3), False)):
        expected = net(x)
        tt.optimize(net)
        assert not net.training and net.weight.is_contiguous() != changes
        torch.testing.assert_close(net(x), expected)
        assert tt.materialize(net).weight.is_contiguous()
