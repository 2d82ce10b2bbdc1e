"""`build` against transformers' own `from_pretrained`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, build_tiny

import torch_tiers as tt
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import StorageError, TiersError, TiersWarning
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.skeleton import build, checkpoint_dtype, outline
from torch_tiers.storage import Extent

REAL = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
    "microsoft/resnet-50",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def save(folder, name, **overrides):
    model, _ = build_tiny(name, **overrides)
    model.save_pretrained(folder)
    return model


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: t.clone() for name, t in load_file(path).items()}), path)


def without(*names):
    return lambda state: {name: t for name, t in state.items() if name not in names}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, dtype=torch.float32, model_class=None, tensors=None, **options):
    source = Source.open(folder, **options)
    return build(source, dtype=dtype, model_class=model_class, tensors=tensors)


def tensors_of(model):
    named = (model.named_parameters, model.named_buffers)
    return {name: t for listing in named for name, t in listing(remove_duplicate=False)}


def structure(model):
    """Each tensor's shape, dtype, kind and the first name under which it appears."""
    first = {}
    return {
        name: (t.shape, t.dtype, isinstance(t, torch.nn.Parameter), first.setdefault(id(t), name))
        for name, t in tensors_of(model).items()
    }


def fresh(model):
    return {name for name, t in model.state_dict().items() if not isinstance(t, LazyTensor)}


def assert_matches(model, expected):
    assert type(model) is type(expected)
    assert structure(model) == structure(expected)
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.config._attn_implementation == expected.config._attn_implementation
    assert model.name_or_path == expected.name_or_path
    assert getattr(model, "generation_config", 0) == getattr(expected, "generation_config", 0)
    assert not any(module.training for module in model.modules())
    ours = tensors_of(model)
    for name, tensor in tensors_of(expected).items():
        values = ours[name].read() if isinstance(ours[name], LazyTensor) else ours[name]
        assert torch.equal(values, tensor), name
        assert ours[name].requires_grad == tensor.requires_grad, name


def assert_loads_as_transformers(folder, model_class, dtype=torch.float32, **options):
    model = load(folder, dtype, **options)
    expected = model_class.from_pretrained(folder, dtype=dtype, use_kernels=False, **options)
    assert_matches(model, expected)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_is_built_as_transformers_loads_it(tmp_path, name, monkeypatch):
    saved = save(tmp_path, name)
    model = assert_loads_as_transformers(tmp_path, type(saved), torch.float16)
    assert fresh(model) <= set(model._keys_to_ignore_on_save)

    monkeypatch.setattr(Extent, "read", None)
    assert structure(load(tmp_path, torch.float16)) == structure(model)
    (tmp_path / "model.safetensors").unlink()
    drawn = outline(Source.open(tmp_path), dtype=torch.float16)
    assert structure(drawn) == structure(model)
    assert all(tensor.is_meta for tensor in drawn.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_is_built_as_transformers_loads_it(name):
    source = Source.open(name)
    model_class = getattr(transformers, source.config.architectures[0])
    expected = model_class.from_pretrained(name, use_kernels=False)
    model = build(source, dtype=checkpoint_dtype(source))
    assert_matches(model, expected)
    assert not fresh(model)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_a_pickled_checkpoint_with_both_tied_names_is_tied(tmp_path, name, zipped):
    saved = save(tmp_path, name)
    (tmp_path / "model.safetensors").unlink()
    path = tmp_path / "pytorch_model.bin"
    torch.save(saved.state_dict(), path, _use_new_zipfile_serialization=zipped)
    model = assert_loads_as_transformers(tmp_path, type(saved))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_tensor_a_shard_in_any_precision(tmp_path, dtype):
    saved = build_tiny("mixtral")[0].to(dtype)
    saved.save_pretrained(tmp_path, max_shard_size=1)
    assert_loads_as_transformers(tmp_path, type(saved), attn_implementation="eager")
    assert checkpoint_dtype(Source.open(tmp_path)) == dtype
    edit_config(tmp_path, dtype=None)
    assert checkpoint_dtype(Source.open(tmp_path)) == dtype


WTE, HEAD = "transformer.wte.weight", "lm_head.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {name.removeprefix("transformer."): t for name, t in state.items()},
        lambda state: without(WTE)(state) | {HEAD: state[WTE]},
        lambda state: state | {HEAD: state[WTE].clone()},
        lambda state: state | {HEAD: state[WTE] + 1},
        lambda state: state | {"unused.weight": torch.ones(2)},
    ],
    ids=["no prefix", "head only", "equal head", "different head", "an extra weight"],
)
def test_names_and_ties_are_settled_as_in_transformers(tmp_path, change):
    saved = save(tmp_path, "gpt2")
    edit_weights(tmp_path, change)
    assert not fresh(assert_loads_as_transformers(tmp_path, type(saved)))


@pytest.mark.parametrize(
    ("name", "weight", "model_class"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", None),
        ("llama", HEAD, None),
        ("llama", HEAD, transformers.AutoModelForCausalLM),
        ("llama_tied", "model.embed_tokens.weight", None),
        ("llama", "model.norm.weight", transformers.AutoModelForSequenceClassification),
        ("wav2vec2", "lm_head.bias", transformers.AutoModelForCTC),
    ],
)
def test_a_missing_weight_is_named(tmp_path, name, weight, model_class):
    save(tmp_path, name)
    edit_weights(tmp_path, without(weight))
    with pytest.raises(StorageError, match=f"lacks .*{weight}"):
        load(tmp_path, model_class=model_class)


def test_a_missing_vector_of_its_own_starts_afresh_with_a_warning(tmp_path):
    expected, inputs = build_tiny("wav2vec2")
    expected.save_pretrained(tmp_path)
    edit_weights(tmp_path, without("wav2vec2.masked_spec_embed"))
    with pytest.warns(TiersWarning, match=r"lacks wav2vec2\.masked_spec_embed"):
        model = tt.from_pretrained(tmp_path, format="fp32", progress=False)
    assert model.wav2vec2.masked_spec_embed.isfinite().all()
    torch.testing.assert_close(model(**inputs).logits, expected.eval()(**inputs).logits)


def test_a_missing_vector_that_outputs_depend_on_is_an_error(tmp_path):
    build_tiny("clip")[0].save_pretrained(tmp_path)
    edit_weights(tmp_path, without("logit_scale"))
    with pytest.raises(tt.StorageError, match="lacks logit_scale"):
        load(tmp_path)


def test_a_name_that_a_terminal_would_obey_is_logged_as_text(tmp_path, caplog):
    save(tmp_path, "llama")
    edit_weights(tmp_path, lambda state: state | {"a\x1b[2Jb": torch.ones(1)})
    load(tmp_path)
    assert r"has a\x1b[2Jb, which" in caplog.messages[-1]


@pytest.mark.parametrize("parts", [["w1"], ["w1", "w3"]])
def test_a_missing_expert_is_an_error(tmp_path, parts):
    save(tmp_path, "mixtral")
    names = [f"model.layers.0.block_sparse_moe.experts.2.{part}.weight" for part in parts]
    edit_weights(tmp_path, without(*names))
    with pytest.raises(StorageError, match=r"layers\.0\.mlp\.experts\.gate_up_proj") as caught:
        load(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "head", "new"),
    [
        ("bert", "AutoModelForSequenceClassification", ("classifier.", "bert.pooler.")),
        ("bert", "BertModel", ("pooler.",)),
        ("roberta", "AutoModelForMaskedLM", ("lm_head.",)),
        ("llama", "AutoModelForTokenClassification", ("score.",)),
        ("llama", "AutoModel", ()),
        ("t5", "T5ForQuestionAnswering", ("qa_outputs.",)),
        ("t5", "T5EncoderModel", ()),
        ("clip", "CLIPVisionModel", ()),
    ],
)
def test_another_head_starts_fresh_as_in_transformers(tmp_path, name, head, new):
    save(tmp_path, name)
    model_class = getattr(transformers, head)
    torch.manual_seed(0)
    model = load(tmp_path, model_class=model_class)
    torch.manual_seed(0)
    assert_matches(model, model_class.from_pretrained(tmp_path, use_kernels=False))
    assert all(name.startswith(new) for name in fresh(model))
    assert bool(fresh(model)) == bool(new)


@pytest.mark.parametrize(
    ("name", "change"), [("vit", {"num_labels": 5}), ("llama_tied", {"vocab_size": 200})]
)
def test_a_wrong_shape_is_an_error_unless_ignored(tmp_path, name, change):
    saved = save(tmp_path, name)
    with pytest.raises(StorageError, match=r"has the shape .* ignore_mismatched_sizes"):
        load(tmp_path, **change)
    options = {**change, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)
    model = load(tmp_path, **options)
    torch.manual_seed(0)
    assert_matches(model, type(saved).from_pretrained(tmp_path, use_kernels=False, **options))


@pytest.mark.parametrize("duplicates", [True, False])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "bert", "t5", "vit", "llava"])
def test_given_tensors_are_taken_as_they_are(tmp_path, name, duplicates):
    saved = save(tmp_path, name)
    (tmp_path / "model.safetensors").unlink()
    own = saved.state_dict(keep_vars=True)
    names = own if duplicates else dict(saved.named_parameters()) | dict(saved.named_buffers())
    tensors = {
        n: LazyTensor.from_rows(t.shape, t.dtype, None, t) for n, t in own.items() if n in names
    }
    model = load(tmp_path, torch.bfloat16, tensors=tensors)
    assert all(t.payload is own[name] for name, t in model.state_dict().items())
    assert len(list(model.parameters())) == len(list(saved.parameters()))


@pytest.mark.parametrize(
    ("name", "architectures", "expected"),
    [
        ("llama", None, "LlamaForCausalLM"),
        ("llama", ["LLaMAForCausalLM"], "LlamaForCausalLM"),
        ("mistral", ["LlamaForCausalLM"], "MistralForCausalLM"),
        ("t5", ["T5WithLMHeadModel"], "T5ForConditionalGeneration"),
        ("whisper", None, "WhisperForConditionalGeneration"),
        ("mpnet", None, "MPNetModel"),
        ("resnet", None, "ResNetModel"),
    ],
)
def test_a_config_that_names_no_usable_class_gets_the_usual_one(
    tmp_path, name, architectures, expected
):
    save(tmp_path, name)
    edit_config(tmp_path, architectures=architectures)
    assert type(load(tmp_path)).__name__ == expected


def test_generation_settings_in_an_old_config_are_kept(tmp_path):
    saved = save(tmp_path, "bart")
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=3)
    assert assert_loads_as_transformers(tmp_path, type(saved)).generation_config.num_beams == 3


def test_a_wrong_class_or_option_is_named(tmp_path):
    save(tmp_path, "llama")
    with pytest.raises(TiersError, match="AutoModelForCTC has no class"):
        load(tmp_path, model_class=transformers.AutoModelForCTC)
    with pytest.raises(TiersError, match="model_class='llama'"):
        load(tmp_path, model_class="llama")
    with pytest.raises(StorageError, match="lacks"):
        load(tmp_path, model_class=transformers.BertForMaskedLM)
    with pytest.raises(TiersError, match="rma="):
        load(tmp_path, torch.float16, rma="1GiB")
    assert torch.get_default_dtype() == torch.float32


REMOTE_CODE = """
import torch, transformers

class HomeConfig(transformers.PreTrainedConfig):
    model_type = "home_made"

class HomeModel(transformers.PreTrainedModel):
    config_class = HomeConfig

    def __init__(self, config, width=4):
        super().__init__(config)
        self.first = torch.nn.Linear(width, width, bias=False)
        self.second = torch.nn.Linear(width, width, bias=False)
        self.second.weight = self.first.weight
        self.first.register_buffer("scale", torch.ones(1), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if hasattr(module, "scale"):
            module.weight.data.normal_()
            module.scale.fill_(7)
"""


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    (tmp_path / "home.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "home.HomeConfig", "AutoModel": "home.HomeModel"}
    config = {"model_type": "home_made", "auto_map": auto_map, "architectures": ["HomeModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"first.weight": torch.eye(3)}, tmp_path / "model.safetensors")
    with pytest.raises(StorageError, match="trust_remote_code=True"):
        load(tmp_path)
    model = load(tmp_path, trust_remote_code=True, width=3)
    assert model.second.weight is model.first.weight
    assert torch.equal(model.first.weight.read(), torch.eye(3))
    assert model.first.scale == 7


def test_loads_at_once_leave_the_process_as_it_was(tmp_path):
    saved = save(tmp_path, "gpt2")

    def settings():
        patched = (torch.nn.init.normal_, torch.linspace, transformers.PreTrainedModel.tie_weights)
        return (*patched, torch.get_default_dtype(), transformers.utils.logging._tqdm_hook)

    before, dtypes = settings(), [torch.float16, torch.bfloat16] * 6
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda dtype: load(tmp_path, dtype), dtypes))
    assert settings() == before
    layer = torch.nn.Linear(4, 4)
    assert (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
    for model, dtype in zip(models, dtypes, strict=True):
        assert_matches(model, type(saved).from_pretrained(tmp_path, dtype=dtype, use_kernels=False))


def test_a_70b_model_is_built_silently_in_a_few_mib(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, num_hidden_layers=80, vocab_size=128256
    ).save_pretrained(tmp_path / "large")
    save(tmp_path / "small", "llama")
    header, end = {}, 0
    for name, t in outline(Source.open(tmp_path / "large"), dtype=torch.half).state_dict().items():
        header[name] = {"dtype": "F16", "shape": t.shape, "data_offsets": [end, end + t.nbytes]}
        end += t.nbytes
    with (tmp_path / "large" / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    script = """
import sys, torch
from torch_tiers.integrations.huggingface.source.skeleton import build
from torch_tiers.integrations.huggingface.source.model_source import Source
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
build(Source.open(sys.argv[1] + "/small"), dtype=torch.bfloat16)
open("/proc/self/clear_refs", "w").write("5")
before = peak()
model = build(Source.open(sys.argv[1] + "/large"), dtype=torch.bfloat16)
print(model.num_parameters(), peak() - before)
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert run.stderr == ""
    parameters, added_kib = map(int, run.stdout.split())
    assert parameters > 70e9 and added_kib < 16 * 1024
