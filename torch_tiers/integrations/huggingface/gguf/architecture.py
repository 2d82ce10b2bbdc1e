"""What has to be known of an architecture to read and write it. `families` has the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import HEAD, Links

Fields = dict[str, Any]
"""The settings of a config, by transformers' names."""


def _nothing(*_: Any) -> dict[str, Any]:
    return {}


def _always(_: Any) -> bool:
    return True


@dataclass(frozen=True)
class Wrapper:
    """A model that sees, where transformers has no class for its language model alone.

    A file holds nothing of what sees, so that is zeros, of sizes that no picture fits.
    """

    model_type: str
    class_name: str
    vision_module: str
    vision_class_name: str
    vision_config: Mapping[str, Any]


@dataclass(frozen=True)
class Architecture:
    """A key is given without the architecture's name, with which it starts in a file."""

    name: str
    model_type: str
    block: Callable[[Any], Links]
    sizes: Mapping[str, str] = field(default_factory=dict)
    """The key of each whole number in the config, beyond those that all architectures have."""
    numbers: Mapping[str, str] = field(default_factory=dict)
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that no key holds, since llama.cpp knows only these values."""
    read: Callable[[ModelKeys, Fields], Fields] = _nothing
    """Gives the settings that are no single key, from the keys and the other settings."""
    write: Callable[[Any], dict[str, Any]] = _nothing
    """Gives the keys of those settings, and any tensor that stands for one."""
    required: Callable[[Any], Fields] = _nothing
    """The settings that a model must have to be written, since llama.cpp ignores their keys."""
    idle_keys: tuple[str, ...] = ()
    """Patterns of the keys that are not read, because they change no result."""
    idle_settings: tuple[str, ...] = ()
    """The settings that need not come back from a file, for the same reason."""
    idle_tensors: Callable[[Any], Mapping[str, tuple[int, ...] | None]] = _nothing
    """Those that a file may have and no model uses. One with a shape is written, as zeros."""
    joined_tensors: Callable[[Any], Mapping[str, Mapping[str, int]]] = _nothing
    """Those of a block that the converter may have joined, with the rows of each part."""
    listed_buffers: Callable[[Any], Mapping[str, str]] = _nothing
    """The key of each buffer of whole numbers that a file holds as a list."""
    reads: Callable[[ModelKeys], bool] = _always
    """A file is read by the first row of its name that says so."""
    writes: Callable[[Any], bool] = _always
    """A config is written by the first row of its type that says so."""
    has_usual_heads: bool = True
    """If not, `read` and `write` see to the heads' sizes, the rotation and the norms' epsilon."""
    epsilon: str = "rms_norm_eps"
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    rotates_part: bool = False
    """Whether the rotation may cover only the first features of a head."""
    gates_queries: bool = False
    """Whether the queries' weight also makes a gate, and so has twice the rows."""
    can_tie: bool = True
    has_draft_head: bool = False
    """Whether a block after the last is a head for multi-token prediction that we can run."""
    outer: Callable[[Any], Links] = tensor_names.outer
    head: Callable[[Any], Link] = lambda _: Link(("output.weight",))
    wrapper: Wrapper | None = None
    base: str = "model"
    blocks: str = "layers"

    def links(self, config: Any) -> Links:
        """Every parameter that a model of this config might have, by its name."""
        found = {f"{self.base}.{name}": link for name, link in self.outer(config).items()}
        block = self.block(config)
        for index in range(config.num_hidden_layers):
            start = f"{self.base}.{self.blocks}.{index}"
            found |= {f"{start}.{name}": link.in_block(index) for name, link in block.items()}
        return found | {HEAD: self.head(config)}
