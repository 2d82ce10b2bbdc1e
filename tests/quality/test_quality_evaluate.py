"""`evaluate` and `torch-tiers eval`."""

import json

import numpy as np
import pytest
import torch
from quality_subjects import IDS, WORDS, divergence, original, save_tiny, text
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.storage import list_entries

TEXT = " ".join(WORDS[index] for index in IDS.flatten())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def evaluate(source, data=TEXT, **options):
    return tt.evaluate(source, data, **{"format": "q4", "context": 64, **options})


@torch.no_grad()
def test_the_figures_are_those_that_plain_torch_gives(folder, own_cache):
    quality = evaluate(folder)
    assert [entry.format for entry in list_entries(own_cache)] == ["q4"]
    models = tt.from_pretrained(folder, format="q4"), original(folder)
    ours, theirs = (model(IDS, labels=IDS) for model in models)
    assert quality.kl == pytest.approx(divergence(models[0], folder), rel=0.01)
    agreed = (ours.logits.argmax(-1) == theirs.logits.argmax(-1)).float().mean()
    assert quality.top1 == pytest.approx(float(agreed), abs=0.01)
    assert quality.perplexity == pytest.approx(float(ours.loss.exp()), rel=1e-4)
    assert quality.original_perplexity == pytest.approx(float(theirs.loss.exp()), rel=1e-4)
    assert (quality.tokens, quality.weight_bytes) == (256, tt.report(models[0]).weight_bytes)


def test_wider_formats_lose_less_and_the_original_nothing(folder):
    q4, int8, same = (
        evaluate(folder, format=format, skip=["embed_tokens", "lm_head"])
        for format in ("q4", "int8", None)
    )
    assert q4.kl > 10 * int8.kl > 1e-9 > same.kl and same.top1 == 1


def test_streaming_and_a_cap_on_the_disk_change_nothing(folder):
    long = text(6000)
    with pytest.raises(tt.BudgetError, match=r"too small to evaluate") as caught:
        evaluate(folder, long, disk=0)
    tight = evaluate(folder, long, disk=caught.value.needed_bytes, policy=tt.OffloadToDisk(0))
    roomy = evaluate(folder, long)
    assert tight.tokens == roomy.tokens == 6000
    assert (tight.kl, tight.perplexity) == pytest.approx((roomy.kl, roomy.perplexity), rel=1e-3)


def test_only_the_start_of_a_long_text_is_used_and_the_table_says_so(folder):
    part, whole = evaluate(folder, f"{TEXT} {text(50_000)}", tokens=256), evaluate(folder, IDS)
    assert part.kl == whole.kl
    assert "the first 256 tokens" in str(part) and "all 256 tokens" in str(whole)


def test_numpy_arrays_of_texts_and_of_ids_are_taken(folder):
    texts, ids = (evaluate(folder, np.array(data)) for data in ([TEXT], IDS.tolist()))
    assert texts.kl == ids.kl > 0


def test_a_packed_folder_is_compared_with_its_source(tmp_path):
    source = save_tiny(tmp_path / "source")
    tt.save(tt.from_pretrained(source, format="q4"), tmp_path / "packed")
    expected = evaluate(source)
    assert evaluate(tmp_path / "packed", format="auto") == expected
    source.rename(tmp_path / "moved")
    with pytest.raises(tt.StorageError, match="original="):
        evaluate(tmp_path / "packed")
    assert evaluate(tmp_path / "packed", original=tmp_path / "moved") == expected


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ("", {}, "holds no text"),
        ("w5", {}, "nothing to predict"),
        (True, {}, "text is a string"),
        ("my texts/tset.txt", {}, "Cannot read .*tset.txt"),
        (TEXT, {"calibration": [__file__, "vaild.txt"]}, "Cannot read .*vaild.txt"),
        (TEXT, {"tokens": 0}, "tokens=0"),
        (TEXT, {"context": 0}, "context=0"),
        (TEXT, {"ram": "2MiB"}, "needs at least"),
    ],
    ids=range(8),
)
def test_bad_input_is_refused(folder, data, options, words):
    with pytest.raises(tt.TiersError, match=words):
        evaluate(folder, data, **options)


def test_only_a_model_that_continues_text_is_evaluated(tmp_path):
    build_tiny("bert")[0].save_pretrained(tmp_path)
    with pytest.raises(tt.TiersError, match="continues a text"):
        evaluate(tmp_path, IDS)


def test_the_command_prints_a_table_or_json(folder, tmp_path, capsys):
    file = tmp_path / "test.txt"
    file.write_text(TEXT, encoding="utf-8-sig")
    command = ["eval", str(folder), "--text", str(file), "--context", "64", "--bits", "6"]
    assert main([*command, "--json", "--tokens", "all", "--calibration", str(file)]) == 0
    expected = evaluate(folder, file, format="auto", bits=6, calibration=TEXT)
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected.to_dict())
    assert main(command) == 0
    assert "KL divergence" in capsys.readouterr().out
    file.write_text("")
    assert main(command) == 1
    assert capsys.readouterr().err == f"torch-tiers: error: {file} is empty.\n"
