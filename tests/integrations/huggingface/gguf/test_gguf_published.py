"""Files as Ollama and other converters have published them. Their keys are from Ollama's source."""

import shutil

import gguf
import numpy as np
import pytest
from gguf_subjects import VOCAB, distance, exported, logits, rewritten

import torch_tiers as tt
from torch_tiers.errors import FormatError, TiersError
from torch_tiers.integrations.huggingface.source.model_source import Source

SIGHT = {name: np.ones((8, 8), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.0.weight")}


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: field.contents() for key, field in fields if not key.startswith("GGUF.")}


def renamed(path, names):
    """The changes that give keys other names."""
    keys = keys_of(path)
    return dict.fromkeys(names) | {new: keys[old] for old, new in names.items()}


def assert_loads_as(model, path, keys, **changes):
    path = rewritten(path, path.with_stem("published"), keys, **changes)
    loaded = tt.from_pretrained(path, format=None, optimize=False)
    assert distance(logits(loaded), logits(model)) < 1e-4
    return path


def test_ollamas_small_gemma_3_rotates_by_its_own_numbers(tmp_path):
    bases = {"full_attention": 5e5, "sliding_attention": 50.0}
    rope = {kind: {"rope_type": "default", "rope_theta": x} for kind, x in bases.items()}
    model, path = exported(tmp_path, "gemma3", rope_parameters=rope)
    names = {"gemma3.rope.freq_base": "gemma3.rope.global.freq_base"}
    names |= {"gemma3.rope.freq_base_swa": "gemma3.rope.local.freq_base"}
    assert_loads_as(model, path, renamed(path, names))


def test_ollamas_larger_gemma_3_gets_what_its_engine_assumed(tmp_path):
    far = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    rope = {"full_attention": far, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    model, path = exported(tmp_path, "gemma3", rope_parameters=rope, max_position_embeddings=2**17)
    own = keys_of(path)
    keys = {key: None for key in own if "rope" in key or "epsilon" in key or "template" in key}
    keys |= {"gemma3.vision.block_count": 1, "gemma3.mm.tokens_per_image": 256}
    for name, extra in {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 3}.items():
        keys[f"tokenizer.ggml.{name}"] = [*own[f"tokenizer.ggml.{name}"], extra]
    tokenizer = tt.load_tokenizer(assert_loads_as(model, path, keys, more=SIGHT))
    assert len(tokenizer) == VOCAB
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_ollamas_gpt_oss_loads_under_its_first_names(tmp_path):
    model, path = exported(tmp_path, "gpt_oss")
    own = [key for key in keys_of(path) if key.startswith("gpt-oss.")]
    keys = renamed(path, {key: key.replace("gpt-oss", "gptoss") for key in own})
    keys |= dict.fromkeys(("gptoss.rope.scaling.type", "gptoss.expert_feed_forward_length"))
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    assert_loads_as(model, path, keys | {"general.architecture": "gptoss"}, names=names)


def test_ollamas_qwen3_5_has_heads_by_layer_and_other_parts(tmp_path):
    model, path = exported(tmp_path, "qwen3_5")
    keys = {"attention.head_count_kv": [0, 2], "attention.recurrent_layers": None}
    keys |= {"full_attention_interval": None, "rope.mrope_interleaved": True, "image_token_id": 5}
    keys |= {"ssm.v_head_reordered": True, "rope.dimension_sections": [2, 1, 1]}
    keys = {f"qwen35.{key}": value for key, value in keys.items()}
    more = SIGHT | {"mtp.fc.weight": np.ones((8, 8), np.float32)}
    assert_loads_as(model, path, keys, names={"ssm_dt.bias": "ssm_dt"}, more=more)


def test_ollamas_mistral_has_its_own_names_for_the_scaling(tmp_path):
    model, path = exported(tmp_path, "ministral3")
    keys = renamed(path, {"mistral3.attention.temperature_scale": "mistral3.rope.scaling_beta"})
    keys |= {"mistral3.rope.scaling.attn_factor": None, "mistral3.rope.scaling.mscale_all_dim": 1.0}
    keys |= {"mistral3.rope.scaling.beta_fast": 32.0, "mistral3.spatial_merge_size": 2}
    assert_loads_as(model, path, keys, more=SIGHT)


def test_an_older_deepseek_has_one_matrix_for_its_keys_and_values(tmp_path):
    model, path = exported(tmp_path, "deepseek_v3")
    layers = enumerate(model.model.layers)
    whole = {
        f"blk.{i}.attn_kv_b.weight": x.self_attn.kv_b_proj.weight.data.numpy() for i, x in layers
    }
    keys = {"key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    keys = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    without = lambda name, data: None if "attn_k_b" in name or "attn_v_b" in name else data  # noqa: E731
    assert_loads_as(model, path, keys, change=without, more=whole)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen3.rope.wobble", 0),
        ("qwen3.attention.scale", 0.5),
        ("qwen3.attention.sliding_window", 8),
        ("qwen3.attention.head_count_kv", [1, 2]),
        ("prism.hadamard.version", 1),
    ],
)
def test_a_key_that_would_not_be_obeyed_is_refused_by_name(qwen, tmp_path, key, value):
    with pytest.raises(FormatError, match=key.removesuffix("version")):
        tt.plan(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", {key: value}))


def test_a_weight_of_whole_numbers_is_refused(qwen, tmp_path):
    whole = lambda name, data: data.astype(np.int32) if "attn_k." in name else data  # noqa: E731
    with pytest.raises(TiersError, match=r"attn_k.*I32"):
        tt.plan(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", change=whole))


def test_a_key_that_asks_for_nothing_is_taken(qwen, tmp_path):
    keys = {"attention.scale": 0.0, "attention.sliding_window": 256, "expert_count": 0}
    keys = {f"qwen3.{key}": x for key, x in (keys | {"attention.head_count_kv": [2, 2]}).items()}
    config = Source.open(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys)).config
    assert config.num_key_value_heads == 2


def test_a_llama_3_that_names_no_splitting_gets_llama_3s(qwen, tmp_path):
    tokens = keys_of(qwen / "qwen3.gguf")["tokenizer.ggml.tokens"]
    tokens[-4:] = "123", "<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"
    keys = {"tokens": tokens, "pre": None, "add_bos_token": None, "bos_token_id": VOCAB - 3}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = tt.load_tokenizer(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys))
    # It takes digits by threes, and a piece that is a token as a whole.
    assert tokenizer("123123").input_ids == [VOCAB - 3, VOCAB - 4, VOCAB - 4]


def test_ollamas_list_of_end_tokens_counts(qwen, tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [2, 300], "torch_tiers.generation.end_token_ids": None}
    source = Source.open(rewritten(qwen / "qwen3.gguf", tmp_path / "a.gguf", keys))
    assert source.generation_config.eos_token_id == [2, 300]


@pytest.mark.parametrize("head", ["mtp-Big-Q8_0", "dflash-Big-Q8_0", "Big-Q8_0-MTP", "MTP/B-Q8_0"])
def test_a_type_names_the_model_and_not_the_head_beside_it(qwen, tmp_path, head):
    first = rewritten(qwen / "q4.gguf", tmp_path / "Big-Q8_0.gguf", split_max_tensors=13)
    (tmp_path / "MTP").mkdir()
    shutil.copy(qwen / "q4.gguf", tmp_path / f"{head}.gguf")
    assert Source.open(f"{tmp_path}:Q8_0").weight_files()[0] == first


def test_a_model_may_have_mtp_in_its_name(qwen, tmp_path):
    path = shutil.copy(qwen / "q4.gguf", tmp_path / "Big-MTP-Q8_0.gguf")
    assert Source.open(f"{tmp_path}:Q8_0").weight_files() == [path]
