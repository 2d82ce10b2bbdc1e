"""Reading the folder that peft writes for a LoRA or DoRA adapter."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.integrations.peft.rounding import Rounding, read_config, read_tensors
from torch_tiers.integrations.peft.starts import STARTS, work_bytes

_PREFIX = "base_model.model."
_PARTS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# With these the adapter is not a sum with the weights, and its tensors' names do not show it.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "kasa_config",
    "num_virtual_tokens",
    "use_bdlora",
    "use_qalora",
)
# Their layers do not work without peft's own model around them.
_WRAPPED_KINDS = ("ADAPTION_PROMPT", "POLY", "XLORA")
# Other starts, such as PiSSA's, move a part of the weights into the adapter.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_WRAPPERS = ("base_layer", "original_module", "token_adapter")
_COPY = re.compile(r"\.modules_to_save(\.[^.]+(?=\.))?")
TOKENS = ".trainable_tokens_delta"
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LAST_LAYERS = ("score", "classifier", "classifier.out_proj", "qa_outputs")
_WAY_OUT = "Load it with peft over a model from from_pretrained, and call merge_and_unload."


@dataclass(frozen=True)
class LowRank:
    """A weight gains a multiple of `up @ down`. With a `magnitude`, it then takes that norm."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    updates: dict[str, LowRank]
    """By peft's layer. Those of one module's parameters are nested, each in a `base_layer`."""
    whole: dict[str, torch.Tensor]
    """By name, the tensors that replace the model's, and what is tied to them.

    An adapter of another kind than LoRA has its own tensors here too.
    """
    copies: dict[str, torch.Tensor]
    """Those of `modules_to_save`. What was tied to one keeps the old values."""
    tokens: dict[str, torch.Tensor]
    """By module, the rows of its `trainable_token_indices`."""
    rounding: Rounding | None

    @classmethod
    def open(cls, adapter_folder: PathLike) -> Adapter:
        folder = as_path(adapter_folder)
        config = read_config(folder)
        _check_kind(config, folder)
        parts: dict[str, dict[str, torch.Tensor]] = {}
        whole: dict[str, torch.Tensor] = {}
        copies: dict[str, torch.Tensor] = {}
        tokens = {}
        copied, is_lora = config.get("modules_to_save") or (), config["peft_type"] == "LORA"
        for key, tensor in read_tensors(folder).items():
            holder, marker, rest = key.removeprefix(_PREFIX).partition(".lora_")
            name = copied_name(key)
            if TOKENS in name:
                tokens[name.partition(TOKENS)[0]] = tensor
            elif not (marker and is_lora):
                is_copy = ".original_module." not in key and any(f"{x}." in name for x in copied)
                (copies if is_copy or is_in_copy(key) else whole)[name] = tensor
            elif (part := _PARTS.get(f"lora_{rest}")) is None:
                raise FormatError(f"{key} in {folder} is not part of LoRA or DoRA. {_WAY_OUT}")
            elif not tensor.isfinite().all():
                raise FormatError(f"{key} in {folder} holds NaN or infinity. Use an earlier one.")
            else:
                parts.setdefault(holder, {})[part] = tensor.float()
        updates = {name: _low_rank(name, each, config, folder) for name, each in parts.items()}
        return cls(folder, config, updates, whole, copies, tokens, Rounding.read(folder))

    @property
    def is_lora(self) -> bool:
        return bool(self.config["peft_type"] == "LORA")

    def check_mergeable(self) -> None:
        if not self.is_lora:
            raise _not_lora(self.folder, f"peft_type={self.config['peft_type']!r}")

    @property
    def start(self) -> str | None:
        """The one of `STARTS` that has changed the base, if any."""
        start = str(self.config.get("init_lora_weights")).lower()
        return start if start in STARTS else None

    def start_bytes(self) -> int:
        """The memory that repeating the start takes."""
        shapes = ((len(x.up), x.down.shape[1]) for x in self.updates.values())
        return max((work_bytes(self.start, *x) for x in shapes), default=0) if self.start else 0

    def load_options(self) -> dict[str, Any]:
        """The keywords of `from_pretrained` that give a base the head that the adapter trained."""
        import transformers

        saved = self.whole | self.copies
        trained_as = str((self.config.get("auto_mapping") or {}).get("base_model_class"))
        by_class = next((kind for kind in _HEADS.values() if trained_as.endswith(kind)), None)
        kind = _HEADS.get(self.config.get("task_type") or "", by_class)
        if kind is None and "score.weight" in saved:
            kind = _HEADS["SEQ_CLS"]
        if kind is None:
            return {}
        last = [saved[name] for x in _LAST_LAYERS if (name := f"{x}.weight") in saved]
        labels = {"num_labels": len(last[0])} if last else {}
        return {"model_class": getattr(transformers, f"AutoModel{kind}"), **labels}

    def vocabulary(self, model: Any) -> dict[str, tuple[int, ...]]:
        """By name, the shapes of the embeddings and the head, if the adapter has resized them."""
        if not (saved := self.whole | self.copies):
            return {}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        tensors = {
            f"{prefix}.{name}": tensor
            for prefix, module in model.named_modules()
            if module in ends
            for name, tensor in module.named_parameters()
        }
        sizes = (len(saved[n]) for n, t in tensors.items() if len(saved.get(n, t)) != len(t))
        if (rows := next(sizes, None)) is None:
            return {}
        covered = {id(tensor) for name, tensor in tensors.items() if name in saved}
        if missing := [name for name, tensor in tensors.items() if id(tensor) not in covered]:
            raise FormatError(
                f"The adapter in {self.folder} is for {rows} tokens, and lacks {missing[0]} of "
                "that size. Save it with save_embedding_layers=True."
            )
        return {name: (rows, *tensor.shape[1:]) for name, tensor in tensors.items()}

    def scale(self, name: str, rank: int) -> float:
        """What multiplies the update of the module or the parameter `name`."""
        patterns = self.config.get("alpha_pattern") or {}
        matches = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
        alpha = next(matches, self.config.get("lora_alpha"))
        if not isinstance(alpha, int | float):
            raise StorageError(f"The config of the adapter in {self.folder} has no lora_alpha.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def token_indices(self, module: str) -> list[int]:
        """Which rows `tokens` has for a module."""
        indices = self.config.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((x for end, x in indices.items() if module.endswith(end)), None)
        if not isinstance(indices, list) or len(indices) != len(self.tokens[module]):
            raise StorageError(f"The adapter in {self.folder} names no tokens for {module}.")
        return indices

    def targets_parameter(self, name: str) -> bool:
        targets = self.config.get("target_parameters") or ()
        return any(name == target or name.endswith(f".{target}") for target in targets)


def plain_name(name: str) -> str:
    """What a module or a tensor is called in a model that peft has not wrapped."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def copied_name(name: str) -> str:
    """As `plain_name`, where a copy of `modules_to_save` has the name of its original."""
    return plain_name(_COPY.sub("", name.removeprefix(_PREFIX)))


def is_in_copy(name: str) -> bool:
    return _COPY.search(name) is not None


def keeps_base(start: object) -> bool:
    """Whether this `init_lora_weights` leaves the base's weights as they are."""
    return str(start).lower() in _STARTS_THAT_KEEP_THE_BASE


def _check_kind(config: dict[str, Any], folder: Path) -> None:
    reasons = [name for name in _UNMERGEABLE if config.get(name) not in (None, False, [])]
    if config.get("peft_type") in (None, *_WRAPPED_KINDS):
        reasons.insert(0, f"peft_type={config.get('peft_type')!r}")
    start = config.get("init_lora_weights", True)
    if not reasons and not keeps_base(start) and str(start).lower() not in STARTS:
        raise FormatError(
            f"The adapter in {folder} has init_lora_weights={start!r}, which changed the base in a "
            "way that its folder does not tell. Call merge_and_unload where it is trained, or save "
            "it with peft's path_initial_model_for_weight_conversion."
        )
    if reasons:
        raise _not_lora(folder, reasons[0])


def _not_lora(folder: Path, setting: str) -> FormatError:
    return FormatError(
        f"The adapter in {folder} has {setting}, so it is not plain LoRA or DoRA. {_WAY_OUT}"
    )


def _low_rank(
    name: str, parts: dict[str, torch.Tensor], config: dict[str, Any], folder: Path
) -> LowRank:
    wanted = {"down", "up", *["magnitude"] * bool(config.get("use_dora"))}
    if not wanted <= parts.keys() or parts["up"].shape[1:2] != parts["down"].shape[:1]:
        raise StorageError(f"The adapter in {folder} has only a part of its tensors for {name}.")
    if "bias" in parts and "magnitude" in parts:
        raise FormatError(f"The adapter in {folder} has both lora_bias and DoRA. {_WAY_OUT}")
    return LowRank(**parts)
