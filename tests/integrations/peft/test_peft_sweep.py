"""Each of peft's methods trains, saves, loads and merges as it does over a plain twin."""

import copy
import os
from unittest import mock

import peft
import pytest
import torch
from peft_cases import CASES, METHODS
from tuning_subjects import TOKENS, VOCAB, plain, save_llama, streamed, with_lora
from twins import relative_error, values

import torch_tiers as tt

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "error::torch_tiers.errors.TiersWarning"
)

IDS = TOKENS[:2, :12]
IN_CI = {
    ("adalora", "streamed"),
    ("saved head", "packed"),
    ("resized", "packed"),
    ("pissa", "packed"),
}
# The kernels round activations, which the twin does not.
TOLERANCE = {"packed": 0.02, "streamed": 1e-4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=2, attention_bias=True)


@pytest.fixture(autouse=True)
def own_environment():
    """Without CUDA, peft's BOFT leaves `CXX=gcc` behind, with which no later test links C++."""
    with mock.patch.dict(os.environ):
        yield


def load(folder, base):
    if base == "streamed":
        return streamed(folder, "fp32")
    return tt.from_pretrained(folder, format="q4", context=32, training=True, progress=False)


def resized(model, case):
    if case.added_tokens:
        torch.manual_seed(2)
        model.resize_token_embeddings(VOCAB + case.added_tokens)
    model.config.use_cache = False
    return model


def adapted(model, case, options):
    torch.manual_seed(3)
    return peft.get_peft_model(model, case.config(**copy.deepcopy(case.options | options)))


def logits(model, case):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **case.inputs).logits[:, -IDS.shape[1] :]


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def train_a_step(model, case):
    """From a start that is moved at random, since many an adapter starts without a gradient."""
    torch.manual_seed(4)
    weights = trainable(model).values()
    with torch.no_grad():
        for weight in weights:
            weight.add_(torch.randn(weight.shape), alpha=case.noise)
    model.train()(input_ids=IDS, labels=IDS, **case.inputs).loss.backward()
    gradients = torch.cat([w.grad.flatten() for w in weights if w.grad is not None])
    torch.optim.SGD(weights, lr=case.noise / float(gradients.norm())).step()
    return gradients


def packed_weights(model):
    weights = model.state_dict().items()
    return {name: w.dequantize() for name, w in weights if isinstance(w, tt.QuantizedTensor)}


def test_the_sweep_has_every_method():
    assert {kind.value.lower() for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} == METHODS.keys()


@pytest.mark.parametrize(
    ("name", "base"),
    [
        pytest.param(name, base, marks=[] if (name, base) in IN_CI else pytest.mark.slow)
        for name in CASES
        for base in TOLERANCE
    ],
)
def test_a_method_matches_its_plain_twin(folder, tmp_path, name, base):
    case, tolerance, options = CASES[name], TOLERANCE[base], {}
    if name == "adamss":
        pytest.importorskip("sklearn")
    if name == "xlora":
        options = {"adapters": {key: str(tmp_path / key) for key in "01"}}
        # Between equal experts the router would have no gradient.
        for alpha, path in zip((0.25, 1.5), options["adapters"].values(), strict=True):
            with_lora(plain(folder), lora_alpha=alpha).save_pretrained(path)
    model, twin = resized(load(folder, base), case), resized(plain(folder), case)
    twin.load_state_dict(model.state_dict())
    bare, untuned = copy.deepcopy(twin), logits(twin, CASES["lora"])

    model, twin = adapted(model, case, options), adapted(twin, case, options)
    assert trainable(model).keys() == trainable(twin).keys()
    assert relative_error(train_a_step(model, case), train_a_step(twin, case)) < 3 * tolerance
    tuned = logits(model, case)
    assert relative_error(tuned, logits(twin, case)) < tolerance
    assert relative_error(tuned, untuned) > 10 * TOLERANCE["streamed"]

    model.save_pretrained(tmp_path / "adapter")
    torch.manual_seed(3)
    again = peft.PeftModel.from_pretrained(resized(load(folder, base), case), tmp_path / "adapter")
    assert relative_error(logits(again, case), tuned) < tolerance / 2
    torch.manual_seed(3)
    elsewhere = peft.PeftModel.from_pretrained(bare, tmp_path / "adapter")
    assert relative_error(logits(elsewhere, case), tuned) < tolerance

    check_unmerging(again, elsewhere, case, tolerance)
    check_merging(model, twin, case, tolerance, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"adamss", "xlora"}))
def test_an_adapters_folder_is_the_trained_model_unless_it_needs_pefts_own(folder, tmp_path, name):
    case = METHODS[name]
    train_a_step(model := adapted(resized(load(folder, "packed"), case), case, {}), case)
    model.save_pretrained(tmp_path)
    if model.active_peft_config.is_prompt_learning or name in ("adaption_prompt", "poly"):
        with pytest.raises(tt.FormatError, match="Load it with peft"):
            tt.from_pretrained(tmp_path, context=32)
    else:
        found = logits(tt.from_pretrained(tmp_path, context=32), case)
        assert relative_error(found, logits(model, case)) < 1e-3


def refusal_of(call):
    try:
        call()
    except (AttributeError, NotImplementedError, RuntimeError, ValueError, TypeError) as error:
        return type(error)


def check_unmerging(model, twin, case, tolerance):
    """Wherever peft itself comes back to the start, so do we, to the bit if the base is packed."""

    def there_and_back(each):
        each.merge_adapter()
        each.unmerge_adapter()

    before, expected, start = packed_weights(model), logits(model, case), logits(twin, case)
    if refusal_of(lambda: there_and_back(twin)) or relative_error(logits(twin, case), start) > 1e-4:
        return
    there_and_back(model)
    assert relative_error(logits(model, case), expected) < tolerance
    # Where the adapter's start has changed the base, a merge is undone only to float rounding.
    atol = 1e-6 if case.rewrites_base or case.merges_by_product else 1e-7
    torch.testing.assert_close(packed_weights(model), before, rtol=0, atol=atol)


def check_merging(model, twin, case, tolerance, folder):
    merged = []
    if refusal := refusal_of(lambda: merged.append(twin.merge_and_unload())):
        assert refusal_of(lambda: model.merge_and_unload()) is refusal
        return
    model = model.merge_and_unload()
    twin, expected = merged[0], merged[0].state_dict()
    assert model.state_dict().keys() == expected.keys()
    for name, weight in model.state_dict().items():
        assert relative_error(values(weight), expected[name]) < tolerance, name
    assert relative_error(logits(model, case), logits(twin, case)) < tolerance
    if expected.keys() == plain(model.name_or_path).state_dict().keys():
        model.save_pretrained(folder)
        opened = tt.from_pretrained(folder, format=None, context=32, optimize=False, progress=False)
        assert relative_error(logits(opened, case), logits(model, case)) < 1e-4
