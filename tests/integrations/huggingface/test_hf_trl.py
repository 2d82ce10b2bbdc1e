"""TRL's trainers, which take a loss of their own over slices of the head's weight."""

import json
import sys
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from tuning_subjects import TOKENS, plain, save_llama, streamed, with_lora
from twins import relative_error, run_python

import torch_tiers as tt
from torch_tiers.integrations.huggingface.loss import use_chunked_loss

RUN = """
import json, warnings
import datasets, peft, torch, transformers, trl
import torch_tiers as tt
from torch_tiers import hardware

name, (kind, context, output) = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1:]
warnings.simplefilter("error", tt.TiersWarning)
text = " ".join(f"Then came day {day}." for day in range(200))
if kind == "SFT":
    batch, row = 1, {"text": text}
else:
    batch, row = 2, {"prompt": "Count the days.", "chosen": " " + text, "rejected": " " + text[17:]}
Trainer, data = getattr(trl, kind + "Trainer"), datasets.Dataset.from_list([row] * 2)
arguments = getattr(trl, kind + "Config")(
    output, max_steps=2, per_device_train_batch_size=1, max_length=int(context),
    use_cpu=True, bf16=False, report_to=[], save_strategy="no", disable_tqdm=True,
)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
options = dict(format="q4", dtype="float32", batch=batch, context=int(context), training=True)
budget = tt.plan(name, **options).least_ram_bytes

start = hardware.restart_peak()
model = tt.from_pretrained(name, ram=budget, progress=False, **options)
lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
trainer = Trainer(
    model, args=arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora
)
trainer.train()
has_learnt = all(w.any() for name, w in model.named_parameters() if "lora_B" in name)
rise = hardware.peak_resident_bytes() - start
print(json.dumps([budget, rise, tt.report(model).peak_bytes, has_learnt]))
"""


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not func.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def test_trls_loss_keeps_to_the_chunk_size_and_to_its_value(tmp_path):
    from trl.trainer.utils import add_fused_lm_head

    def loss_and_gradients(model):
        add_fused_lm_head(model)
        model = with_lora(model)
        with Largest() as largest:
            loss = model(input_ids=TOKENS[:2], labels=TOKENS[:2], fused_lm_head=True).loss
            loss.backward()
        gradients = [w.grad.flatten() for w in model.parameters() if w.requires_grad]
        return loss, torch.cat(gradients), largest.nbytes

    folder = save_llama(tmp_path, vocab_size=16384, num_hidden_layers=1)
    ours = loss_and_gradients(use_chunked_loss(streamed(folder, "fp32"), "2MiB"))
    theirs = loss_and_gradients(plain(folder))
    assert relative_error(ours[0], theirs[0]) < 1e-5 and relative_error(ours[1], theirs[1]) < 1e-4
    assert ours[2] < 1 << 20 and theirs[2] > 2 << 20


def test_a_model_trains_beside_an_earlier_trl(tmp_path, monkeypatch):
    class OfVersion110(torch.autograd.Function):
        @staticmethod
        def forward(ctx, last_hidden, weight, targets, temperature, chunk_size):
            raise NotImplementedError

    utils = types.SimpleNamespace(_ChunkedLogProbFunction=OfVersion110)
    model = plain(save_llama(tmp_path, num_hidden_layers=1))
    expected = model(input_ids=TOKENS[:1], labels=TOKENS[:1]).loss
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", utils)
    loss = use_chunked_loss(model)(input_ids=TOKENS[:1], labels=TOKENS[:1]).loss
    assert relative_error(loss, expected) < 1e-5 and utils._ChunkedLogProbFunction is OfVersion110


def test_a_trl_that_lacks_the_private_name_is_refused(tmp_path, monkeypatch):
    from trl.trainer import utils

    model = use_chunked_loss(plain(save_llama(tmp_path, num_hidden_layers=1)))
    monkeypatch.delattr(utils, "_ChunkedLogProbFunction")
    with pytest.raises(tt.TiersError, match="cannot be held to the budget"):
        model.get_output_embeddings()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="resets the peak through /proc")
@pytest.mark.parametrize(("kind", "context"), [("SFT", 512), ("DPO", 256)])
def test_a_trainer_stays_within_the_least_budget(kind, context, tmp_path):
    printed = run_python(RUN, kind, context, tmp_path, timeout=900)
    budget, rise, reported, has_learnt = found = json.loads(printed.splitlines()[-1])
    print(kind, found)
    assert reported <= budget and rise <= budget and has_learnt
