"""llama.cpp and we run the same files.

Only `make test-slow` installs `llama-cpp-python`. It is imported on use, so that the default suite
collects this file, and a slow suite without it fails.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from gguf_subjects import (
    SUBJECTS,
    TEXTS,
    assert_holds_values_of,
    distance,
    exported,
    logits,
    rewritten,
    saved_for_their_converter,
    token_ids,
)
from gguf_variants import CHATS, KEPT_CONFIGS, KEPT_TOKENIZERS, exported_with
from tokenizers import pre_tokenizers

import torch_tiers as tt
from torch_tiers.checkpoints.gguf.header import read_header
from torch_tiers.integrations.huggingface.convert import convert
from torch_tiers.integrations.huggingface.gguf.tokenizer_check import PROBE
from torch_tiers.integrations.huggingface.gguf.vocabulary import read_tokenizer
from torch_tiers.storage import DiskFile

pytestmark = pytest.mark.slow

REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "Q4_K_M",
    "openai-community/gpt2": "Q4_K_M",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "Q4_0",
}
PROSE = (
    "The lighthouse stood on a rock, 1,200 metres from the shore. Its keeper rowed out each "
    "Monday with oil, bread and the week's letters.\n\ndef area(r):\n    return 3.14159 * r**2\n"
)
SCRIPTS = (
    "\u041f\u0440\u0438\u0432\u0435\u0442, \u4e16\u754cabc\uff01\u3053\u3093 \ud55c\uad6d1234 "
    "\u0645\u0631\u062d\u0628\u0627 x.yZ _id a/\n/b HTTPServer's $5 \u2014 \u201cq\u201d  \n "
)


def peer(path, **more):
    """Its cache is float32, so that a float file leaves nothing but rounding between the two."""
    import llama_cpp

    options = {"type_k": 0, "type_v": 0, "n_threads": 1, "n_threads_batch": 1, **more}
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **options)
    return contextlib.closing(model)


def peer_logits(model, ids):
    model.eval(ids[0].tolist())
    return torch.from_numpy(model.scores[: ids.shape[1]].copy())


def peer_ids(model, text):
    return model.tokenize(text.encode(), add_bos=True, special=True)


def quantized(path, kind, pure=False):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = gguf.LlamaFileType[f"MOSTLY_{kind}"].value, pure
    options.nthread, target = 1, path.with_stem(kind)
    files = os.fsencode(path), os.fsencode(target)
    assert llama_cpp.llama_model_quantize(*files, ctypes.byref(options)) == 0
    return target


def divergence(found, expected):
    found, expected = found.log_softmax(-1), expected.log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def limit_for(name):
    """llama.cpp takes GELU from a table of halves, and rounds gpt-oss's ramp to whole features."""
    return 3e-3 if name.startswith(("gemma", "gpt")) else 1e-4


@pytest.fixture(scope="module")
def converted(llama_cpp_source, tmp_path_factory):
    """By name, each subject's logits, and the folder with llama.cpp's converter's files of it."""
    folders = {name: tmp_path_factory.mktemp(name) for name in SUBJECTS}
    found = {name: (logits(saved_for_their_converter(x, name)), x) for name, x in folders.items()}
    script = Path(__file__).with_name("their_converter.py")
    subprocess.run([sys.executable, "-B", script, llama_cpp_source, *folders.values()], check=True)
    return found


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_file_from_llama_cpps_converter_is_the_model_in_both_engines(name, converted):
    expected, folder = converted[name]
    assert not (failure := folder / "failure.txt").exists(), failure.read_text()
    for path in (folder / "joined.gguf", folder / "theirs.gguf"):
        found = logits(tt.from_pretrained(path, format=None, optimize=False))
        assert distance(found, expected) < 1e-4
    with peer(path) as theirs:
        assert distance(peer_logits(theirs, token_ids()), found) < limit_for(name)
        ours = tt.load_tokenizer(path)
        assert [ours(text).input_ids for text in TEXTS] == [peer_ids(theirs, x) for x in TEXTS]


@pytest.mark.parametrize(
    "name",
    [
        "glm4",
        "chatglm-bpe",
        "deepseek-llm",
        "deepseek-v3",
        "kimi-k2",
        "minimax-m2",
        "lfm2",
        "llama4",
    ],
)
def test_a_named_splitting_cuts_a_text_as_llama_cpp_does(name, qwen, tmp_path):
    """Each pair of bytes is a token, so the ids show where a text was cut."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [(first, second) for first in letters for second in letters]
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, pairs)]
    keys = {
        "pre": name,
        "tokens": tokens,
        "merges": list(map(" ".join, pairs)),
        "add_bos_token": None,
    }
    keys["token_type"] = [gguf.TokenType.CONTROL.value] * 3 + [1] * (len(tokens) - 3)
    keys = {f"tokenizer.ggml.{key}": x for key, x in keys.items()}
    path = rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys)
    ours = read_tokenizer(read_header(DiskFile(path))[0])
    with peer(path, vocab_only=True) as theirs:
        for text in (*TEXTS, PROSE, PROBE, SCRIPTS):
            assert ours(text).input_ids == peer_ids(theirs, text)


@pytest.mark.parametrize("name", SUBJECTS)
def test_llama_cpp_runs_a_written_model_as_transformers_does(name, tmp_path):
    model, path = exported(tmp_path, name)
    original, ours = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / name),
        tt.load_tokenizer(path),
    )
    with peer(path) as theirs:
        assert distance(peer_logits(theirs, token_ids()), logits(model)) < limit_for(name)
        for text in TEXTS:
            assert ours(text).input_ids == peer_ids(theirs, text) == original(text).input_ids


@pytest.mark.parametrize("case", KEPT_CONFIGS)
def test_llama_cpp_obeys_an_unusual_config(case, tmp_path):
    name, settings = KEPT_CONFIGS[case]
    model, path = exported(tmp_path, name, **settings)
    with peer(path) as theirs:
        limit = 3e-3 if name == "gemma3" else 1e-4
        assert distance(peer_logits(theirs, token_ids()), logits(model)) < limit


@pytest.mark.parametrize("case", KEPT_TOKENIZERS)
def test_llama_cpp_obeys_an_unusual_tokenizer(case, tmp_path):
    tokenizer = KEPT_TOKENIZERS[case]()
    with peer(exported_with(tmp_path, tokenizer)) as theirs:
        for text in (*TEXTS, *CHATS, PROSE):
            assert peer_ids(theirs, text) == tokenizer(text).input_ids
        assert theirs.detokenize(peer_ids(theirs, PROSE)).decode().lstrip() == PROSE


@pytest.mark.parametrize("ends", [[2, 300, 301, 302], [300, 301, 302, 303, 304]])
def test_llama_cpp_stops_at_every_end_token_and_at_the_tokenizers(ends, tmp_path):
    import llama_cpp

    with peer(exported_with(tmp_path, eos_token_id=ends)) as theirs:
        vocabulary = llama_cpp.llama_model_get_vocab(theirs.model)
        stops = {x for x in range(theirs.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, x)}
    assert stops == {2, *ends}


@pytest.mark.parametrize("name", SUBJECTS)
def test_both_engines_agree_on_a_file_from_llama_cpps_quantizer(name, tmp_path):
    model, path = exported(tmp_path, name, width=256)
    path = quantized(path, "Q4_K_M")
    ours = logits(tt.from_pretrained(path))
    with peer(path) as theirs:
        assert_closer_than_the_original(ours, peer_logits(theirs, token_ids()), logits(model))


@pytest.mark.parametrize("name", SUBJECTS)
def test_both_engines_agree_on_a_file_that_we_packed(name, tmp_path):
    model, path = exported(tmp_path, name, "q4_k", width=256)
    ours = logits(tt.from_pretrained(path))
    with peer(path) as theirs:
        assert_closer_than_the_original(ours, peer_logits(theirs, token_ids()), logits(model))


def assert_closer_than_the_original(ours, theirs, original):
    """Both round their activations, which flips a few routes, so the median position counts."""
    apart, lost = ((ours - other).norm(dim=1).median() for other in (theirs, original))
    assert apart < 0.35 * lost and lost < 0.6 * original.norm(dim=1).median()


@pytest.mark.parametrize(
    "kind",
    [
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4_MOE",
    ],
)
def test_llama_cpps_own_quantization_is_kept_value_for_value(kind, tmp_path):
    path = quantized(exported(tmp_path, "qwen3_moe", width=256)[1], kind, pure=kind[0] != "M")
    model, stored = tt.from_pretrained(path), gguf.GGUFReader(path).tensors
    assert any(tensor.tensor_type.name in kind for tensor in stored)
    ratio = tt.report(model).weight_bytes / sum(tensor.n_bytes for tensor in stored)
    print(f"{kind}: {ratio:.4f} times the bytes")
    assert ratio <= 1.05
    assert_holds_values_of(model, path)


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_goes_out_and_comes_in(name, tmp_path):
    convert(name, path := tmp_path / "half.gguf", format="fp16", progress=False)
    original, ours = transformers.AutoTokenizer.from_pretrained(name), tt.load_tokenizer(path)
    ids = torch.tensor([original(PROSE).input_ids])
    expected = logits(tt.from_pretrained(name, format=None, dtype=torch.float32, ram="1GiB"), ids)
    with peer(path) as theirs:
        halves = divergence(peer_logits(theirs, ids), expected)
        for text in (*TEXTS, PROSE):
            assert ours(text).input_ids == peer_ids(theirs, text) == original(text).input_ids
    assert ours.chat_template == original.chat_template
    small = quantized(path, REAL[name])
    path.unlink()
    found = logits(tt.from_pretrained(small), ids)
    with peer(small) as theirs:
        peers = peer_logits(theirs, ids)
    apart, lost = divergence(found, peers), divergence(found, expected)
    print(f"{name}: KL {halves:.1e} in F16; {apart:.5f} between engines, {lost:.5f} by rounding")
    assert halves < 1e-4
    if "gpt2" not in name:
        assert apart < 0.2 * lost
        return
    # Here llama.cpp itself is far from what the file's values give, so those are the yardstick.
    exact = logits(tt.from_pretrained(small, format="fp32"), ids)
    assert divergence(found, exact) < 0.2 * divergence(peers, exact)
