"""A run that is killed at any write resumes from its last checkpoint, to the same bits."""

import sys
from pathlib import Path

import pytest
from twins import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

# `train(folder)` goes on from what the folder holds, and returns the weights.
KILLING = """
import itertools, os, signal, warnings
warnings.simplefilter("error", tt.TiersWarning)
torch.set_num_threads(1)
root, kills, calls, fatal = Path(sys.argv[1]), int(sys.argv[2]), itertools.count(), None

def counted(function):
    def call(*args, **kwargs):
        if next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)
    return call

for name in ("pwrite", "pwritev", "fsync", "rename", "replace"):
    setattr(os, name, counted(getattr(os, name)))
torch.save = counted(torch.save)

expected, total = train(root / "steady"), next(calls)
starts.clear()
for index in range(1, kills + 1):
    if not (child := os.fork()):
        calls, fatal = itertools.count(), total * index // kills - 1
        try:
            train(root / str(index))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    torch.testing.assert_close(train(root / str(index)), expected, rtol=0, atol=0)
print(len(set(starts)), len(cut_short))
"""
LOOP = """
from pathlib import Path
import torch, torch_tiers as tt
starts, cut_short = [], []

def train(folder):
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2)))
    done = max((int(p.parent.name) for p in folder.glob("*/optimizer.safetensors")), default=0)
    starts.append(done)
    cut_short.extend(folder.glob(str(done + 1)))
    if done:
        tt.load(net, folder / str(done))
    tt.offload(net, ram="2GiB", policy=tt.OffloadToDisk(0), offload_folder=folder.parent)
    optimizer = tt.AdamW(net.parameters(), state_format="int8")
    if done:
        optimizer.load(folder / str(done))
    make = tt.training_step(net, optimizer, pool=False, update_in_backward=True)
    step = make(lambda x: net(x).square().mean())
    for index in range(done + 1, 4):
        step(torch.randn(4, 64, generator=torch.Generator().manual_seed(index)))
        tt.save(net, folder / str(index))
        optimizer.save(folder / str(index))
    return [torch.empty(p.shape).copy_(p.detach()) for p in net.parameters()]
"""
TRAINER = """
from pathlib import Path
import torch, transformers, torch_tiers as tt
from torch_tiers.integrations.huggingface.trainer import Trainer
from tuning_subjects import TOKENS, streamed, trainable
starts, cut_short = [], []
streamed(sys.argv[3], "fp32")  # A first conversion's writes are no part of a run.

def train(folder):
    model = streamed(sys.argv[3], "fp32")
    options = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 1, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **options)
    data = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    optimizer = tt.AdamW, {"lr": 1e-3, "state_format": "int8"}
    trainer = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
    starts.append(done := len([*folder.glob("*/trainer_state.json")]))
    cut_short.extend(folder.glob(f"checkpoint-{done + 1}") if done else ())
    trainer.train(resume_from_checkpoint=done > 0)
    return trainable(model)
"""


def test_a_loop_of_ones_own(tmp_path):
    starts, cut_short = map(int, run_python(LOOP + KILLING, tmp_path, 10).split())
    assert starts >= 3 and cut_short


@pytest.mark.slow
def test_the_trainer(tmp_path, tiny_lm):
    here = f"sys.path.insert(0, {str(Path(__file__).parent)!r})"
    printed = run_python(here + TRAINER + KILLING, tmp_path, 6, tiny_lm, timeout=900)
    starts, cut_short = map(int, printed.split()[-2:])
    assert starts >= 3 and cut_short
