import copy
import gc
import io
import os
import pickle
import weakref
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from twins import (
    TREATMENTS,
    assert_matches,
    mlp,
    relative_error,
    run_python,
    to_disk,
    treated,
    values,
)

import torch_tiers as tt

each_treatment = pytest.mark.parametrize("treatment", TREATMENTS)
X = torch.randn(5, 128, generator=torch.Generator().manual_seed(1))


def hook_count(module):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())


@each_treatment
def test_a_deep_copy_is_independent(treatment):
    net, _ = treated(mlp(), treatment)
    before = net(X).detach()
    twin = copy.deepcopy(net)
    assert torch.equal(twin(X), before)
    with torch.no_grad():
        twin[0].weight.zero_()
    edited = twin(X).detach()
    assert not torch.equal(edited, before) and torch.equal(net(X), before)
    del net
    gc.collect()
    assert torch.equal(twin(X), edited)


@each_treatment
def test_state_dicts_go_both_ways(treatment):
    net, twin = treated(mlp(), treatment)
    assert list(net.state_dict()) == list(twin.state_dict())
    other, _ = treated(mlp(seed=1), treatment)
    other.load_state_dict(net.state_dict())
    assert torch.equal(other(X), net(X))
    plain = mlp(seed=2)
    plain.load_state_dict(net.state_dict())
    assert torch.equal(plain(X), twin(X))
    other.load_state_dict(mlp(seed=3).state_dict())
    assert torch.equal(other(X), treated(mlp(seed=3), treatment)[0](X))


def test_torch_save_opens_in_a_new_process(tmp_path):
    for name in TREATMENTS:
        net, _ = treated(mlp(), name)
        torch.save(
            {"state": net.state_dict(), "x": X, "y": net(X).detach()}, tmp_path / f"{name}.pt"
        )
    code = """
        import torch, torch_tiers
        from twins import TREATMENTS, mlp, treated
        for name in TREATMENTS:
            saved = torch.load(f"{sys.argv[1]}/{name}.pt")
            net, _ = treated(mlp(seed=5), name)
            net.load_state_dict(saved["state"])
            assigned = mlp(seed=6).requires_grad_(False)
            assigned.load_state_dict(saved["state"], assign=True)
            x, y = saved["x"], saved["y"]
            print(all(torch.allclose(module(x), y, atol=1e-6) for module in (net, assigned)))
    """
    assert run_python(code, tmp_path).split() == ["True"] * len(TREATMENTS)


@each_treatment
def test_a_whole_module_pickles(treatment):
    net, _ = treated(mlp(), treatment)
    torch.testing.assert_close(pickle.loads(pickle.dumps(net))(X), net(X))
    torch.save(net, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False)(X), net(X))


@each_treatment
def test_safetensors_writes_the_values_or_raises(treatment, tmp_path):
    net, twin = treated(mlp(), treatment)
    try:
        safetensors.torch.save_file(net.state_dict(), tmp_path / "a")
    except (RuntimeError, tt.TiersError):
        assert not (tmp_path / "a").exists()
    else:
        torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "a"), twin.state_dict())


@each_treatment
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_takes_effect_and_stays_packed(treatment, dtype):
    net, twin = treated(mlp(), treatment)
    before = tt.report(net)
    for wanted in (dtype, torch.float32):
        net.to(wanted).to("cpu"), twin.to(wanted)
        assert {p.dtype for p in net.parameters()} == {wanted}
        limit = 0.03 if treatment != "O" or dtype != torch.float64 else 1e-6
        assert relative_error(net(X.to(wanted)), twin(X.to(wanted))) < limit
        assert tt.report(net).formats == before.formats
        assert tt.report(net).disk_bytes == before.disk_bytes


@each_treatment
def test_a_cast_works_while_a_graph_and_a_view_hold_the_weight(treatment):
    net, twin = treated(mlp(), treatment)
    weight, view, output = net[2].weight, net[2].weight[:3], net(X)
    weight.tag = "kept"
    assert net.bfloat16()[2].weight is weight and weight.tag == "kept"
    assert (weight.dtype, view.dtype, output.dtype) == (
        torch.bfloat16,
        torch.float32,
        torch.float32,
    )
    assert_matches(net(X.bfloat16()), twin.bfloat16()(X.bfloat16()), products=3)


@each_treatment
def test_assigning_data_takes_effect(treatment):
    net, twin = treated(mlp(), treatment)
    fresh = torch.randn(128, 128) / 10
    for module in (net, twin):
        module[0].weight.data = module[2].weight.data
    assert_matches(net(X), twin(X), treatment, products=3)
    net[4].weight.data = fresh
    assert type(net[4].weight) is type(net[2].weight)
    assert torch.equal(values(net[4].weight), fresh)


@each_treatment
def test_a_plain_parameter_that_is_given_our_data_says_so(treatment):
    net, twin = treated(mlp(), treatment)
    plain = nn.Linear(128, 128)
    with pytest.raises(tt.FormatError, match="dequantize"):
        plain.weight.data = net[0].weight.data
    plain.weight.data = net[0].weight.dequantize()
    assert torch.equal(plain.weight, twin[0].weight)


WRITES = {
    "add": lambda w: w.data.add_(torch.ones(128, 128)),
    "augmented": lambda w: setattr(w, "data", w.data.__iadd__(torch.eye(128))),
    "row": lambda w: w.data.__setitem__(17, 1.0),
    "transposed view": lambda w: w.data.t()[3:9].mul_(-8),
    "init": lambda w: nn.init.constant_(w, 0.5),
    "out": lambda w: torch.mul(w.data, -3, out=w.data),
    "two views": lambda w: torch._foreach_zero_([w.data[:40, :32], w.data[20:, 64:96]]),
    "split": lambda w: w.data.unsafe_split_with_sizes([32, 96])[0].zero_(),
    "mask": lambda w: w.data.masked_fill_(torch.arange(128) < 64, 0),
}


@each_treatment
@pytest.mark.parametrize("name", WRITES)
def test_writes_go_through(treatment, name):
    net, twin = treated(mlp(), treatment)
    for module in (net, twin):
        WRITES[name](module[0].weight)
    assert torch.equal(values(net[0].weight), twin[0].weight)
    assert type(net[0].weight) is type(net[2].weight)


@each_treatment
def test_a_write_through_numpy_raises(treatment):
    net, twin = treated(mlp(), treatment)
    array = net[0].weight.detach().numpy()
    assert (array == twin[0].weight.detach().numpy()).all()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


WRITES_BY_MEMORY = {
    "another dtype": lambda w: w.view(torch.int32).zero_(),
    "a view of that": lambda w: w.view(torch.uint8).t()[3:].__setitem__(0, 1),
    "its array": lambda w: w.view(torch.int32).numpy().fill(0),
    "complex": lambda w: torch.view_as_complex(w.view(-1, 2)).zero_(),
    "dlpack": lambda w: torch.from_dlpack(w).zero_(),
    "capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)).zero_(),
    "asarray": lambda w: numpy.asarray(w).fill(0),
    "storage item": lambda w: w.untyped_storage().__setitem__(0, 1),
    "storage copy": lambda w: w.untyped_storage().copy_(torch.zeros(128, 128).untyped_storage()),
    "set to its storage": lambda w: torch.empty(0).set_(w.untyped_storage()).zero_(),
    "set to it": lambda w: torch.empty(0).set_(w).zero_(),
    "apply": lambda w: w.apply_(lambda value: 0),
}


@pytest.mark.parametrize("treatment", ["Q", "O"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES_BY_MEMORY)
def test_a_write_that_would_be_lost_raises(treatment, mode, name):
    net, twin = treated(mlp(layers=1), treatment)
    with mode(), pytest.raises((tt.FormatError, ValueError, RuntimeError)):
        WRITES_BY_MEMORY[name](net[0].weight.detach())
    assert torch.equal(values(net[0].weight), twin[0].weight)


@each_treatment
def test_bits_and_dlpack_copies_can_be_read(treatment):
    ours, plain = (module[0].weight.detach() for module in treated(mlp(layers=1), treatment))
    assert torch.equal(ours.view(torch.int32)[3:] >> 23, plain.view(torch.int32)[3:] >> 23)
    assert ours.view(torch.uint8).numpy().tobytes() == plain.numpy().tobytes()
    assert torch.equal(torch.from_dlpack(ours, copy=True), plain)


@pytest.mark.parametrize("treatment", ["Q", "QO"])
def test_treating_a_child_keeps_its_tie_to_a_sibling(treatment):
    net = mlp()
    net[2].weight = net[0].weight
    TREATMENTS[treatment](net[2])
    assert net[0].weight is net[2].weight and isinstance(net[0].weight, tt.QuantizedTensor)
    tt.materialize(net[2])
    assert net[0].weight is net[2].weight and type(net[0].weight) is nn.Parameter


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_exported_program_decomposes_once_its_offloaded_weights_are_frozen():
    net, twin = treated(mlp(layers=1), "O")
    with pytest.raises(tt.TiersError, match=r"requires_grad_\(False\)"):
        torch.export.export(net, (X,)).run_decompositions()
    program = torch.export.export(net.requires_grad_(False), (X,)).run_decompositions()
    torch.testing.assert_close(program.module()(X), twin(X))


@pytest.mark.parametrize("scale", [torch.Tensor.mul_, lambda w, by: torch._foreach_mul_([w], by)])
def test_a_write_between_forward_and_backward_is_noticed(scale):
    net = to_disk(mlp())
    y = net(X.clone().requires_grad_())
    with torch.no_grad():
        scale(net[2].weight, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_repeated_calls_leave_no_stale_hooks():
    net = nn.Sequential(mlp(), mlp(seed=1))
    once = hook_count(to_disk(net))
    tt.quantize(tt.quantize(to_disk(net), "int8"), "int8")
    expected = net(X)
    to_disk(net[0])
    tt.offload(net, ram="64MiB")
    assert hook_count(net) == once
    assert torch.equal(net(X), expected) and tt.report(net).disk_bytes == 0
    assert tt.quantize(net, "q4")[0][0].weight.format == "q4"


def test_a_child_wrapped_after_offload_runs():
    net, twin = treated(mlp(), "O")
    for module in (net, twin):
        module[0] = nn.Sequential(module[0], nn.Tanh())
    assert_matches(net(X), twin(X), "O")


@each_treatment
def test_materialize_leaves_a_plain_module(treatment):
    net, twin = treated(mlp(), treatment)
    assert tt.materialize(tt.optimize(net)) is net
    assert all(type(p) is nn.Parameter and p.requires_grad for p in net.parameters())
    assert hook_count(net) == 0 and vars(net).keys() == vars(twin).keys()
    assert torch.equal(net(X), twin(X))


@each_treatment
def test_views_under_inference_mode(treatment):
    net, twin = treated(mlp(), treatment)
    with torch.inference_mode():
        for view in (torch.t, lambda w: w[:1], lambda w: w.view(-1)[5:70], lambda w: w.T[3]):
            assert torch.equal(view(net[0].weight) + 0, view(twin[0].weight))


@each_treatment
def test_treating_under_inference_mode_leaves_a_module_that_trains(treatment):
    net = mlp()
    with torch.inference_mode():
        TREATMENTS[treatment](net)(X)
    net(X).sum().backward()
    assert net[0].bias.grad.abs().sum() > 0


@each_treatment
def test_autocast_matches_and_saves_no_dense_weight(treatment):
    net, twin = treated(mlp().requires_grad_(False), treatment)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast("cpu", torch.bfloat16):
        expected = twin(X)
        with hooks:
            actual = net(X.clone().requires_grad_())
    assert_matches(actual, expected, treatment, products=3)
    assert saved and all(t.numel() <= X.numel() for t in saved if type(t) is torch.Tensor)


@each_treatment
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_fullgraph_then_cast(treatment, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Embedding(96, 128), mlp(), nn.Unflatten(1, (8, 4, 4)), nn.Conv2d(8, 32, 3)
    )
    net, twin = treated(net, treatment)
    compiled = torch.compile(net, fullgraph=True, backend=backend)
    for ids in (torch.arange(5), torch.arange(9), torch.arange(20)):
        with torch.no_grad():
            assert_matches(compiled(ids), twin(ids), treatment, products=3)
    compiled(ids).square().sum().backward(), twin(ids).square().sum().backward()
    assert relative_error(net[1][0].bias.grad, twin[1][0].bias.grad) < 0.03
    net.to(torch.bfloat16), twin.to(torch.bfloat16)
    with torch.no_grad():
        assert_matches(compiled(ids), twin(ids), treatment, products=3)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*_stable_hash_for_caching")
def test_a_cached_graph_serves_other_weights_of_its_kind(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counts = torch._dynamo.utils.counters["aot_autograd"]
    hits = counts["autograd_cache_hit"]
    for seed, treatment in enumerate(["Q", "Q", "O"]):
        torch.compiler.reset()
        net, twin = treated(mlp(layers=1, seed=seed), treatment)
        with torch.no_grad():
            assert_matches(torch.compile(net, fullgraph=True)(X), twin(X), treatment)
    assert counts["autograd_cache_hit"] == hits + 1


def test_deleting_the_model_gives_back_memory_and_files(tmp_path):
    def open_files():
        links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
        return [link for link in links if str(tmp_path) in os.path.realpath(link)]

    net = tt.offload(mlp(width=1024), ram="8MiB", offload_folder=tmp_path)
    with torch.no_grad():
        net(torch.randn(1, 1024))
    store = weakref.ref(net[0].weight._weight.blob.store)
    assert open_files()
    gc.disable()
    try:
        tt.empty_cache()
        del net
        assert store() is None and not open_files() and not list(tmp_path.iterdir())
    finally:
        gc.enable()
