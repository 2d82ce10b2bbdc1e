"""What checkpoints call the weights of a head for multi-token prediction (MTP)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_T = TypeVar("_T")
BLOCK = "model.layers.0."
JOINING = "model.eh_proj.weight"
"""The head's own names, for its block and for the weight that joins its two inputs."""


@dataclass(frozen=True)
class MtpNames:
    setting: str
    """The entry of the config that counts the heads. Only the first head is used."""
    starts: Mapping[str, str]
    """By the start of a name in the head, that in a checkpoint. The first match counts."""

    @classmethod
    def of(cls, config: Any) -> MtpNames:
        """Qwen has a prefix for the head. DeepSeek and GLM store it as a block after the last."""
        config = _of_text(config)
        if config.model_type.startswith("qwen"):
            setting, prefix, block = "mtp_num_hidden_layers", "mtp.", "mtp.layers.0."
            parts = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        else:
            setting = "num_nextn_predict_layers"
            prefix = block = f"model.layers.{getattr(config, 'num_hidden_layers', 0)}."
            parts = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        pairs = zip(("enorm", "hnorm", "eh_proj", "norm"), parts, strict=True)
        starts = {f"model.{own}.": f"{prefix}{stored}." for own, stored in pairs}
        return cls(setting, starts | {BLOCK: block})

    def is_declared(self, config: Any) -> bool:
        """Whether the config speaks of a head. Many that do have lost its weights in tuning."""
        return bool(getattr(_of_text(config), self.setting, 0))

    def is_among(self, names: Iterable[str]) -> bool:
        return self.stored(JOINING) in names

    def stored(self, own: str) -> str:
        start = next(start for start in self.starts if own.startswith(start))
        return self.starts[start] + own.removeprefix(start)

    def split(self, tensors: Mapping[str, _T]) -> tuple[Mapping[str, _T], dict[str, _T]]:
        """The model's tensors, and the head's by its own names."""
        if not self.is_among(tensors):
            return tensors, {}
        rest, head, starts = {}, {}, self.starts.items()
        for name, tensor in tensors.items():
            found = (own + name.removeprefix(x) for own, x in starts if name.startswith(x))
            if (own := next(found, None)) is None:
                rest[name] = tensor
            else:
                head[own] = tensor
        return rest, head


def _of_text(config: Any) -> Any:
    """`get_text_config` refuses a model with several parts for text, and none such has a head."""
    return getattr(config, "text_config", None) or config
