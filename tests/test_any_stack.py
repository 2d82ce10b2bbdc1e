"""Each main job once, in words that every supported torch and transformers understands.

test_install.py runs these on the oldest versions, where bitsandbytes is absent, and at first gguf.
"""

import importlib.util
import json

import peft
import pytest
import torch
import transformers
from decoders import floats
from tiny_models import build_tiny
from torch import nn
from twins import mlp, relative_error, run_python, values

import torch_tiers as tt
from torch_tiers import cli

pytestmark = pytest.mark.slow
IDS = torch.randint(3, 100, (1, 12), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}


def saved(name, folder, **sizes):
    plain = build_tiny(name, **sizes)[0]
    plain.save_pretrained(folder)
    return plain


def give_values(plain, model):
    ours = dict(model.named_parameters())
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            parameter.copy_(values(ours[name]))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "mixtral", "qwen3_moe"])
def test_a_model_is_fused_and_generates_what_its_plain_twin_does(name, tmp_path):
    plain = saved(name, tmp_path)
    model = tt.from_pretrained(tmp_path, format="int8", policy=tt.OffloadToDisk(0), context=32)
    give_values(plain, model)
    result = model.generate(IDS, **GREEDY)
    with torch.no_grad():
        expected = plain(result.sequences[:, :-1]).logits[0, -8:]
    assert relative_error(torch.cat(result.logits), expected) < 0.03
    report = tt.report(model)
    assert report.bytes_read and not report.fallbacks


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "bert", "vit"])
def test_a_plan_is_measured_and_is_what_a_load_does(name, tmp_path):
    plain, inputs = build_tiny(name)
    plain.save_pretrained(tmp_path)
    options = {"format": None, "ram": "256MiB", "context": 32}
    plan, model = tt.plan(tmp_path, **options), tt.from_pretrained(tmp_path, **options)
    assert plan.activation_basis == "measured" and plan.ram_bytes == tt.report(model).ram_bytes
    with torch.no_grad():
        assert relative_error(model(**inputs)[0], plain(**inputs)[0]) < 1e-4


def test_transformers_own_loader_packs_and_the_result_saves_and_loads(tmp_path):
    plain = saved("llama", tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "float", quantization_config=tt.TiersConfig(format="int8"))
    model.save_pretrained(tmp_path / "packed")
    with torch.no_grad():
        logits = model(IDS).logits
        assert relative_error(logits, plain(IDS).logits) < 0.03
        assert torch.equal(tt.from_pretrained(tmp_path / "packed")(IDS).logits, logits)


def test_adapters_train_over_packed_weights(tmp_path):
    saved("llama", tmp_path)
    model = tt.from_pretrained(tmp_path, format="q4", training=True, context=32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer, losses = tt.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for _ in range(4):
        (loss := model(input_ids=IDS, labels=IDS).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1


def test_calibration_sees_the_products_inside_attention():
    def error(**options):
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(64, 4).eval()
        expected = layer(x, x, x)[0]
        return relative_error(tt.quantize(layer, "q4", **options)(x, x, x)[0], expected)

    x = torch.randn(256, 1, 4) @ torch.randn(4, 64)
    assert error(calibration=[(x, x, x)]) < error() / 2


def test_a_cast_keeps_the_parameter_that_a_graph_holds():
    net = tt.quantize(mlp(), "q4")
    weight, held = net[0].weight, net(torch.ones(1, 128, requires_grad=True))
    assert net.double()[0].weight is weight and weight.dtype == torch.float64 and held.grad_fn


def test_a_packed_module_compiles():
    net, x = tt.quantize(mlp(), "q4"), torch.ones(2, 128)
    with torch.no_grad():
        assert torch.equal(torch.compile(net, backend="aot_eager", fullgraph=True)(x), net(x))


def test_the_command_plans(tmp_path, capsys):
    saved("llama", tmp_path)
    cli.main(["plan", str(tmp_path), "--format", "q4", "--json"])
    assert json.loads(capsys.readouterr().out)["fits"]


def test_a_gguf_file_brings_its_tokenizer(tmp_path, capsys):
    pytest.importorskip("gguf")
    model, path = "HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "model.gguf")
    cli.main(["convert", model, path, "--format", "int8"])
    cli.main(["run", path, "--temperature", "0", "-p", "What is the capital of France?"])
    assert "Paris" in capsys.readouterr().out


def test_loading_needs_no_accelerate(tmp_path):
    saved("llama", tmp_path)
    code = """
        sys.modules["accelerate"] = sys.modules["peft"] = None
        import torch, torch_tiers
        model = torch_tiers.from_pretrained(sys.argv[1], format="q4")
        print(*model.generate(torch.tensor([[5]]), min_new_tokens=2, max_new_tokens=2).shape)
    """
    assert run_python(code, tmp_path).split() == ["1", "3"]


@pytest.mark.skipif(bool(importlib.util.find_spec("bitsandbytes")), reason="needs its absence")
def test_without_bitsandbytes_only_its_formats_are_refused():
    with pytest.raises(tt.FormatError, match="pip install bitsandbytes"):
        tt.quantize(mlp(), "nf4")


@pytest.mark.slow
def test_a_recurrent_model_answers_the_same_over_a_reused_prompt(tmp_path):
    torch.manual_seed(0)
    floats("qwen3.5").save_pretrained(tmp_path)
    reusing, plain = (
        tt.from_pretrained(tmp_path, format="fp32", prompt_cache=each) for each in (True, None)
    )
    ids, options = torch.randint(3, 100, (1, 40)), {"max_new_tokens": 8, "eos_token_id": None}
    for _ in range(2):
        expected = plain.generate(ids, **options)
        assert torch.equal(reusing.generate(ids, **options), expected)
        ids = torch.cat([expected, ids[:, :3]], 1)
    assert tt.report(reusing).notes["engine"]["reused_tokens"] > 0
