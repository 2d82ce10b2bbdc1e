"""A pickle holds the plain model and its options."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from tiny_models import build_tiny
from torch import nn

import torch_tiers as tt
from torch_tiers.integrations.huggingface.loss import use_chunked_loss

IDS = torch.arange(8)[None]
# What packed weights and the options cannot do without.
NEEDED = {
    "torch_tiers._base.pickling.new_module",
    "torch_tiers.quant.tensor._unpickle",
    "torch_tiers.quant.weight._unpickle",
}


def reopened(model):
    """The model from its pickle, which names nothing private but the three functions."""
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("torch_tiers") and name not in (*tt.__all__, "TiersConfig"):
                named.add(f"{module}.{name}")
            return super().find_class(module, name)

    opened = Unpickler(io.BytesIO(pickle.dumps(model))).load()
    assert named <= NEEDED
    assert [type(part).__name__ for part in opened.modules()] == [
        type(part).__name__ for part in model.modules()
    ]
    return opened


@pytest.fixture(scope="module", params=["llama", "gpt_oss"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    build_tiny(request.param)[0].save_pretrained(folder)
    return folder


def by_config(folder, **options):
    config = tt.TiersConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("load", [tt.from_pretrained, by_config])
@torch.no_grad()
def test_a_language_model_is_fused_paged_and_saved_as_before(folder, load, tmp_path):
    model = load(folder, format="q4", context=32, kv_format="int8")
    tokens = model.generate(IDS, max_new_tokens=4)
    opened = reopened(model)
    assert torch.equal(opened.generate(IDS, max_new_tokens=4), tokens)
    assert torch.equal(opened(IDS, labels=IDS).loss, model(IDS, labels=IDS).loss)
    notes = tt.report(opened).notes
    assert notes["fusion"]["fused_calls"] and notes["context"]["kv_format"] == "int8"
    assert opened.get_memory_footprint() == model.get_memory_footprint()
    opened.save_pretrained(tmp_path)
    assert tt.report(tt.from_pretrained(tmp_path, context=8)).formats == tt.report(model).formats
    assert torch.equal(reopened(opened)(IDS).logits, model(IDS).logits)


def test_a_model_in_training_keeps_its_strategy_and_its_chunked_loss(folder):
    model = tt.from_pretrained(folder, format="q4", context=32, training=True)
    use_chunked_loss(tt.checkpoint(model, tt.RecomputeAll()), "1MiB").train()
    model(IDS, labels=IDS).loss.backward()
    opened = reopened(model)
    opened.zero_grad()
    opened(IDS, labels=IDS).loss.backward()
    notes = tt.report(opened).notes
    assert notes["loss"]["chunked"] and notes["checkpoint"]["recomputed"] == 2
    assert torch.equal(opened.model.norm.weight.grad, model.model.norm.weight.grad)


def offloaded():
    net = nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.GELU()), nn.Linear(64, 64))
    return tt.offload(tt.quantize(net, "int8"), ram="64MiB")


def test_a_module_keeps_what_its_user_has_put_on_it():
    net, x = offloaded(), torch.ones(64)
    net.policy, net[0].parent = tt.Hybrid(0.25), [net]
    opened = reopened(net)
    assert opened.policy == tt.Hybrid(0.25) and opened[0].parent[0] is opened
    assert torch.equal(opened(x), net(x))
    assert torch.equal(reopened(net[0])(x), net[0](x))


def doubled(module, args, output):
    return 2 * output


def test_a_users_hook_stays_and_its_handle_removes_it():
    net, x = offloaded(), torch.ones(64)
    plain, net.handle = net(x), net.register_forward_hook(doubled)
    opened = pickle.loads(pickle.dumps(net))
    assert torch.equal(opened(x), 2 * plain)
    opened.handle.remove()
    assert torch.equal(opened(x), plain)


def test_another_module_of_the_same_class_pickles_without_us():
    offloaded()
    assert b"torch_tiers" not in pickle.dumps(nn.Sequential(nn.Linear(2, 2)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_stays_under_the_budget(duplicate):
    net = tt.checkpoint(offloaded(), tt.RecomputeAll())
    twin = duplicate(net)
    assert type(twin) is type(net) and vars(twin).keys() == vars(net).keys()
    assert tt.report(twin).ram_budget_bytes == 64 * 2**20


def test_an_option_of_a_later_release_is_refused():
    data = pickle.dumps(offloaded()).replace(b"ddp_ignored_names", b"of_a_later_epoch_")
    with pytest.raises(tt.TiersError, match="'of_a_later_epoch_' of a later release"):
        pickle.loads(data)
