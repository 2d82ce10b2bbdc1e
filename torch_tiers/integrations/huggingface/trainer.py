"""transformers' `Trainer`, for models whose own weights are trained on the tiers."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from torch_tiers._base.transformers_private import TrainerHooks
from torch_tiers.errors import StorageError
from torch_tiers.quant.tensor import WeightTensor, whole_weight
from torch_tiers.storage import StoredFile, staged_folder
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME, read_file
from torch_tiers.training import AdamW
from torch_tiers.training.optim import optimizer_file

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# What a checkpoint has beside the model and the trainer's state, unless `save_only_model` is set.
_TRAINING_STATE = "optimizer*", SCHEDULER_NAME, "rng_state*.pth"


class Trainer(TrainerHooks, transformers.Trainer):
    """Trains with `tt.AdamW` in place of torch's, and saves and resumes within the budget.

    Adapters need none of this: transformers' own `Trainer` does for them.

        Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=True)
    """

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        if cls is not torch.optim.AdamW:
            return cls, options
        return AdamW, {k: v for k, v in options.items() if k not in ("fused", "foreach")}

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> Any:
        """As transformers', but `True` passes over a checkpoint whose saving was cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = (
                _last_whole_checkpoint(Path(self.args.output_dir or "")) or True
            )
        elif resume_from_checkpoint and not _is_whole(Path(resume_from_checkpoint)):
            raise StorageError(
                f"{resume_from_checkpoint} is no checkpoint that was saved to its end. Name an "
                "earlier one, or pass resume_from_checkpoint=True."
            )
        return super().train(resume_from_checkpoint, *args, **options)

    def save_model(self, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        """A checkpoint begins with the model, so an older one of that name ends here."""
        is_checkpoint = self.is_in_train and _CHECKPOINT.fullmatch(Path(output_dir or "").name)
        if output_dir and is_checkpoint:
            if self.args.should_save and Path(output_dir).exists():
                stale = TRAINER_STATE_NAME, SCALER_NAME, *_TRAINING_STATE
                with staged_folder(output_dir, TRAINER_STATE_NAME, stale):
                    pass
            self.accelerator.wait_for_everyone()
        super().save_model(output_dir, *args, **options)

    def _own_optimizer(self) -> AdamW | None:
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer if isinstance(optimizer, AdamW) and not self.is_fsdp_enabled else None

    def _save_own_optimizer(self, folder: str) -> bool:
        if (optimizer := self._own_optimizer()) is None or self.lr_scheduler is None:
            return False
        if self.args.should_save:
            optimizer.save(folder)
            torch.save(self.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))
        return True

    def _load_own_optimizer(self, folder: str) -> bool:
        if not Path(folder, optimizer_file.NAME).exists():
            return False
        if (optimizer := self._own_optimizer()) is None or self.lr_scheduler is None:
            raise StorageError(f"{folder} was trained with tt.AdamW. Resume with it too.")
        optimizer.load(folder)
        schedule = torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(schedule)
        return True

    def _load_own_weights(self, folder: str, model: Any) -> bool:
        """Copies in the weights that our `save_pretrained` wrote. False if there are none."""
        paths = [Path(folder, name) for name in (WEIGHTS_NAME, "model.safetensors")]
        path = next((path for path in paths if path.exists()), None)
        if path is None or not any(isinstance(t, WeightTensor) for t in model.parameters()):
            return False
        tensors = read_file(StoredFile(path))
        own = model.state_dict(keep_vars=True)
        sources = {id(own[name]): values for name, values in tensors.items() if name in own}
        if missing := [name for name, tensor in own.items() if id(tensor) not in sources]:
            raise StorageError(f"{path} has no {missing[0]}. Resume the model that wrote it.")
        targets = {id(tensor): tensor for tensor in own.values()}
        with torch.no_grad():
            for key, values in sources.items():
                weight, saved = whole_weight(targets[key]), whole_weight(values)
                if weight and saved and weight.layout == saved.layout:
                    # `copy_` would round a weight that is stored wider than it computes.
                    weight.take(saved)
                else:
                    targets[key].copy_(values)
        return True


def _last_whole_checkpoint(output: Path) -> str | None:
    """None if there is no checkpoint at all."""
    names = (_CHECKPOINT.fullmatch(path.name) for path in output.glob("*/"))
    folders = [output / name[0] for name in sorted(filter(None, names), key=lambda n: -int(n[1]))]
    whole = next(filter(_is_whole, folders), None)
    if folders and whole is None:
        raise StorageError(
            f"No checkpoint in {output} was saved to its end. Train without resume_from_checkpoint."
        )
    return None if whole is None else str(whole)


def _is_whole(checkpoint: Path) -> bool:
    """The trainer's state is written last. A deletion that is cut short may leave any files."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return len({any(checkpoint.glob(pattern)) for pattern in _TRAINING_STATE}) == 1
