"""Calibration through `from_pretrained` and the other ways in."""

import json

import pytest
import torch
import transformers
from quality_subjects import IDS, divergence, original, save_tiny, text, weights
from tiny_models import ARCHITECTURES, build_tiny
from twins import relative_error, run_python

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.integrations.huggingface.calibrate import self_sample
from torch_tiers.loading import corpus
from torch_tiers.loading.corpus import Corpus
from torch_tiers.quality import calibration
from torch_tiers.storage import list_entries

SEEN = torch.randint(3, 150, (6, 128), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def runs(monkeypatch):
    """Counts calibrations, and keeps them short."""
    calls, calibrate = [], calibration.calibrate
    monkeypatch.setattr(corpus, "TOKENS", 1024)
    monkeypatch.setattr(
        calibration, "calibrate", lambda *a, **k: calls.append(1) or calibrate(*a, **k)
    )
    return calls


def load(folder, **options):
    return tt.from_pretrained(folder, **{"format": "q4", "context": 64, **options})


@pytest.mark.parametrize(
    ("data", "used"),
    [
        (True, "1,024 tokens that the model wrote"),
        (text(3000), "512 tokens, and 512 tokens that the model wrote"),
        (SEEN, "768 tokens"),
    ],
    ids=["self", "text", "tokens"],
)
def test_calibration_lowers_the_divergence_in_the_same_bytes(folder, data, used, runs):
    ours, plain = load(folder, calibration=data), load(folder)
    assert divergence(ours, folder) < 0.7 * divergence(plain, folder)
    assert tt.report(ours).weight_bytes == tt.report(plain).weight_bytes
    note = tt.report(ours).notes["calibration"]
    assert note["weights"] == 14 and note["data"] == used


def test_it_runs_once_for_the_same_data_and_formats(folder, runs):
    first = load(folder, calibration=SEEN)
    assert torch.equal(weights(load(folder, calibration=SEEN.tolist())), weights(first))
    load(folder, calibration=SEEN, dtype=torch.bfloat16)
    assert len(runs) == 1
    assert not torch.equal(weights(load(folder, calibration=SEEN[1:])), weights(first))
    assert not torch.equal(weights(load(folder)), weights(first))
    assert len(runs) == 2


def test_a_mix_is_measured_and_rounded_in_one_run_and_another_size_gives_its_own_bits(
    folder, runs, tmp_path
):
    options = {"format": "auto", "calibration": SEEN}
    first = load(folder, bits=5, **options)
    assert torch.equal(weights(load(folder, bits=5, **options)), weights(first)) and len(runs) == 1
    later, direct = (load(folder, bits=4, offload_folder=x, **options) for x in (None, tmp_path))
    assert torch.equal(weights(later), weights(direct)) and len(runs) == 3


def test_a_damaged_calibration_is_made_again(folder, runs, own_cache):
    expected = weights(load(folder, calibration=SEEN))
    (path,) = (entry.path for entry in list_entries(own_cache) if "calibrated" in entry.format)
    path.write_bytes(path.read_bytes()[:-100])
    assert torch.equal(weights(load(folder, calibration=SEEN)), expected) and len(runs) == 2


def test_the_least_budget_is_named_and_gives_the_same_bits(folder, runs, tmp_path):
    with pytest.raises(tt.BudgetError, match=r"too small to calibrate.*at least \d+ MiB") as caught:
        load(folder, calibration=True, ram="50MiB")
    assert tt.plan(folder, format="q4", context=64, calibration=True, ram="50MiB").problem == str(
        caught.value
    )
    tight = load(
        folder, calibration=True, ram=caught.value.needed_bytes, policy=tt.OffloadToDisk(0)
    )
    roomy = load(folder, calibration=True, offload_folder=tmp_path)
    assert torch.equal(weights(tight), weights(roomy)) and len(runs) == 2
    assert torch.equal(weights(load(folder, calibration=True, ram="50MiB")), weights(roomy))


def test_the_least_disk_is_named_and_will_do(tmp_path):
    folder = save_tiny(tmp_path / "model", hidden_size=256, intermediate_size=512)
    with pytest.raises(tt.BudgetError, match=r"disk=.*too small to calibrate") as caught:
        load(folder, calibration=SEEN, disk="1MiB", policy=tt.OffloadToDisk(0))
    tight = load(
        folder, calibration=SEEN, disk=caught.value.needed_bytes, policy=tt.OffloadToDisk(0)
    )
    assert torch.equal(
        weights(tight), weights(load(folder, calibration=SEEN, offload_folder=tmp_path))
    )


def test_the_sample_does_not_depend_on_the_batch_or_on_generation_settings(folder, runs):
    model = load(folder, format="int8", optimize=False)

    def sample(batch):
        examples = self_sample.write_sample(model, 1024, batch, False)
        return torch.cat([example["input_ids"][0] for example in examples])

    rows = sample(8)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    assert torch.equal(sample(3), rows)
    assert rows.numel() == 1024 and len(rows.unique()) > 100
    assert model.generation_config.top_k == 1


def test_every_way_in_gives_the_same_weights(folder, runs, tmp_path, capsys):
    file = tmp_path / "sample.txt"
    file.write_text(text(900), encoding="utf-16")
    loaded = load(folder, calibration=file)
    config = tt.TiersConfig("q4", calibration=[text(900)], context=64, offload_folder=tmp_path)
    through = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    assert json.loads(through.config.to_json_string())["quantization_config"]["format"] == "q4"
    flags = ["--format", "q4", "--calibration", str(file)]
    assert main(["convert", str(folder), str(tmp_path / "packed"), *flags]) == 0
    tt.save(loaded, tmp_path / "saved")
    for model in (through, load(tmp_path / "packed"), load(tmp_path / "saved", format="auto")):
        assert torch.equal(weights(model), weights(loaded))
        assert tt.report(model).notes["calibration"] == tt.report(loaded).notes["calibration"]


def test_a_live_model_gets_the_same_weights_from_the_same_tokens(folder):
    live, loaded = tt.quantize(original(folder), calibration=SEEN), load(folder, calibration=SEEN)
    assert torch.equal(weights(live), weights(loaded))
    assert tt.report(live).notes["calibration"] == tt.report(loaded).notes["calibration"]


@pytest.mark.parametrize("data", [True, text(900)], ids=["self", "text"])
def test_a_live_model_writes_its_own_sample(folder, data, runs):
    ours, plain = (tt.quantize(original(folder), calibration=x) for x in (data, None))
    assert tt.report(ours).notes["calibration"]["data"].endswith("that the model wrote")
    assert divergence(ours, folder) < 0.7 * divergence(plain, folder)


@pytest.mark.parametrize("data", ["w7", [7]], ids=["text", "tokens"])
def test_a_single_word_does_little_harm(folder, data, runs):
    ours, plain = load(folder, calibration=data), load(folder)
    assert divergence(ours, folder) < 1.25 * divergence(plain, folder)


def test_a_model_that_cannot_write_is_calibrated_on_the_text_alone(folder, runs):
    body = load(folder, calibration=text(3000), model_class=transformers.AutoModel)
    assert tt.report(body).notes["calibration"]["data"] == "1,024 tokens"


def test_tokens_come_in_any_form_and_padding_is_dropped():
    rows = [[5, 6, 7], [8, 9]]
    padded = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    forms = (
        [torch.tensor(row, dtype=torch.int32) for row in rows],
        ({"input_ids": row} for row in rows),
        transformers.BatchEncoding(padded, tensor_type="pt"),
        transformers.BatchEncoding(padded, tensor_type="np"),
    )
    assert {Corpus.of(form).identity for form in forms} == {Corpus.of(rows).identity}
    assert len({Corpus.of(x).identity for x in (rows, [[5, 6], [7, 8, 9]], "a", True)}) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": []}, "holds no text"),
        ({"calibration": " \n"}, "holds no text"),
        ({"calibration": 3.5}, "takes texts"),
        ({"calibration": [[1, 999]]}, "Token 999"),
        ({"calibration": True, "format": None}, "is for q2_k"),
        ({"calibration": True, "model_class": transformers.AutoModel}, "continues a text"),
    ],
)
def test_bad_calibration_is_refused(folder, options, words, own_cache):
    with pytest.raises(tt.TiersError, match=words):
        load(folder, **options)
    assert not list_entries(own_cache)


def test_texts_need_a_tokenizer_and_a_packed_folder_its_original(tmp_path):
    build_tiny("llama")[0].save_pretrained(tmp_path / "bare")
    with pytest.raises(tt.TiersError, match=r"tokenizer.*pass token ids"):
        load(tmp_path / "bare", calibration="some text")
    tt.save(load(tmp_path / "bare"), tmp_path / "packed")
    with pytest.raises(tt.FormatError, match="Calibrate the original"):
        load(tmp_path / "packed", calibration=IDS)


def test_progress_is_shown_when_asked(folder, runs, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    load(folder, calibration=True, progress=True)
    shown = capsys.readouterr().err
    assert all(f"Calibrating: {stage}" in shown for stage in ("writing", "measuring", "rounding"))


QUICK = ("gpt2", "mixtral", "bert", "t5", "vit")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]
)
def test_any_architecture_is_calibrated_on_its_inputs(name, tmp_path):
    plain, inputs = build_tiny(name)
    plain.save_pretrained(tmp_path)
    ours, rounded = (load(tmp_path, calibration=data) for data in ([inputs] * 12, None))
    formats = tt.report(rounded).formats
    assert tt.report(ours).formats == formats
    note = tt.report(ours).notes["calibration"]
    if name in QUICK:
        assert note["weights"] >= list(formats.values()).count("q4") - 3
    with torch.no_grad():
        expected, *outputs = (model(**inputs)[0] for model in (plain, ours, rounded))
    errors = [relative_error(output, expected) for output in outputs]
    if name not in QUICK and any("router" in key for key, _ in plain.named_parameters()):
        # One near tie that sends a token to another expert outweighs the rounding of all others.
        errors = [(output - expected).norm(dim=-1).median() for output in outputs]
    assert errors[0] <= (0.9 if name in QUICK else 1.1) * errors[1]


@pytest.mark.slow
def test_a_real_model_is_calibrated_and_evaluated_within_the_least_budget():
    code = """
        import warnings, torch_tiers as tt, transformers
        from torch_tiers import hardware
        from torch_tiers.integrations.huggingface import evaluate, export
        warnings.simplefilter("error", tt.TiersWarning)
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        options = {"format": "q4", "calibration": True, "context": 256}
        ram = int(tt.plan(name, ram="2MiB", **options).problem.split("least ")[1].split()[0]) << 20
        before = hardware.resident_bytes()
        hardware.restart_peak()
        text = __import__("pydoc_data.topics").topics.topics["types"]
        ours = tt.evaluate(name, text, tokens=1024, ram=ram, **options)
        print((hardware.peak_resident_bytes() - before) / ram)
        print(ours.kl / tt.evaluate(name, text, tokens=1024, format="q4").kl)
    """
    share_of_budget, share_of_plain = map(float, run_python(code, timeout=1800).split())
    assert share_of_budget <= 1 and share_of_plain < 0.65
