"""Tools that take a path open a packed folder, once `TiersConfig` is imported."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import build_tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers import auto
from twins import relative_error, values

import torch_tiers as tt
from torch_tiers import TiersConfig
from torch_tiers.storage import list_entries

SAMPLES = Path(__file__).parents[2] / "samples"
IDS = torch.arange(3, 15)[None]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TEXT = "w3 w4 w5 w6"


def save_tiny(folder, kind="llama", **changes):
    model = build_tiny(kind, **WIDE | changes)[0]
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "w0", "pad_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


@pytest.fixture
def floats(tmp_path):
    return save_tiny(tmp_path / "floats")


@pytest.fixture
def packed(floats, tmp_path, own_cache):
    tt.save(load(floats, format="q4"), tmp_path / "packed")
    shutil.rmtree(own_cache)
    own_cache.mkdir()
    return tmp_path / "packed"


def load(folder, **options):
    return tt.from_pretrained(folder, context=32, **options)


def streaming():
    return TiersConfig(ram="1GiB", policy=tt.OffloadToDisk(0), context=32)


def first_output(model):
    with torch.no_grad():
        return model(IDS)[0]


def test_a_packed_folder_opens_by_its_path_without_a_conversion(packed, own_cache):
    model, ours = AutoModelForCausalLM.from_pretrained(packed), load(packed)
    assert torch.equal(first_output(model), first_output(ours))
    assert tt.report(model).formats == tt.report(ours).formats
    body = AutoModel.from_pretrained(packed, device_map={"": "cpu"})
    assert torch.equal(first_output(body), first_output(ours.model))
    assert not list_entries(own_cache)


@pytest.mark.filterwarnings("error:You passed `quantization_config`")
def test_the_callers_budget_streams_a_packed_folder_from_its_own_file(packed, own_cache):
    config = streaming()
    model = AutoModelForCausalLM.from_pretrained(packed, quantization_config=config)
    assert torch.equal(first_output(model), first_output(load(packed)))
    report = tt.report(model)
    assert report.ram_budget_bytes == 2**30
    assert report.bytes_read > report.weight_bytes // 2 and not report.bytes_written
    assert not list_entries(own_cache)
    assert vars(config) == vars(streaming())
    with pytest.raises(tt.BudgetError, match="too small"):
        AutoModelForCausalLM.from_pretrained(packed, quantization_config=TiersConfig(ram="8MiB"))


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("v[0-9]")), ids=lambda path: path.name)
def test_the_sample_of_each_version_opens_by_its_path(folder):
    config = TiersConfig(context=8)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config
    )
    found = {name: values(parameter).detach() for name, parameter in model.named_parameters()}
    expected = load_file(folder / "values.safetensors")
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-6)


def test_without_the_import_the_refusal_gives_the_line(packed, monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "torch_tiers")
    with pytest.raises(ValueError, match="from torch_tiers import TiersConfig"):
        AutoModelForCausalLM.from_pretrained(packed)


def test_a_pipeline_writes_the_same_text(packed):
    options = {"model_kwargs": {"quantization_config": streaming()}}
    write = transformers.pipeline("text-generation", str(packed), **options)
    (answer,) = write(TEXT, max_new_tokens=4, do_sample=False, return_tensors=True)
    expected = load(packed).generate(IDS[:, :4], max_new_tokens=4, do_sample=False)
    assert answer["generated_token_ids"] == expected[0].tolist()
    assert tt.report(write.model).bytes_read


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
def test_both_loaders_use_one_entry_of_the_cache(floats, own_cache, dtype):
    config = TiersConfig("q4", context=32)
    model = AutoModelForCausalLM.from_pretrained(floats, dtype=dtype, quantization_config=config)
    ours = load(floats, format="q4", dtype=dtype)
    assert [tt.report(m).notes["cache"]["written"] for m in (model, ours)] == [True, False]
    assert torch.equal(first_output(model), first_output(ours))


def test_a_state_dict_is_converted_and_not_cached(floats, own_cache):
    plain = AutoModelForCausalLM.from_pretrained(floats)
    model = type(plain).from_pretrained(
        None,
        config=plain.config,
        state_dict=plain.state_dict(),
        quantization_config=TiersConfig("q4", context=32),
    )
    assert not list_entries(own_cache)
    assert torch.equal(first_output(model), first_output(load(floats, format="q4")))


def test_a_key_mapping_is_followed_and_has_its_own_entry(floats):
    stored = load_file(floats / "model.safetensors")
    renamed = {
        k.replace("gate_proj", "one").replace("up_proj", "two"): v for k, v in stored.items()
    }
    save_file({k: v.clone() for k, v in renamed.items()}, floats / "model.v2.safetensors")
    config = TiersConfig("fp32", context=32)
    for first, second in ("gate_proj", "up_proj"), ("up_proj", "gate_proj"):
        options = {"variant": "v2", "key_mapping": {"one": first, "two": second}}
        model = AutoModelForCausalLM.from_pretrained(floats, quantization_config=config, **options)
        expected = first_output(AutoModelForCausalLM.from_pretrained(floats, **options))
        assert relative_error(first_output(model), expected) < 1e-5


def test_a_new_head_over_a_packed_folder_is_named_and_trains(packed, caplog):
    model, info = transformers.AutoModelForSequenceClassification.from_pretrained(
        packed, output_loading_info=True
    )
    assert set(info["missing_keys"]) == {"score.weight"} and "score.weight" in caplog.text
    assert type(model.score.weight) is torch.nn.Parameter and model.score.weight.requires_grad


@pytest.mark.slow
def test_lm_eval_scores_a_packed_folder(packed, own_cache):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    scorer = HFLM(pretrained=str(packed), device="cpu")
    request = Instance("loglikelihood", {}, ("w3 w4 w5", " w6"), 0)
    ((found, _),) = scorer.loglikelihood([request])
    with torch.no_grad():
        expected = load(packed)(IDS[:, :3]).logits[0, -1].log_softmax(-1)[6]
    assert found == pytest.approx(expected.item(), abs=1e-4)
    assert tt.report(scorer.model).format == "q4" and not list_entries(own_cache)


@pytest.mark.slow
def test_sentence_transformers_keeps_its_pooling_through_a_packed_folder(tmp_path):
    from sentence_transformers import SentenceTransformer

    plain = SentenceTransformer(str(save_tiny(tmp_path / "bert", "bert")), device="cpu")
    plain[1] = type(plain[1])(WIDE["hidden_size"], pooling_mode="cls")
    plain.save(str(tmp_path / "floats"))
    tt.save(load(tmp_path / "floats", format="int8"), tmp_path / "packed")
    options = {"device": "cpu", "model_kwargs": {"quantization_config": streaming()}}
    encoder = SentenceTransformer(str(tmp_path / "packed"), **options)
    found, expected = (each.encode([TEXT], convert_to_tensor=True) for each in (encoder, plain))
    assert relative_error(found, expected) < 0.02
    assert tt.report(encoder).bytes_read and tt.report(encoder).format == "int8"
