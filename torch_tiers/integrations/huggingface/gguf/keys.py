"""The keys that a GGUF file has under its architecture's name, none of which may go unread."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch_tiers.checkpoints.gguf.metadata import REQUIRED, Metadata, Unread
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.errors import FormatError
from torch_tiers.storage.failures import damaged, quoted

REMEDY = "Load the model that it was made from."

_IDLE = (
    # These are of what sees or hears, or of an embedding model's output.
    *("vision.*", "audio.*", "mm.*", "image_token_*", "vision_*_token_id", "spatial_merge_size"),
    *("n_deepstack_layers", "pooling_type"),
    # These repeat a size. Where one is wrong, so is a tensor's shape.
    *("vocab_size", "*feed_forward_length", "expert_count", "expert_used_count"),
    *("expert_shared_count", "attention.key_length*", "attention.value_length*"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    *("ssm.time_step_rank", "tensor_data_layout"),
    # Converters copy these from any config, and they count only where they are read.
    *("attention.layer_norm_epsilon", "rope.scaling.finetuned", "rope.scaling.yarn_beta_*"),
    *("rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"),
    "rope.scaling.yarn_attn_factor",
)
# With these values, a key asks for nothing.
_NEUTRAL = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (False,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_ROTATED_WEIGHTS = "prism.hadamard."


class _Watched(Mapping[str, Any]):
    """Remembers whose values were asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class ModelKeys(Metadata):
    """No size may pass the largest in the file's tensors, which bounds all that is built on it."""

    def __init__(self, checkpoint: GgufCheckpoint, architecture: str) -> None:
        self._watched = _Watched(checkpoint.metadata.values)
        super().__init__(checkpoint.metadata.path, self._watched, f"{architecture}.")
        self.checkpoint = checkpoint
        self._most = max((max(x.shape) for x in checkpoint.tensors.values()), default=0)

    def size(self, key: str, default: Any = REQUIRED, least: int = 1) -> Any:
        """A list has it for each layer, and 0 for those that have no such part."""
        if not self.is_list(key):
            return self.count(key, default, least, self._most)
        sizes = set(self.whole_numbers(key)) - {0} or {0}
        if len(sizes) > 1:
            raise self.unsupported(f"layers that differ in {self.prefix}{key}")
        if not least <= min(sizes) <= self._most:
            raise self.wrong(key, f"sizes from {least:,} to {self._most:,}")
        return min(sizes)

    def sizes(self, key: str, layers: int, default: Any = REQUIRED) -> list[int]:
        """That of each layer, whether or not the file has a list."""
        if not self.is_list(key):
            return [self.size(key, default, least=0)] * layers
        sizes = self.whole_numbers(key)[:layers]
        if len(sizes) < layers or not all(0 <= size <= self._most for size in sizes):
            raise self.wrong(key, f"{layers:,} sizes of at most {self._most:,}")
        return sizes

    def is_list(self, key: str) -> bool:
        value = self.checkpoint.metadata.values.get(self.prefix + key)
        return isinstance(value, Unread) and value.count is not None

    def expect(self, key: str, *allowed: Any) -> None:
        """Raises if the file has the key with any other value."""
        if key in self and self.get(key) not in allowed:
            raise self.unsupported(f"{self.prefix}{key} = {quoted(self.get(key))}")

    def has_tensor(self, name: str) -> bool:
        """`name` may have a star for the number of a block."""
        return bool(fnmatch.filter(self.checkpoint.tensors, name))

    def matrix(self, name: str) -> tuple[int, int]:
        """The rows and columns of the first tensor with such a name."""
        tensors = self.checkpoint.tensors
        shapes = (tensors[found].shape for found in fnmatch.filter(tensors, name))
        if len(shape := next(shapes, ())) < 2:
            raise damaged(self.path, f"it lacks the matrix {name}")
        return shape[-2], shape[-1]

    def unsupported(self, what: str) -> FormatError:
        return FormatError(f"{self.path} has {what}, which torch_tiers cannot obey. {REMEDY}")

    def check_all_read(self, idle: Iterable[str]) -> None:
        """Raises for a key that nothing has read, unless it is known to change no result."""
        patterns = *_IDLE, *idle
        if any(key.startswith(_ROTATED_WEIGHTS) for key in self.values):
            raise self.unsupported(f"weights that need rotated inputs ({_ROTATED_WEIGHTS}*)")
        for key in self:
            is_read = self.prefix + key in self._watched.asked
            if is_read or any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns):
                continue
            if key not in _NEUTRAL:
                raise FormatError(
                    f"{self.path} has the key {quoted(self.prefix + key)}, which torch_tiers does "
                    f"not know, and which may change what the model computes. {REMEDY}"
                )
            self.expect(key, *_NEUTRAL[key])
