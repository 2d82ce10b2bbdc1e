"""Code that a user wrote or patched always runs, and the report names it."""

import copy
import functools
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from decoders import assert_as_good, floats, in_steps, note, pair, tokens, undrafted
from torch import nn
from transformers import activations, cache_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import torch_tiers as tt
from torch_tiers._base import code_origin
from torch_tiers.fusion import probe
from torch_tiers.kv import paged_cache
from torch_tiers.tiers.runtime.pages import PageSpace

HERE = "test_fusion_custom_code.py"


def counted(function, calls):
    """It has the function's names and results, so no probe can tell the two apart."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return wrapper


def reasons(model):
    return " ".join([*note(model)["unfused_blocks"], *note(model)["ordinary_calls"]])


def calls_made(model, calls):
    """By a prompt and two steps."""
    calls.clear()
    model.generate(torch.full((1, 4), 5), max_new_tokens=3)
    return len(calls)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "settings"),
    [
        (llama, "apply_rotary_pos_emb", {}),
        (llama, "rotate_half", {}),
        (llama, "eager_attention_forward", {"attn_implementation": "eager"}),
        (llama.LlamaMLP, "forward", {}),
        (llama.LlamaMLP, "__call__", {}),
        (llama.LlamaRMSNorm, "forward", {}),
        (llama.LlamaDecoderLayer, "__call__", {}),
        (activations.SiLUActivation, "forward", {}),
        (nn.Linear, "forward", {}),
        (F, "silu", {}),
        (torch, "rsqrt", {}),
        (torch.Tensor, "pow", {}),
        (cache_utils.Cache, "update", {}),
        (cache_utils.DynamicLayer, "update", {}),
    ],
)
def test_a_patch_runs_as_often_as_without_fusion(owner, name, settings, is_late):
    calls = []
    if is_late:
        fused, ordinary = pair(**settings)
        calls_made(fused, calls)
    with mock.patch.object(owner, name, counted(getattr(owner, name), calls)):
        if not is_late:
            fused, ordinary = pair(**settings)
        assert calls_made(fused, calls) == calls_made(ordinary, calls) > 0
    assert name in reasons(fused)
    assert HERE in reasons(fused)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_registered_attention_function_runs_until_it_is_taken_back(implementation):
    (fused, _), calls = pair(attn_implementation=implementation), []
    undrafted(fused)  # So that a token is a pass.
    calls_made(fused, calls)
    own = sdpa_attention_forward if implementation == "sdpa" else llama.eager_attention_forward
    ALL_ATTENTION_FUNCTIONS[implementation] = counted(own, calls)
    try:
        assert calls_made(fused, calls) == 6
    finally:
        del ALL_ATTENTION_FUNCTIONS[implementation]
    calls_made(fused, calls)
    assert note(fused)["fused_calls"] == 12


class NarrowMLP(llama.LlamaMLP):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        hidden[..., 64:] = 0
        return self.down_proj(hidden)


class SteeredBlock(llama.LlamaDecoderLayer):
    vector = None

    def forward(self, hidden_states, cache=None, **kwargs):
        out = super().forward(hidden_states, cache=cache, **kwargs)
        return out if self.vector is None else out + self.vector


def test_a_subclass_runs_and_the_other_half_is_fused():
    ids, (fused, ordinary) = tokens(), pair()
    for block in (*fused.model.layers, *ordinary.model.layers):
        block.mlp.__class__ = NarrowMLP
    assert_as_good(tt.optimize(fused), ordinary, lambda model: in_steps(model, ids, [11, 1]))
    told = f"NarrowMLP.forward is patched or custom code, from {HERE}"
    assert (note(fused)["unfused_blocks"], note(fused)["fused_halves"]) == ({told: 2}, 2)


def test_a_steering_vector_set_after_the_first_call_counts():
    ids, vector, (_, ordinary) = tokens(), torch.randn(128), pair()
    ordinary.model.layers[1].__class__ = SteeredBlock
    fused = tt.optimize(copy.deepcopy(ordinary))
    for model in fused, ordinary:
        model(ids)
        model.model.layers[1].vector = vector
    assert_as_good(fused, ordinary, lambda model: in_steps(model, ids, [11, 1]))


def recompiled(function):
    """From changed source, under the name of the library's file and with its globals."""
    file = function.__code__.co_filename
    module = compile(Path(file).read_text().replace("(-x2, x1)", "(+x2, x1)"), file, "exec")
    (code,) = (each for each in code_origin.nested(module) if each.co_name == function.__name__)
    return types.FunctionType(code, function.__globals__)


@pytest.mark.parametrize(
    "disguise",
    [
        recompiled,
        lambda own: mock.Mock(wraps=own),
        lambda own: functools.partial(counted(own, [])),
        lambda own: functools.lru_cache(0)(counted(own, [])),
        lambda own: torch.no_grad()(counted(own, [])),
        lambda own: torch.jit.trace(own, torch.ones(1, 1, 1, 32)),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_patch_is_found_inside_a_librarys_wrapper(disguise, monkeypatch):
    fused, _ = pair()
    monkeypatch.setattr(llama, "rotate_half", disguise(llama.rotate_half))
    fused(tokens())
    assert "rotate_half is patched or custom code" in reasons(fused)


def test_a_hook_on_a_function_that_kernels_has_made_a_module_runs():
    pytest.importorskip("kernels")
    (fused, _), calls = pair(), []
    calls_made(fused, calls)
    with llama.apply_rotary_pos_emb.register_forward_hook(lambda *_: calls.append(None)):
        assert calls_made(fused, calls) == 6


def test_code_swapped_inside_a_function_runs(monkeypatch):
    ids, (fused, ordinary) = tokens(), pair()
    fused(ids)
    monkeypatch.setattr(llama.rotate_half, "__code__", (lambda x: x).__code__)
    assert torch.equal(fused(ids).logits, ordinary(ids).logits)


@pytest.mark.parametrize(
    ("family", "part", "name"),
    [
        ("mixtral", "mlp.experts", "_apply_gate"),
        ("gemma3", "input_layernorm", "_norm"),
        ("gemma3", "mlp.act_fn", "act"),
    ],
)
def test_a_method_patched_on_one_instance_runs(family, part, name):
    models, calls = pair(family), []
    for model in models:
        calls_made(model, calls)
        module = model.model.layers[1].get_submodule(part)
        setattr(module, name, counted(getattr(module, name), calls))
    assert calls_made(models[0], calls) == calls_made(models[1], calls) > 0
    assert name in reasons(models[0])


@pytest.mark.parametrize("name", ["forward", "_cast_input_dtype"])
def test_a_patched_lora_layer_runs(name):
    (fused, _), calls, layer = pair(), [], peft.tuners.lora.Linear
    fused = peft.get_peft_model(fused, peft.LoraConfig(target_modules=["q_proj"])).eval()
    calls_made(fused, calls)
    assert reasons(fused) == ""
    with mock.patch.object(layer, name, counted(getattr(layer, name), calls)):
        assert calls_made(fused, calls) == 6


def test_an_update_patched_on_one_cache_runs():
    (fused, _), cache, calls = pair(), transformers.DynamicCache(), []
    cache.update = counted(cache.update, calls)
    in_steps(fused, tokens(), [11, 1], cache=cache)
    assert len(calls) == 4


def test_a_patched_update_runs_on_a_long_cache_and_refuses_a_format(monkeypatch):
    calls, layer, states = [], cache_utils.DynamicLayer, torch.randn(2, 1, 1, 70, 32)
    monkeypatch.setattr(layer, "update", counted(layer.update, calls))
    config = transformers.LlamaConfig(num_hidden_layers=1)
    plain, rounded = (transformers.DynamicCache(config=config) for _ in range(2))
    paged_cache.adopt(plain, None, PageSpace())
    paged_cache.adopt(rounded, "int8", PageSpace())
    plain.update(*states, 0)
    assert len(calls) == 1
    with pytest.raises(tt.TiersError, match=f"int8.*{HERE}"):
        rounded.update(*states, 0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (llama, "create_causal_mask"),
        (llama.LlamaRotaryEmbedding, "forward"),
        (llama.LlamaModel, "forward"),
    ],
)
def test_a_patch_outside_the_blocks_runs_at_every_step(owner, name):
    (fused, _), calls = pair(), []
    fused.generate(tokens(1), max_new_tokens=8)
    with mock.patch.object(owner, name, counted(getattr(owner, name), calls)):
        fused.generate(tokens(1), max_new_tokens=8)
    assert (len(calls), reasons(fused)) == (8, "")


def test_a_setting_that_is_a_tensor_may_change_in_place():
    def run(model):
        for block in model.model.layers:
            block.input_layernorm.variance_epsilon = epsilon = torch.tensor(1e-6)
            model(ids)
            epsilon.fill_(1)
        return model(ids, use_cache=False).logits

    ids, (fused, ordinary) = tokens(), pair()
    assert torch.equal(run(fused), run(ordinary))
    assert "variance_epsilon is a tensor" in reasons(fused)


def test_a_setting_inside_a_dictionary_may_change():
    def run(model):
        model.config.rope_parameters["llama_4_scaling_beta"] = 5.0
        return model(ids, use_cache=False).logits

    rope = {
        "rope_type": "default",
        "llama_4_scaling_beta": 0,
        "original_max_position_embeddings": 4,
    }
    ids, (fused, ordinary) = tokens(), pair("ministral3", rope_parameters=rope)
    fused(ids)
    assert note(fused)["fused_calls"] == 2
    assert_as_good(fused, ordinary, run)


def test_a_property_added_to_a_class_later_runs(monkeypatch):
    ids, (fused, ordinary) = tokens(), pair()
    fused(ids)
    monkeypatch.setattr(llama.LlamaMLP, "act_fn", property(lambda _: torch.tanh), raising=False)
    assert torch.equal(fused(ids).logits, ordinary(ids).logits)


def test_remote_code_is_not_fused(tmp_path):
    floats().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers.models.llama.modeling_llama import *\n"
        "from transformers.models.llama.modeling_llama import LlamaMLP\n"
        "class MLP(LlamaMLP):\n"
        "    def forward(self, x): return super().forward(x)\n"
        "class Own(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        for block in self.model.layers: block.mlp = MLP(config)\n"
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.auto_map, config.architectures = {"AutoModelForCausalLM": "own.Own"}, ["Own"]
    config.save_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format="int8", trust_remote_code=True)
    assert reasons(model) == "MLP.forward is patched or custom code, from own.py"


def test_an_installed_file_that_was_edited_is_no_librarys(tmp_path, monkeypatch):
    empty = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU,0"  # As pip records an empty file.
    for folder in "peft", "peft-1.dist-info":
        (tmp_path / folder).mkdir()
    record = f"peft/__init__.py,{empty}\npeft/edited.py,{empty}\n"
    (tmp_path / "peft-1.dist-info/RECORD").write_text(record)
    installed = types.SimpleNamespace(__file__=str(tmp_path / "peft/__init__.py"))
    monkeypatch.setitem(sys.modules, "peft", installed)
    found = []
    for name, source in ("__init__.py", ""), ("edited.py", "x = 1"):
        (path := tmp_path / "peft" / name).write_text(source)
        found.append(code_origin.library_file(compile(source, path, "exec", dont_inherit=True)))
    assert found == ["peft/__init__.py", None]


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3.5"])
def test_what_changes_no_result_brings_no_new_probe(family, monkeypatch):
    (fused, _), calls = pair(family), []
    calls_made(fused, calls)
    monkeypatch.setattr(probe, "check", counted(probe.check, calls))
    monkeypatch.setattr(warnings, "warn", lambda *args, **kwargs: None)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "mine", lambda: None)
    assert calls_made(fused, calls) == 0
    assert reasons(fused) == ""
