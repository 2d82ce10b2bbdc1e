import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training_subjects import (
    LiveBytes,
    assert_identical,
    gradients,
    language_model,
    tokens,
    with_lora,
)

from torch_tiers._base.notes import read_notes
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.loss import remove_chunked_loss, use_chunked_loss
from torch_tiers.training import NoCheckpoint, RecomputeAll, checkpoint
from torch_tiers.training.loss.lazy_logits import lazy_logits

CHUNK = "16KiB"
IDS = tokens()
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)


def loss_of(model):
    return model(input_ids=IDS, labels=LABELS).loss


def assert_same_loss(model, loss_of=loss_of, **tolerance):
    expected = gradients(model, loss_of)
    torch.testing.assert_close(
        gradients(use_chunked_loss(model, CHUNK), loss_of), expected, equal_nan=True, **tolerance
    )
    (note,) = (read_notes(m)["loss"] for m in model.modules() if "loss" in read_notes(m))
    assert json.loads(json.dumps(note)) == note
    return note


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("phi", {}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {}),
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True}),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(kind, options):
    note = assert_same_loss(language_model(kind, **options))
    assert note["chunked"]
    assert note["chunk_tokens"] < 10


def test_an_encoder_decoders_loss_is_chunked():
    import transformers

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=300, decoder_start_token_id=0, **sizes)
    assert assert_same_loss(transformers.T5ForConditionalGeneration(config).train())["chunked"]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": LABELS, "num_items_in_batch": torch.tensor(100)},
        {"labels": LABELS, "shift_labels": LABELS.flip(1)},
        {"labels": torch.full_like(IDS, -100)},
    ],
    ids=["items", "shifted", "all ignored"],
)
def test_the_arguments_of_the_loss_keep_their_meaning(options):
    assert assert_same_loss(language_model(), lambda m: 3 * m(IDS, **options).loss)["chunked"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_gradients_agree_to_half_precision(dtype):
    def scaled(model):
        with torch.autocast("cpu", dtype):
            return 1024 * loss_of(model)

    model = language_model()
    expected = gradients(model, scaled)
    found = gradients(use_chunked_loss(model, CHUNK), scaled)
    assert read_notes(model)["loss"]["chunked"]
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 2 * torch.finfo(dtype).eps * value.norm(), name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "lora on the head", "dora on the head", "head trained whole"],
)
def test_adapters_get_the_same_gradients(options):
    assert assert_same_loss(with_lora(language_model(), **options))["chunked"]


def test_adapters_may_come_after():
    options = {"target_modules": ["v_proj", "lm_head"]}
    base = use_chunked_loss(language_model(), CHUNK)
    loss_of(base)
    found = gradients(with_lora(base, **options), loss_of)
    torch.testing.assert_close(found, gradients(with_lora(language_model(), **options), loss_of))
    assert read_notes(base)["loss"]["chunked"]


def test_the_logits_never_exist_whole():
    model, ids = language_model(vocab_size=8192, num_hidden_layers=1), tokens(4, 128)
    logits_bytes = ids.numel() * 8192 * 4
    use_chunked_loss(model, "1MiB")
    with LiveBytes() as live:
        output = model(ids, labels=ids)
        output.loss.backward()
    assert output.logits.shape == (4, 128, 8192)
    assert live.largest == model.lm_head.weight.nbytes
    assert live.peak < logits_bytes / 2


def test_logits_that_are_used_have_their_values_and_gradients():
    def with_penalty(model):
        output = model(IDS, labels=LABELS)
        return output.loss + output.logits.logsumexp(-1).square().mean()

    assert "logsumexp" in assert_same_loss(language_model("granite"), with_penalty)["reason"]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("strategy", [NoCheckpoint(), RecomputeAll()])
@pytest.mark.parametrize("is_tied", [False, True])
def test_logits_that_go_into_a_custom_function_give_each_gradient_once(is_tied, strategy):
    def with_penalty(model):
        output = model(IDS, labels=LABELS)
        return output.loss + Doubling.apply(output.logits).square().mean()

    assert_same_loss(
        checkpoint(language_model(tie_word_embeddings=is_tied), strategy), with_penalty
    )


def test_a_weight_that_the_head_reads_from_elsewhere_gets_its_gradient():
    class Head(nn.Module):
        def forward(self, hidden):
            return hidden @ model.model.embed_tokens.weight.T

    model = language_model()
    model.lm_head = Head()
    assert assert_same_loss(model)["chunked"]


@pytest.mark.parametrize("fused", [False, True])
def test_logits_read_after_the_head_has_changed_are_refused(fused):
    model = use_chunked_loss(language_model())
    output = model(IDS, labels=LABELS)
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=fused).step()
    with pytest.raises(TiersError, match="before the optimizer steps"):
        output.logits.argmax(-1)


def test_a_loss_of_another_kind_is_taken_whole_and_says_so():
    model = language_model()
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1
    )
    note = assert_same_loss(model, rtol=0, atol=0)
    assert note == {"chunked": False, "reason": "cross_entropy needs the logits whole"}


def test_a_label_beyond_the_vocabulary_raises_as_in_torch():
    with pytest.raises(IndexError, match="out of bounds"):
        use_chunked_loss(language_model())(IDS, labels=IDS + 300)


def test_calls_without_labels_or_gradients_give_plain_logits():
    model = use_chunked_loss(language_model())
    assert type(model(IDS).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model(IDS, labels=LABELS).logits) is torch.Tensor


def test_a_training_call_keeps_a_kv_cache_only_if_it_asks():
    model = use_chunked_loss(language_model())
    assert model(IDS, labels=LABELS).past_key_values is None
    assert model(IDS, labels=LABELS, use_cache=True).past_key_values.get_seq_length() == 24


def test_the_chunked_cross_entropy_passes_gradcheck():
    def loss(hidden, weight, bias):
        logits = lazy_logits(lambda x: F.linear(x, weight, bias), [weight, bias], hidden, 300, note)
        return F.cross_entropy((logits / 2).tanh()[:, :-1].reshape(-1, 5), targets)

    torch.manual_seed(0)
    note, targets = {}, torch.tensor([0, 4, -100, 2, 2, 1])
    shapes = [(2, 4, 3), (5, 3), (5,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(loss, inputs)
    assert note["chunked"]
    assert note["chunk_tokens"] < 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_is_copied_with_the_model_and_removed_without_trace(duplicate):
    model = language_model()
    expected = gradients(model, loss_of)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    loss_of(use_chunked_loss(model))
    twin = duplicate(model)
    remove_chunked_loss(model)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert_identical(gradients(model, loss_of), expected)
    assert type(twin(IDS, labels=LABELS).logits) is not torch.Tensor


def test_a_model_without_a_head_is_refused():
    for model in (language_model().model, nn.Linear(2, 2)):
        with pytest.raises(TiersError, match="no language-model head"):
            use_chunked_loss(model)
