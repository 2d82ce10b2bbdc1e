"""What commit 320e06e pickled or saved opens and computes as it did. It made the samples.

`expected.safetensors` has the inputs, and what each sample computed then. The tolerance is for
other CPUs, whose kernels add in another order.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from twins import run_python, to_disk, values

import torch_tiers as tt

SAMPLES = Path(__file__).parent / "samples" / "v1_pickles"
EXPECTED = load_file(SAMPLES / "expected.safetensors")
X, IDS = EXPECTED["x"], EXPECTED["ids"]


def unpickled(name):
    return torch.load(SAMPLES / f"{name}.pt", weights_only=False)


def assert_as_then(actual, name):
    assert (actual - EXPECTED[name]).norm() < 2e-3 * EXPECTED[name].norm()


def mlp():
    return nn.Sequential(
        nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)
    )


def test_a_state_dict_loads_with_weights_only():
    net = mlp()
    state = torch.load(SAMPLES / "state_dict.pt", weights_only=True)
    assert [state[f"{i}.weight"].format for i in (0, 2, 4)] == ["q4", "q4_min", "nf4"]
    assert_as_then(torch.func.functional_call(net, state, X), "state_dict")


def test_a_saved_module_loads():
    assert_as_then(tt.load(mlp(), SAMPLES / "module", ram="256MiB")(X), "state_dict")


@pytest.mark.parametrize("name", ["quantized", "offloaded", "checkpointed", "bitsandbytes"])
def test_a_pickled_module_computes_as_it_did(name):
    net = unpickled(name)
    assert_as_then(net(X), name)
    assert tt.report(net).formats


def test_a_checkpointed_module_still_recomputes():
    net, calls = unpickled("checkpointed"), []
    for layer in net:
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
    net(X.clone().requires_grad_()).sum().backward()
    assert len(calls) > len(net)


@pytest.mark.parametrize("name", ["fused", "tiers_config"])
def test_a_pickled_language_model_is_still_fused_and_saves(name, tmp_path):
    model = unpickled(name)
    before = tt.report(model).notes["fusion"]["fused_calls"]
    with torch.no_grad():
        assert_as_then(model(IDS).logits, name)
        assert tt.report(model).notes["fusion"]["fused_calls"] == before + 2
        assert model.generate(IDS, max_new_tokens=2, eos_token_id=None).shape == (1, 10)
        with pytest.warns(tt.TiersWarning, match="tokenizer is not saved"):  # Its source is gone.
            model.save_pretrained(tmp_path)
        assert_as_then(tt.from_pretrained(tmp_path, context=16)(IDS).logits, name)


def test_a_model_pickled_for_training_trains():
    model = unpickled("training")
    with torch.no_grad():
        assert_as_then(model(IDS).logits, "training")
    model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].input_layernorm.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("kind", ["folder", "state dict", "whole"])
def test_an_optimizer_takes_the_step_that_it_would_have(kind):
    if kind == "whole":
        net, optimizer = unpickled("optimizer")
    else:
        net = nn.Linear(64, 32)
        net.load_state_dict({name: EXPECTED[f"{name} before"] for name in ("weight", "bias")})
        optimizer = tt.AdamW(to_disk(net).parameters(), max_grad_norm=1.0)
        if kind == "folder":
            optimizer.load(SAMPLES / "optimizer")
        else:
            optimizer.load_state_dict(torch.load(SAMPLES / "optimizer_state_dict.pt"))
    net(X).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(values(net.weight), EXPECTED["weight after"], atol=1e-5, rtol=0)


def test_policies_strategies_and_results_keep_their_values():
    found = unpickled("values")
    assert found[2:5] == [tt.Hybrid(0.25), tt.OffloadToRam(0.5), tt.OffloadToDisk(0.125)]
    assert found[7:10] == [tt.EveryN(3), tt.LargeLayersOnly("2MiB"), tt.Adaptive("8MiB")]
    by_type = {type(value): value for value in found}
    assert by_type[tt.BudgetError].needed_bytes == 123
    assert by_type[tt.TiersConfig].to_dict()["format"] == "q4"
    for result in (tt.Plan, tt.Report, tt.Quality):
        assert by_type[result].to_dict()["format"] == "q4"
        assert "q4" in str(by_type[result])
    assert by_type[tt.Hardware].cpu_name in str(by_type[tt.Hardware])


def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package():
    code = "import torch; print(type(torch.load(sys.argv[1], weights_only=False)[0].weight))"
    assert "QuantizedTensor" in run_python(code, SAMPLES / "checkpointed.pt")
