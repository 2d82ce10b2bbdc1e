"""`format="auto"` and `bits`."""

import dataclasses
import re
from itertools import pairwise

import pytest
import torch
import transformers
from quality_subjects import IDS, divergence, original, save_tiny, weights
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.units import MiB
from torch_tiers.integrations.huggingface.loader import LoadRequest
from torch_tiers.loading import loader
from torch_tiers.loading.options import LoadOptions
from torch_tiers.quant.codecs import FORMATS


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("small"), hidden_size=128, num_hidden_layers=4)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6}
    return save_tiny(tmp_path_factory.mktemp("large"), **sizes)


def load(folder, **options):
    return tt.from_pretrained(folder, **{"context": 64, "progress": False, **options})


def plan(folder, **options):
    return tt.plan(folder, context=64, **options)


def mean_bits(model):
    return 8 * tt.report(model).weight_bytes / sum(x.numel() for x in model.parameters())


@pytest.fixture(scope="module")
def edges(large):
    """The least budgets in which 4.25 bits and int8 stay in memory."""

    def least(**options):
        start = plan(large, ram="1GiB", **options)
        budgets = range(start.least_ram_bytes + start.weight_bytes - 2 * MiB, 1 << 30, MiB)
        return next(n for n in budgets if not plan(large, ram=n, **options).end_disk_bytes)

    return least(bits=4.26), least(format="int8")


def test_auto_fills_a_budget_and_streams_only_when_four_bits_do_not_fit(large, edges):
    low, high = edges
    budgets = [low + (high - low) * i // 4 for i in range(5)]
    plans = [plan(large, ram=ram) for ram in budgets]
    assert all(p.fits and not p.end_disk_bytes for p in plans)
    assert all(a.weight_bytes < b.weight_bytes for a, b in pairwise(plans))
    assert [p.format for p in plans[1:3]] == ["mixed"] * 2 and plans[-1].format == "int8"
    below, above = plan(large, ram=low - 2 * MiB), plan(large, ram="4GiB")
    assert (below.format, above.format) == ("iq4_xs", "int8") and below.end_disk_bytes


def test_a_plan_that_streams_says_which_bits_would_fit(large, edges):
    ram = edges[0] - 2 * MiB
    bits = float(re.search(r"ask for ([\d.]+) bits to fit", plan(large, ram=ram).chosen)[1])
    assert 2.6 < bits < 4.25 and not plan(large, ram=ram, bits=bits).end_disk_bytes
    assert plan(large, ram=ram, bits=bits + 0.1).end_disk_bytes
    assert "with any bits" in plan(large, ram=edges[0] - 6 * MiB).chosen


def test_the_choice_is_planned_reported_and_stored(large, edges, tmp_path, capsys):
    ram = sum(edges) // 2
    planned, model = plan(large, ram=ram), load(large, ram=ram, progress=None)
    told = tt.report(model)
    assert "a mix of weights" in planned.chosen and planned.chosen in capsys.readouterr().err
    assert planned.chosen in str(planned) and planned.chosen in str(told)
    assert (told.formats, told.disk_bytes) == (planned.formats, 0)
    again = tt.report(load(tt.save(model, tmp_path) and tmp_path, ram="4GiB"))
    assert (again.formats, again.notes["chosen"]) == (told.formats, planned.chosen)


@pytest.mark.parametrize("start", [0.6, 1.0, 1.9])
@pytest.mark.slow
def test_the_choice_holds_while_free_memory_moves(large, edges, monkeypatch, start):
    memory = hardware.read_memory()

    def formats(budget_bytes, way=plan):
        free = dataclasses.replace(memory, available_bytes=int(budget_bytes / 0.9))
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "read_memory", lambda *_: free)
            result = way(large)
        return (result if way is plan else tt.report(result)).formats

    ram = (edges[0] + start * (edges[1] - edges[0])) / 0.9
    first = formats(ram, load)
    assert all(formats(ram * share) == first for share in (0.93, 0.97, 1.03, 1.1))
    assert formats(ram * 1.05, load) == formats(ram * 0.95, load) == first
    assert set(formats(ram * 2).values()) == {"int8"}
    assert formats(edges[0] - MiB) == plan(large, ram=edges[0] - MiB).formats


def test_a_small_model_is_not_mixed(small):
    least = plan(small, format="q4").least_ram_bytes
    assert {plan(small, ram=least + n * MiB // 2).format for n in range(16)} == {"iq4_xs", "int8"}


@pytest.mark.parametrize("calibration", [None, IDS.flip(1)], ids=["plain", "calibrated"])
def test_divergence_falls_as_bits_rise(small, calibration):
    sizes = [3, 3.5, 4, 4.75, 6.5]
    models = [load(small, bits=bits, calibration=calibration) for bits in sizes]
    assert all(bits - 0.15 < mean_bits(m) <= bits for bits, m in zip(sizes, models, strict=True))
    assert all(a > b for a, b in pairwise(divergence(model, small) for model in models))
    assert plan(small, bits=4, calibration=calibration).formats == tt.report(models[2]).formats


def test_calibration_finds_the_weight_that_matters(tmp_path):
    model = original(save_tiny(tmp_path, hidden_size=128, num_hidden_layers=4))
    model.model.layers[2].mlp.gate_proj.weight.data *= 30
    model.save_pretrained(tmp_path)
    measured, guessed = (load(tmp_path, bits=4, calibration=x) for x in (IDS.flip(1), None))
    name = "model.layers.2.mlp.gate_proj.weight"
    widths = [FORMATS[tt.report(m).formats[name]].bits for m in (measured, guessed)]
    assert widths[0] >= widths[1] + 2
    assert "measured" in tt.report(measured).notes["chosen"]


def test_bits_stop_at_int8_and_reach_down_to_q2_k_tables(small):
    assert tt.report(load(small, bits=16)).formats == tt.report(load(small, format="int8")).formats
    assert set(tt.report(load(small, bits=2.6)).formats.values()) == {"q2_k"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"bits": 3}, {"mxfp4"}), ({"format": "q4_k"}, {"q4_min", "int8"})],
)
def test_only_formats_that_a_file_allows_are_chosen(small, options, expected):
    def allows(name, layout):
        return layout.cols % layout.format.grid.span == 0 and "layers.0.mlp.up" not in name

    options = dataclasses.replace(LoadOptions.of(context=64, **options), allows=allows)
    formats = loader.preview(LoadRequest.open(small, options, options.limits.resolve())).formats
    assert formats.pop("model.layers.0.mlp.up_proj.weight") == "fp32"
    assert set(formats.values()) == expected


def test_where_int8_fits_calibration_is_left_out_and_the_report_says_so(small):
    told = tt.report(load(small, calibration=True, ram="1GiB"))
    assert told.format == "int8" and "not used" in told.notes["calibration"]["data"]


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_routers_stay_float_unless_they_are_named(name):
    model = build_tiny(name, num_local_experts=16)[0]
    routers = [n for n, weight in model.named_parameters() if weight.shape == (16, 64)]
    told = tt.report(tt.quantize(model, {routers[0]: "int8", "*": "q4"}))
    assert told.formats[routers[0]] == "int8"
    assert [n for n, why in told.skipped.items() if why == "routes to experts"] == routers[1:] != []


def test_bits_work_through_tiers_config(small):
    config = tt.TiersConfig(bits=6, context=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(small, quantization_config=config)
    assert torch.equal(weights(model), weights(load(small, bits=6)))


@pytest.mark.parametrize(
    "options", [{"bits": 2}, {"bits": "6"}, {"bits": float("nan")}, {"bits": 6, "format": "q4"}]
)
def test_bad_bits_are_refused(small, options):
    with pytest.raises(tt.FormatError, match="bits="):
        load(small, **options)
