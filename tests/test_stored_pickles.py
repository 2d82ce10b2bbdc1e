"""What a release pickled or saved opens and computes as it did. 320e06e made v1, and d7ace1d v2.

`expected.safetensors` has the inputs, and what each sample computed then. The tolerance is for
other CPUs, whose kernels add in another order.
"""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from twins import run_python, to_disk, values

import torch_tiers as tt


class Release:
    def __init__(self, name):
        self.folder = Path(__file__).parent / "samples" / f"{name}_pickles"
        self.expected = load_file(self.folder / "expected.safetensors")
        self.x, self.ids = self.expected["x"], self.expected["ids"]

    def unpickled(self, name):
        return torch.load(self.folder / f"{name}.pt", weights_only=False)

    def assert_as_then(self, actual, name):
        assert (actual - self.expected[name]).norm() < 2e-3 * self.expected[name].norm()


V1, V2 = Release("v1"), Release("v2")
EACH = pytest.mark.parametrize("release", [V1, V2], ids=["v1", "v2"])


def mlp():
    return nn.Sequential(
        nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)
    )


def test_a_state_dict_loads_with_weights_only():
    net = mlp()
    state = torch.load(V1.folder / "state_dict.pt", weights_only=True)
    assert [state[f"{i}.weight"].format for i in (0, 2, 4)] == ["q4", "q4_min", "nf4"]
    V1.assert_as_then(torch.func.functional_call(net, state, V1.x), "state_dict")


def test_a_saved_module_loads():
    V1.assert_as_then(tt.load(mlp(), V1.folder / "module", ram="256MiB")(V1.x), "state_dict")


@pytest.mark.parametrize("name", ["quantized", "offloaded", "checkpointed", "bitsandbytes"])
def test_a_pickled_module_computes_as_it_did(name):
    net = V1.unpickled(name)
    V1.assert_as_then(net(V1.x), name)
    assert tt.report(net).formats


@EACH
def test_a_checkpointed_module_still_recomputes(release):
    net, calls = release.unpickled("checkpointed"), []
    for layer in net:
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
    net(release.x.clone().requires_grad_()).sum().backward()
    assert len(calls) > len(net)


@EACH
@pytest.mark.parametrize("name", ["fused", "tiers_config"])
def test_a_pickled_language_model_is_still_fused_and_saves(release, name, tmp_path):
    model = release.unpickled(name)
    before = tt.report(model).notes["fusion"]["fused_calls"]
    with torch.no_grad():
        release.assert_as_then(model(release.ids).logits, name)
        assert tt.report(model).notes["fusion"]["fused_calls"] == before + 2
        assert model.generate(release.ids, max_new_tokens=2, eos_token_id=None).shape == (1, 10)
        with pytest.warns(tt.TiersWarning, match="tokenizer is not saved"):  # Its source is gone.
            model.save_pretrained(tmp_path)
        release.assert_as_then(tt.from_pretrained(tmp_path, context=16)(release.ids).logits, name)


@EACH
def test_a_model_pickled_for_training_trains(release):
    model = release.unpickled("training")
    with torch.no_grad():
        release.assert_as_then(model(release.ids).logits, "training")
    model(release.ids, labels=release.ids).loss.backward()
    assert model.model.layers[0].input_layernorm.weight.grad.abs().sum() > 0


@EACH
@pytest.mark.parametrize("kind", ["folder", "state dict", "whole"])
def test_an_optimizer_takes_the_step_that_it_would_have(release, kind):
    if kind == "whole":
        net, optimizer = release.unpickled("optimizer")
    else:
        net = nn.Linear(64, 32)
        net.load_state_dict(
            {name: release.expected[f"{name} before"] for name in ("weight", "bias")}
        )
        optimizer = tt.AdamW(to_disk(net).parameters(), max_grad_norm=1.0)
        if kind == "folder":
            optimizer.load(release.folder / "optimizer")
        else:
            optimizer.load_state_dict(torch.load(release.folder / "optimizer_state_dict.pt"))
    net(release.x).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(
        values(net.weight), release.expected["weight after"], atol=1e-5, rtol=0
    )


def test_policies_strategies_and_results_keep_their_values():
    found = V1.unpickled("values")
    assert found[2:5] == [tt.Hybrid(0.25), tt.OffloadToRam(0.5), tt.OffloadToDisk(0.125)]
    assert found[7:10] == [tt.EveryN(3), tt.LargeLayersOnly("2MiB"), tt.Adaptive("8MiB")]
    by_type = {type(value): value for value in found}
    assert by_type[tt.BudgetError].needed_bytes == 123
    assert by_type[tt.TiersConfig].to_dict()["format"] == "q4"
    for result in (tt.Plan, tt.Report, tt.Quality):
        assert by_type[result].to_dict()["format"] == "q4"
        assert "q4" in str(by_type[result])
    assert by_type[tt.Hardware].cpu_name in str(by_type[tt.Hardware])


@EACH
def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package(release):
    code = "import torch; print(type(torch.load(sys.argv[1], weights_only=False)[0].weight))"
    assert "QuantizedTensor" in run_python(code, release.folder / "checkpointed.pt")


def test_a_packed_folder_computes_as_it_did():
    model = tt.from_pretrained(V2.folder / "folder", context=16)
    with torch.no_grad():
        V2.assert_as_then(model(V2.ids).logits, "folder")


def test_a_checkpointed_module_in_a_later_format_computes_as_it_did():
    V2.assert_as_then(V2.unpickled("checkpointed")(V2.x), "checkpointed")


@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_a_chunking_model_still_takes_chunks_and_keeps_its_cache_format(is_pickled_again):
    model = V2.unpickled("chunking")
    model = pickle.loads(pickle.dumps(model)) if is_pickled_again else model
    before = tt.report(model).notes["context"]["chunked_prompts"]
    with torch.no_grad():
        V2.assert_as_then(model(V2.expected["long ids"], logits_to_keep=4).logits, "chunking")
    note = tt.report(model).notes["context"]
    assert (note["chunked_prompts"], note["kv_format"]) == (before + 1, "fp16")
