"""A model that generates is not planned for all of its logits, and still gives them."""

import pytest
import torch
import transformers
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.training.loss.lazy_logits import LazyLogits

VOCAB, TOKENS = 50_000, 60


@pytest.mark.parametrize("name", ["whisper", "bart", "t5"])
def test_at_the_least_budget_logits_loss_and_tokens_are_the_plain_models(name, tmp_path):
    plain, inputs = build_tiny(name, vocab_size=VOCAB)
    if name == "bart":
        plain.final_logits_bias.normal_()
    plain.save_pretrained(tmp_path)
    source = {plain.main_input_name: inputs[plain.main_input_name]}
    batch = len(source[plain.main_input_name])
    options = {"format": "fp32", "batch": batch, "context": TOKENS}
    plan = tt.plan(tmp_path, **options)
    assert plan.activation_bytes < batch * TOKENS * VOCAB * 4
    model = tt.from_pretrained(tmp_path, ram=plan.least_ram_bytes, **options)
    ids = torch.randint(3, VOCAB, (batch, 24), generator=torch.Generator().manual_seed(0))

    def continued(model):
        settings = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        generate = transformers.GenerationMixin.generate
        return generate(model, **source, decoder_input_ids=ids, **settings).logits

    torch.testing.assert_close(continued(model), continued(plain))
    with torch.no_grad():
        found, expected = model(**source, labels=ids), plain(**source, labels=ids)
    assert isinstance(found.logits, LazyLogits)
    torch.testing.assert_close(found.loss, expected.loss)
    torch.testing.assert_close(found.logits.clone(), expected.logits)
    with torch.no_grad():
        roomy = tt.from_pretrained(tmp_path, ram="1GiB", **options)
        assert type(roomy(**source, labels=ids).logits) is torch.Tensor
        assert type(tt.materialize(model)(**source, labels=ids).logits) is torch.Tensor


def test_whisper_tiny_fits_in_300_mib_as_int8():
    plan = tt.plan("openai/whisper-tiny", ram="300MiB")
    assert plan.format == "int8" and not plan.disk_bytes


def test_a_batch_of_25_short_prompts_fits_in_200_mib():
    options = {"format": "q4", "dtype": "float32", "batch": 25, "context": 128}
    assert tt.plan("HuggingFaceTB/SmolLM2-135M-Instruct", ram="200MiB", **options).fits
