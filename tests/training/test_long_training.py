"""A long sequence trains in pieces, and with its activations on disk, to the same gradients."""

import pytest
import torch
import transformers
from torch import nn
from training_subjects import LiveBytes, gradients, language_model, tokens, with_lora
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.models.llama.modeling_llama import LlamaMLP
from tuning_subjects import save_llama

import torch_tiers as tt
from torch_tiers._base.notes import read_notes
from torch_tiers.integrations.huggingface.pieces import use_pieces
from torch_tiers.training.pieces import attention, modules
from torch_tiers.training.pieces.token_wise import NotTokenWise, trace

IDS = tokens(2, 24)
PADDED = torch.ones_like(IDS)
PADDED[0, :11] = PADDED[1, -5:] = 0
PACKED = torch.cat([torch.arange(9), torch.arange(15)]).expand(2, -1)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(modules, "LEAST_PIECE_TOKENS", 7)
    monkeypatch.setattr(attention, "_LEAST_QUERIES", 5)
    monkeypatch.setattr(attention, "_TILE_KEYS", 4)


def loss_with(**inputs):
    return lambda model: model(input_ids=IDS, labels=IDS, use_cache=False, **inputs).loss


def in_pieces(model):
    use_pieces(model)
    return model


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "inputs", "part"),
    [
        ("llama", {}, {"attention_mask": PADDED}, "LlamaMLP"),
        ("qwen3", {"head_dim": 8}, {"position_ids": PACKED}, "Qwen3MLP"),
        ("mistral", {"sliding_window": 6}, {}, "MistralMLP"),
        ("gemma3_text", {"head_dim": 8}, {"attention_mask": PADDED}, "Gemma3RMSNorm"),
        ("phi3", {}, {}, "Phi3MLP"),
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0}, {"attention_mask": PADDED}, "GPT2MLP"),
    ],
)
def test_pieces_give_the_gradients_of_the_whole(
    short_pieces, kind, options, inputs, part, recomputes
):
    expected = gradients(language_model(kind, **options), loss_with(**inputs))
    model = in_pieces(language_model(kind, **options))
    tt.checkpoint(model, tt.RecomputeAll() if recomputes else tt.NoCheckpoint())
    torch.testing.assert_close(gradients(model, loss_with(**inputs)), expected)
    assert read_notes(model)["pieces"][part] == "cut"
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask


def test_adapters_are_cut_under_autocast_and_under_transformers_checkpointing(short_pieces):
    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_with(attention_mask=PADDED)(model)

    expected = gradients(with_lora(language_model()), loss)
    model = with_lora(in_pieces(language_model()))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(model, loss), expected, rtol=0.03, atol=3e-4)
    assert read_notes(model.base_model.model)["pieces"]["Linear"] == "cut"


def test_backward_draws_the_dropout_of_forward(short_pieces):
    """The loss's slope along the gradient is the gradient's norm only if both saw one mask."""
    model = with_lora(in_pieces(language_model()), lora_dropout=0.5).double()
    tt.checkpoint(model, tt.RecomputeAll())

    def loss(model):
        return model(input_ids=IDS, use_cache=False).logits.square().sum()

    before = gradients(model, loss)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
    for weight in weights:
        weight.data += 1e-3 * weight.grad / norm
    slope = (gradients(model, loss)["loss"] - before["loss"]) / 1e-3
    assert float(slope) == pytest.approx(float(norm), rel=0.01)


def test_a_weights_hook_sees_its_whole_gradient_once(short_pieces):
    model, seen = in_pieces(language_model()), []
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    loss_with()(model).backward()
    assert len(seen) == 1 and torch.equal(seen[0], weight.grad)


def test_a_part_with_a_hook_inside_or_with_the_users_code_runs_whole(short_pieces):
    class OwnMlp(LlamaMLP):
        def forward(self, x):
            shapes.append(x.shape[:2])
            return super().forward(x)

    model, shapes = in_pieces(language_model()), []
    first, second, _ = model.model.layers
    first.mlp.down_proj.register_forward_hook(lambda _, x, y: shapes.append(y.shape[:2]))
    second.mlp = OwnMlp(model.config)
    loss_with()(model).backward()
    assert shapes == [IDS.shape] * 2
    note = read_notes(model)["pieces"]
    assert "has a hook" in note["LlamaMLP"] and "no library's" in note["OwnMlp"]


@pytest.mark.parametrize(
    "run",
    [
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x.cumsum(1),
        lambda x: x.mT.mT,
        lambda x: x + torch.arange(x.shape[1])[:, None],
        lambda x: (x.view(2, 1, 2) + x).sum(-1).view(1, 2, 2),
        lambda x: x * torch.rand(2),
        lambda x: x * x.square().sum(-1).tolist()[0][0],
        lambda x: torch.zeros(1, 2, 2).add_(x),
        lambda x: x.mul_(2),
        lambda x: x * torch.ones(2, requires_grad=True),
        lambda x: (x, x),
        lambda x: nn.functional.layer_norm(x, (2, 2)),
    ],
)
def test_what_may_mix_tokens_or_keep_a_state_is_not_proved(run):
    with pytest.raises(NotTokenWise):
        trace(nn.Module(), run, torch.ones(1, 2, 2))


def test_an_adapter_that_is_switched_before_backward_is_refused(short_pieces):
    model = with_lora(in_pieces(language_model()))
    loss = loss_with()(model)
    model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(2)
    with pytest.raises(tt.TiersError, match="did not repeat its forward pass"):
        loss.backward()


def test_a_mask_is_made_whole_for_attention_that_cannot_be_cut(short_pieces):
    loss = loss_with(attention_mask=PADDED)
    expected = gradients(language_model(attention_dropout=0.5), loss)
    found = gradients(in_pieces(language_model(attention_dropout=0.5)), loss)
    torch.testing.assert_close(found, expected)


def test_no_tensor_grows_with_the_square_of_the_length():
    model, ids = in_pieces(language_model(num_hidden_layers=1)), tokens(1, 2048)
    with LiveBytes() as live:
        model.model(ids, attention_mask=ids > 10, use_cache=False)[0].sum().backward()
    assert live.largest < 2048**2 // 2


def test_masked_attention_gives_torchs_kernel_no_partial_tile_but_the_last(monkeypatch):
    """torch keeps some MiB for each size of partial tile that it has met, which no plan sees."""
    kernel, sizes = attention.cpu_attention_backward, set()

    def watched(gradient, query, key, *rest, **options):
        sizes.add((query.shape[2] % 64, key.shape[2] % 512))
        return kernel(gradient, query, key, *rest, **options)

    monkeypatch.setattr(attention, "cpu_attention_backward", watched)
    model = in_pieces(language_model("mistral", num_hidden_layers=1, sliding_window=333))
    ids = tokens(1, 1700)
    model.model(ids, attention_mask=ids > 10, use_cache=False)[0].sum().backward()
    assert {(0, 0)} < sizes <= {(0, 0), (0, 1700 % 512), (1700 % 64, 1700 % 512)}


LONG = {"format": "fp32", "batch": 2, "context": 1024, "training": True}


@pytest.fixture(scope="module")
def deep_lm(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=12, num_attention_heads=1)


@pytest.fixture(scope="module")
def least_bytes(deep_lm):
    return tt.plan(deep_lm, ram="4GiB", **LONG).least_ram_bytes


def test_a_plan_offloads_before_it_refuses(deep_lm, least_bytes):
    rooms = least_bytes - 1, least_bytes, "4GiB"
    refused, least, ample = (tt.plan(deep_lm, ram=ram, **LONG) for ram in rooms)
    assert not refused.fits and least.fits and least.least_ram_bytes == least_bytes
    assert least.activation_bytes < ample.activation_bytes
    assert least.file_bytes > least.offloaded_bytes > ample.offloaded_bytes == 0
    capped = tt.plan(deep_lm, ram=least_bytes, disk=least.offloaded_bytes // 2, **LONG)
    assert "Raise disk or ram, or lower batch or context" in capped.problem


# This process has a history, so its memory says nothing of the model's.
@pytest.mark.filterwarnings("ignore::torch_tiers.TiersWarning")
def test_an_offloaded_step_has_the_plain_gradients_and_writes_what_was_planned(
    deep_lm, least_bytes
):
    ids = tokens(2, 1024) % 256

    def loss(model):
        return model(input_ids=ids, attention_mask=ids > 10, labels=ids).loss

    plain = transformers.AutoModelForCausalLM.from_pretrained(deep_lm).train()
    expected = gradients(with_lora(plain, target_modules="all-linear"), loss)
    model = tt.from_pretrained(deep_lm, ram=least_bytes, **LONG)
    found = gradients(with_lora(model, target_modules="all-linear"), loss)
    torch.testing.assert_close(found, expected)
    note = tt.report(model).notes["checkpoint"]
    planned_bytes = tt.plan(deep_lm, ram=least_bytes, **LONG).offloaded_bytes
    assert note["recomputed"] == 0
    assert 0.9 * planned_bytes < note["bytes_offloaded"] <= planned_bytes
