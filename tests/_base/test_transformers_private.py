import ast
import re
from pathlib import Path

import pytest
import transformers

import torch_tiers as tt
from torch_tiers._base import transformers_private

PACKAGE = Path(tt.__file__).parent
OPEN_MODULES = {
    "transformers",
    *("transformers.cache_utils", "transformers.modeling_outputs", "transformers.pytorch_utils"),
    *("transformers.quantizers", "transformers.trainer"),
    *("transformers.utils", "transformers.utils.quantization_config"),
}
# The files that define what we hold or derive from: models, configs, quantizers and the trainer.
CORE_FILES = (
    *("modeling_utils.py", "configuration_utils.py", "core_model_loading.py", "cache_utils.py"),
    *("trainer.py", "quantizers/base.py", "models/auto/auto_factory.py", "integrations/peft.py"),
)


@pytest.fixture(scope="module")
def private_names():
    """Those that transformers defines as methods or attributes."""
    text = "".join((Path(transformers.__file__).parent / name).read_text() for name in CORE_FILES)
    found = re.findall(r"def (_[a-z]\w*)|[. ](_[a-z]\w*)(?:: [^=\n]+)? = ", text)
    # Our own tensors have a `_dtype` too.
    return {method or attribute for method, attribute in found} - {"_dtype"}


def private_uses(source, private_names):
    for node in ast.walk(ast.parse(source)):
        names, modules = [], []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("transformers"):
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            modules = [node.module, *filter(is_top_level_module, parts)]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names, modules = [node.value], re.findall(r"^transformers(?:\.\w+)+$", node.value)
        elif isinstance(node, ast.ClassDef) and node.bases:
            names = [part.name for part in node.body if isinstance(part, ast.FunctionDef)]
        yield from (name for name in names if name in private_names)
        yield from (m for m in modules if m.startswith("transformers") and m not in OPEN_MODULES)


def is_top_level_module(name):
    path = Path(transformers.__file__).parent / name.removeprefix("transformers.")
    return path.is_dir() or path.with_name(f"{path.name}.py").exists()


def test_transformers_private_names_are_used_in_one_file(private_names):
    folders = ("integrations", "decode", "cli", "checkpoints", "quality", "serving")
    paths = [PACKAGE / "api.py", *(p for name in folders for p in (PACKAGE / name).rglob("*.py"))]
    uses = {p.name: set(private_uses(p.read_text(), private_names)) for p in paths}
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "config._attn_implementation",
        "tensor._is_hf_initialized = True",
        "getattr(model, '_no_split_modules', None)",
        "from transformers.core_model_loading import WeightConverter",
        "from transformers import modeling_utils",
        "class Mine(Trainer):\n def _load_best_model(self): pass",
    ],
)
def test_each_way_to_use_a_private_name_is_seen(source, private_names):
    assert list(private_uses(source, private_names))


def test_a_name_that_is_only_written_is_missed_loudly(monkeypatch):
    transformers_private.check_names.__wrapped__()
    monkeypatch.delattr(transformers.PreTrainedConfig, "_experts_implementation")
    with pytest.raises(tt.TiersError, match="has no _experts_implementation"):
        transformers_private.check_names.__wrapped__()


def test_a_private_function_that_has_changed_gets_a_plain_message(monkeypatch):
    from transformers import conversion_mapping

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda: None)
    with pytest.raises(tt.TiersError, match=r"has changed a private name .* 5.27, which is tested"):
        transformers_private.weight_conversions(None, None)


@pytest.mark.parametrize("hooks", ["QuantizerHooks", "TrainerHooks"])
def test_a_hook_that_transformers_no_longer_has_is_missed_loudly(hooks):
    with pytest.raises(tt.TiersError, match="which torch_tiers relies on"):
        type("Ours", (getattr(transformers_private, hooks), type("Theirs", (), {})), {})


def test_a_name_that_is_only_looked_for_is_missed_loudly(monkeypatch):
    renamed = property(lambda model: model._loss)
    monkeypatch.setattr(transformers.PreTrainedModel, "loss_function", renamed)
    with pytest.raises(tt.TiersError, match="has no _loss_function"):
        transformers_private.check_names.__wrapped__()
