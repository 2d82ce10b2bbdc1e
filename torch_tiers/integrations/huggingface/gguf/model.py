"""A GGUF checkpoint as a model of transformers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from torch_tiers.checkpoints.gguf.files import File
from torch_tiers.checkpoints.gguf.header import StoredTensor
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf import rope
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.config import architecture_in, read_fields
from torch_tiers.integrations.huggingface.gguf.dialects import standardized
from torch_tiers.integrations.huggingface.gguf.generation import read_generation_config
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.vocabulary import read_tokenizer
from torch_tiers.storage.failures import damaged, quoted

_OF_THE_WHOLE = "architectures", "dtype", "tie_word_embeddings"
_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")


@dataclass(frozen=True, eq=False)
class GgufModel:
    """`fields` are the settings of its config."""

    checkpoint: GgufCheckpoint
    architecture: Architecture
    fields: Fields

    @classmethod
    def open(cls, file: File, find_part: Callable[[str], File | None]) -> GgufModel:
        return cls.of(GgufCheckpoint.open(file, find_part))

    @classmethod
    def of(cls, checkpoint: GgufCheckpoint) -> GgufModel:
        checkpoint = standardized(checkpoint)
        architecture = architecture_in(checkpoint)
        return cls(checkpoint, architecture, read_fields(checkpoint, architecture))

    def config(self, **overrides: Any) -> tuple[Any, dict[str, Any]]:
        """The config with its overrides applied, and the options that were not overrides."""
        model_type, fields = self.architecture.model_type, dict(self.fields)
        if (wrapper := self.architecture.wrapper) is not None:
            parts = {"text_config": fields, "vision_config": dict(wrapper.vision_config)}
            model_type, fields = wrapper.model_type, parts | {x: fields[x] for x in _OF_THE_WHOLE}
        config_class = transformers.CONFIG_MAPPING[model_type]
        config, unused = config_class.from_dict(fields, return_unused_kwargs=True, **overrides)
        return config, unused

    def generation_config(self) -> Any:
        return read_generation_config(self.checkpoint.metadata, self.fields)

    def tokenizer(self) -> Any:
        """None if the file has no vocabulary."""
        return read_tokenizer(self.checkpoint.metadata, self.fields["vocab_size"])

    def tensors(self) -> dict[str, LazyTensor]:
        """By the model's own names. A tensor that has no place is refused, never left out."""
        whole, _ = self.config()
        config = whole.get_text_config()
        checkpoint = replace(self.checkpoint, tensors=self._separate(config))
        idle = {*rope.TENSORS, *self.architecture.idle_tensors(config)}
        left, used, found = checkpoint.tensors.keys() - idle, set[str](), {}
        for name, link in self.architecture.links(config).items():
            if link.otherwise is not None and left.issuperset(link.otherwise.names):
                link = link.otherwise
            if left.issuperset(link.names):
                found[name] = self._read(link, checkpoint)
                used.update(link.names)
        if left := left - used:
            raise FormatError(
                f"{checkpoint.paths[0]} has {quoted(min(left))}, for which a "
                f"{self.architecture.model_type} model has no place. Load the model that it was "
                "made from."
            )
        return found | self._listed_buffers(config) | self._empty_sight(whole)

    def _listed_buffers(self, config: Any) -> dict[str, LazyTensor]:
        keys, found = self.checkpoint.metadata.under(self.architecture.name), {}
        for name, key in self.architecture.listed_buffers(config).items():
            if not all(0 <= x < 2**63 for x in keys.whole_numbers(key)):
                raise keys.wrong(key, "a list of whole numbers below 2**63")
            found[name] = LazyTensor.of(
                torch.tensor(keys.get(key), dtype=torch.int64, device="cpu")
            )
        return found

    def _empty_sight(self, config: Any) -> dict[str, LazyTensor]:
        if (wrapper := self.architecture.wrapper) is None:
            return {}
        with torch.device("meta"):
            vision = getattr(transformers, wrapper.vision_class_name)(config.vision_config)
        return {
            f"{wrapper.vision_module}.{name}": LazyTensor.of(torch.zeros_like(x, device="cpu"))
            for name, x in vision.state_dict().items()
        }

    def _read(self, link: Link, checkpoint: GgufCheckpoint) -> LazyTensor:
        for name in link.names:
            if ((type := checkpoint.tensors[name].type).name == "I32") != link.is_integer:
                raise damaged(checkpoint.paths[0], f"{name} cannot be of the type {type.name}")
        try:
            return link.read(checkpoint)
        except (RuntimeError, IndexError) as error:
            shape = checkpoint.tensors[link.names[0]].shape
            reason = f"{link.names[0]} has the shape {shape}, which its keys do not allow"
            raise damaged(checkpoint.paths[0], reason) from error

    def _separate(self, config: Any) -> dict[str, StoredTensor]:
        """The tensors of the model's blocks, with those cut apart that only llama.cpp joins."""
        own = {name for link in self.architecture.block(config).values() for name in link.names}
        tensors, joined = self.checkpoint.tensors, self.architecture.joined_tensors(config)
        blocks = self.checkpoint.metadata.count(f"{self.architecture.name}.block_count")
        found = {}
        for name, stored in tensors.items():
            index, rest = match.groups() if (match := _BLOCK.fullmatch(name)) else ("-1", "")
            if config.num_hidden_layers <= int(index) < blocks:
                continue
            module, _, kind = rest.partition(".")
            output = tensors.get(f"blk.{index}.attn_output.weight")
            if module == "attn_qkv" and output is not None and "attn_q.weight" in own:
                queries = output.shape[-1] * (1 + self.architecture.gates_queries)
                keys = (stored.shape[0] - queries) // 2
                shares: Mapping[str, int]
                shares = {"attn_q": queries, "attn_k": keys, "attn_v": keys} if keys > 0 else {}
            else:
                shares = joined.get(module, {})
            if not shares or stored.shape[0] != sum(shares.values()):
                found[name] = stored
                continue
            start = 0
            for part, rows in shares.items():
                found[f"blk.{index}.{part}.{kind}"] = stored.rows(start, start + rows)
                start += rows
        return found
