"""A GGUF file wherever a model is taken: its values, its names, and what is refused."""

import json
import random
import shutil
import warnings

import gguf
import huggingface_hub
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf_subjects import (
    TEMPLATE,
    TEXTS,
    assert_holds_values_of,
    distance,
    exported,
    logits,
    rewritten,
    tiny_tokenizer,
    token_ids,
)
from jinja2.exceptions import SecurityError
from mock_hub import serving
from twins import run_python

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.integrations.huggingface.source.model_source import Source


def refusal(call, *arguments, **options):
    with pytest.raises(TiersError) as raised:
        call(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def hub(qwen, tmp_path, monkeypatch):
    (folder := tmp_path / "served" / "Q8_0").mkdir(parents=True)
    rewritten(qwen / "qwen3.gguf", folder / "m-Q8_0.gguf", type=Type.Q8_0, split_max_tensors=13)
    for name in ("m-Q4_K_M", "mmproj-Q4_K_M", "m-IQ4_0"):
        shutil.copy(qwen / "q4.gguf", folder.parent / f"{name}.gguf")
    with serving(folder.parent, tmp_path / "cache", monkeypatch) as server:
        server.downloaded = lambda: {x.name for x in (tmp_path / "cache").rglob("*.gguf")}
        yield server


@pytest.mark.parametrize("type", [Type.Q4_0, Type.Q5_1, Type.MXFP4], ids=lambda type: type.name)
def test_values_are_those_of_the_gguf_package_in_as_many_bytes(qwen, tmp_path, type):
    path = rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", type=type)
    model = tt.from_pretrained(path)
    assert_holds_values_of(model, path)
    file_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert tt.report(model).weight_bytes <= 1.05 * file_bytes
    assert tt.plan(path).original_bytes == tt.report(model).original_bytes == file_bytes


def test_every_way_to_name_a_local_file_finds_it(qwen, tmp_path):
    blob = shutil.copy(qwen / "q4.gguf", tmp_path / "sha256-0123")
    (alone := tmp_path / "alone").mkdir()
    only = shutil.copy(qwen / "q4.gguf", alone / "m-Q4_0.gguf")
    assert Source.open(blob).weight_files() == [blob]
    assert Source.open(qwen, gguf_file="q4.gguf").weight_files() == [qwen / "q4.gguf"]
    assert Source.open(alone).weight_files() == Source.open(f"{alone}:q4_0").weight_files()
    assert Source.open(alone).weight_files() == [only]
    assert Source.open(qwen / "qwen3").gguf is None
    assert "one of q4.gguf, qwen3.gguf" in refusal(Source.open, qwen)
    assert "has no other.gguf" in refusal(Source.open, qwen, gguf_file="other.gguf")
    assert "There is no file" in refusal(Source.open, qwen / "other.gguf")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_plan_a_refusal_and_the_tokenizer_download_no_file(hub, qwen, takes_ranges):
    hub.takes_ranges = takes_ranges
    assert tt.plan("us/model:Q4_K_M").formats == tt.plan(qwen / "q4.gguf").formats
    assert tt.load_tokenizer("us/model:Q8_0").chat_template == TEMPLATE
    with pytest.raises(tt.BudgetError):
        tt.from_pretrained("us/model:Q8_0", ram="1MiB")
    assert not hub.downloaded()


def test_a_type_on_the_hub_fetches_its_own_files_and_then_opens_offline(hub, qwen, monkeypatch):
    assert_holds_values_of(tt.from_pretrained("us/model"), qwen / "q4.gguf")
    assert hub.downloaded() == {"m-Q4_K_M.gguf"}
    split = logits(tt.from_pretrained("us/model:q8_0"))
    assert hub.downloaded() == {"m-Q4_K_M.gguf", *(f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2))}
    assert distance(split, logits(tt.from_pretrained(qwen / "qwen3", format=None))) < 0.05
    assert "no GGUF file of type Q4_0" in refusal(tt.plan, "us/model:Q4_0")
    assert "hf auth login" in refusal(tt.plan, "us/gated", gguf_file="m-IQ4_0.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert torch.equal(logits(tt.from_pretrained("us/model:Q8_0")), split) and not hub.requests


def test_the_commands_take_a_file(qwen, tmp_path, capsys):
    def command(name, *arguments):
        assert not main([name, str(qwen / "q4.gguf"), "--json", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)

    (text := tmp_path / "text.txt").write_text(TEXTS[0])
    assert command("plan", "--context", 64)["fits"]
    assert command("run", "--prompt", "Hello", "--max-new-tokens", 3, "--context", 64)["tokens"]
    assert 1e-3 < command("eval", "--text", text, "--original", qwen / "qwen3")["kl"] < 0.5
    command("convert", tmp_path / "floats", "--format", "fp32")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert_holds_values_of(plain, qwen / "q4.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "floats")
    assert tokenizer(TEXTS).input_ids == tiny_tokenizer(False)(TEXTS).input_ids


def test_a_chat_template_runs_only_in_the_sandbox(qwen, tmp_path):
    keys = {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"}
    tokenizer = tt.load_tokenizer(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys))
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}])


def test_a_vector_may_be_one_row_as_the_converter_leaves_it(tmp_path):
    model, path = exported(tmp_path, "qwen2_moe")
    as_row = lambda name, data: data[None] if "inp_shexp" in name else data  # noqa: E731
    loaded = tt.from_pretrained(rewritten(path, tmp_path / "a.gguf", change=as_row), format=None)
    assert distance(logits(loaded), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba\x1b"}, r"architecture 'mamba\x1b'"),
        ({"general.type": "adapter"}, "holds 'adapter' weights"),
        ({"qwen3.block_count": 10**9}, "block_count is 1000000000"),
        ({"qwen3.block_count": 0}, "block_count is 0"),
        ({"qwen3.block_count": 1}, "has 'blk.1."),
        ({"qwen3.block_count": 3}, "lacks model.layers.2"),
        ({"qwen3.embedding_length": "wide"}, "embedding_length is 'wide'"),
        ({"qwen3.feed_forward_length": 128}, "has the shape (64, 256)"),
        ({"qwen3.context_length": None}, "lacks the key qwen3.context_length"),
    ],
)
def test_keys_that_cannot_be_right_are_named(qwen, tmp_path, keys, words):
    path = rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys)
    assert words in refusal(tt.from_pretrained, path)


@pytest.mark.parametrize("name", ["token_embd", "blk.1.attn_k", "output_norm"])
def test_a_missing_tensor_is_never_made_up(qwen, tmp_path, name):
    without = lambda own, data: None if own == f"{name}.weight" else data  # noqa: E731
    path = rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", change=without)
    assert "lacks" in refusal(tt.from_pretrained, path)


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        ("mixtral", 12),
        *(
            pytest.param(name, 80, marks=pytest.mark.slow)
            for name in ("llama3", "phi3", "gemma3", "qwen3_5_moe", "gpt_oss", "gpt2")
        ),
    ],
)
def test_random_damage_to_a_model_gives_a_model_or_our_own_error(name, rounds, tmp_path):
    path, chance = exported(tmp_path, name, "q4")[1], random.Random(0)
    reader, data, refused = gguf.GGUFReader(path), path.read_bytes(), 0
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]
    for _ in range(rounds):
        changed, field = bytearray(data), chance.choice(fields[3:])
        # Mostly its value, since nearly any damage to a length is found by the container's checks.
        ends = field.offset + sum(part.nbytes for part in field.parts)
        at = ends - chance.randint(1, chance.choice([4, 4, 4, 32]))
        changed[at] = chance.choice([0, 1, 3, 64, 127, 255, changed[at] ^ 1])
        (target := tmp_path / "changed.gguf").write_bytes(changed)
        try:
            with warnings.catch_warnings(action="ignore", category=TiersWarning):
                model = tt.from_pretrained(target, context=64, optimize=False)
                assert logits(model, token_ids(4) % 64).ndim == 2
                assert tt.load_tokenizer(target)(TEXTS[2]).input_ids
        except TiersError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.slow
def test_other_loads_need_no_gguf_package(qwen):
    code = """
        sys.modules["gguf"] = None
        import torch_tiers as tt
        tt.save(tt.from_pretrained(sys.argv[1]), sys.argv[1] + "-saved")
        try:
            tt.plan(sys.argv[1] + ".gguf")
        except tt.TiersError as error:
            print(error)
    """
    assert "pip install" in run_python(code, qwen / "qwen3")
