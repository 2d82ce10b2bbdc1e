"""Writing a language model as one GGUF file, for llama.cpp and what is built on it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.gguf.preview import preview
from torch_tiers.checkpoints.gguf.writer import writing
from torch_tiers.errors import FormatError, StorageError, TiersWarning
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture
from torch_tiers.integrations.huggingface.gguf.config import architecture_of, write_keys
from torch_tiers.integrations.huggingface.gguf.config_check import check_config
from torch_tiers.integrations.huggingface.gguf.generation import sampling_keys, with_ends
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.mtp import head_links, with_head
from torch_tiers.integrations.huggingface.gguf.tensor_names import HEAD, Links
from torch_tiers.integrations.huggingface.gguf.tensors_out import (
    Outgoing,
    can_hold,
    fillers,
    type_keys,
)
from torch_tiers.integrations.huggingface.gguf.vocabulary_keys import (
    NO_VOCABULARY,
    copied_keys,
    model_name,
    tokenizer_keys,
)
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.mtp_names import MtpNames
from torch_tiers.integrations.huggingface.source.tokenizer import NoTokenizer
from torch_tiers.integrations.huggingface.traits import Traits
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite

# Measured while a tokenizer is loaded, described and read back: 2,000 for SmolLM2's, 2,300 for
# Llama 3's, and up to this for SentencePiece, which has two merges a token.
_BYTES_PER_TOKEN = 2700


@dataclass(frozen=True)
class GgufExport:
    """A file that is to be written. Making one refuses a model that GGUF cannot hold."""

    path: Path
    architecture: Architecture
    links: Links
    """By the names that the parameters have in this model."""
    listed: Mapping[str, str]
    """Likewise, the key of each buffer that the file holds as a list."""
    traits: Traits
    name: str
    vocabulary_bytes: int
    """The memory that it takes to write the tokenizer."""

    @classmethod
    def of(cls, model: Any, path: PathLike, traits: Traits) -> GgufExport:
        """No weight is read, and no tokenizer."""
        if (path := as_path(path)).is_dir():
            raise StorageError(f"{path} is a folder. Choose another name for the file.")
        config = model.config.get_text_config()
        architecture = architecture_of(config)
        links, listed = _links_of(model, architecture)
        name = Path(traits.source.name if traits.source else path).name.removesuffix(".gguf")
        nbytes = config.vocab_size * _BYTES_PER_TOKEN // (4 if traits.gguf else 1)
        file = cls(path, architecture, links, listed, traits, name, nbytes)
        file._settings(model)
        return file

    def allows(self, name: str, layout: Layout) -> bool:
        """Whether the file can hold this weight in this packed layout."""
        return name not in self.links or can_hold(self.links[name], layout)

    def check_vocabulary(self, model: Any) -> None:
        """Raises what `write` would, for a caller who has long work to do before that."""
        self._vocabulary(_token_count(model), may_grow=True)
        trim_heap()

    def write(self, model: Any, contents: FileContents, progress: bool | None) -> FileContents:
        """Returns the weights as the file has them."""
        keys, settings = self._settings(model)
        links = self.links
        names = MtpNames.of(model.config)
        if self.architecture.has_draft_head and names.is_among(contents.tensors):
            of_head = head_links(self.architecture, model.config.get_text_config())
            links = links | {names.stored(name): link for name, link in of_head.items()}
            keys = with_head(keys, self.architecture)
        weights = self._outgoing(contents, links, settings)
        total_bytes = sum(weight.nbytes for weight in weights)
        for name, key in self.listed.items():
            values = plain_values(contents.tensors[name].tensor).tolist()
            keys[f"{self.architecture.name}.{key}"] = list(map(np.uint64, values))
        keys |= {"general.type": "model", **type_keys(weights)}
        keys |= self._vocabulary(_token_count(model))
        if keys.items() >= NO_VOCABULARY.items():
            message = "This model has no tokenizer, so llama.cpp can give the GGUF file only ids."
            warnings.warn(message, TiersWarning, stacklevel=4)
        trim_heap()
        declared = {name: each for weight in weights for name, each in weight.declared.items()}
        declared |= fillers(self.architecture.idle_tensors(model.config.get_text_config()))
        with (
            writing(self.path, keys, declared) as write,
            progress_bar("Writing", total_bytes, progress) as advance,
        ):
            for weight in weights:
                for nbytes in weight.write(write):
                    advance(nbytes)
        if widened := [weight for weight in weights if weight.is_widened]:
            warnings.warn(
                f"GGUF cannot hold {len(widened)} of the weights as they are packed, such as "
                f"{widened[0].name}, so they are written in a wider type. For a smaller file, "
                "convert the original model.",
                TiersWarning,
                stacklevel=4,
            )
        written = {x.name: TensorToWrite(x.tensor, x.layout) for x in weights}
        return FileContents(written, {}, contents.metadata)

    def _settings(self, model: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The keys and tensors for its config and its sampling. Raises if they would lose any."""
        config, own = model.config.get_text_config(), model.state_dict()
        keys, vectors = write_keys(config, self.architecture)
        keys |= sampling_keys(self.traits.generation_config, config.max_position_embeddings)
        shapes = {
            stored: shape
            for name, link in self.links.items()
            for stored, shape in link.file_shapes(own[name].shape).items()
        }
        check_config(config, self.architecture, preview(self.path, keys, shapes, vectors))
        return keys, vectors

    def _vocabulary(self, vocab_size: int, may_grow: bool = False) -> dict[str, Any]:
        """The keys of the tokenizer and of the end tokens. An adapter may yet grow a vocabulary."""
        name = model_name(self.name, None)
        if self.traits.gguf is not None:
            metadata = self.traits.gguf.checkpoint.metadata
            keys = {"general.name": metadata.text("general.name", name)}
            keys |= copied_keys(metadata, vocab_size)
        elif (tokenizer := self._tokenizer()) is None:
            keys = {"general.name": name, **NO_VOCABULARY}
        else:
            if may_grow and self.traits.adapter is not None:
                vocab_size = max(vocab_size, len(tokenizer))
            keys = tokenizer_keys(tokenizer, vocab_size, self.path, self.name)
        return with_ends(keys, [end for end in self.traits.end_tokens if 0 <= end < vocab_size])

    def _tokenizer(self) -> Any:
        """None if the model has none. One that it has and that does not load is not left out."""
        try:
            return self.traits.tokenizer()
        except NoTokenizer:
            source = self.traits.source
            names = source.repository.known_names() if source else []
            has_files = any(file_names.matches(name, file_names.VOCABULARY) for name in names)
            if has_files or self.traits.has_own_tokenizer:
                raise
            return None

    def _outgoing(
        self, contents: FileContents, links: Links, settings: Mapping[str, torch.Tensor]
    ) -> list[Outgoing]:
        """`settings` are the tensors that stand for parts of the config."""
        entries = dict(contents.tensors)
        for alias, name in contents.aliases.items():
            is_head = alias in self.links and self.links[alias].names == ("output.weight",)
            if not (is_head and self.architecture.can_tie):
                entries[alias] = entries[name]
        vectors = (Link((name,), is_matrix=False, is_packable=False) for name in settings)
        links = {**{link.names[0]: link for link in vectors}, **links}
        entries |= {name: TensorToWrite(tensor) for name, tensor in settings.items()}
        return [
            each
            for name, link in links.items()
            if name in entries
            for each in Outgoing.all_of(name, link, entries[name].tensor, entries[name].layout)
        ]


def _token_count(model: Any) -> int:
    """A model may have rows past those that it gives logits for."""
    config = model.config.get_text_config()
    return int(getattr(config, "unpadded_vocab_size", None) or config.vocab_size)


def _links_of(model: Any, architecture: Architecture) -> tuple[Links, dict[str, str]]:
    """The language model may be a part of one that also sees or hears."""
    modules = {module: name for name, module in model.named_modules()}
    head, decoder = model.get_output_embeddings(), model.get_decoder()
    if head is None or model.config.is_encoder_decoder:
        raise FormatError(
            f"GGUF holds a model that continues a text, not {type(model).__name__}. "
            "Write a folder instead."
        )
    if model.is_remote_code():
        raise FormatError(
            f"{type(model).__name__} comes with its own code, and llama.cpp would run its plain "
            f"{architecture.name} instead. Drop trust_remote_code, or write a folder."
        )
    if head in decoder.children():
        decoder = decoder.get_submodule(architecture.base)  # Llama 4 calls all of it the decoder.
    own = {f"{architecture.base}.{name}": name for name in decoder.state_dict()}
    names = {usual: f"{modules[decoder]}.{name}" for usual, name in own.items()}
    names |= {HEAD.replace("weight", name): f"{modules[head]}.{name}" for name in head.state_dict()}
    known = architecture.links(model.config.get_text_config())
    keys = architecture.listed_buffers(model.config.get_text_config())
    unknown = [name for usual, name in names.items() if usual not in known and usual not in keys]
    left = sorted(model.state_dict().keys() - names.values())
    # Only what sees or hears may stay behind, since no text passes through it.
    if unknown := unknown + (left if model.config.get_text_config() is model.config else []):
        raise FormatError(
            f"GGUF has no place for {unknown[0]}. If it belongs to an adapter, save that and run "
            "`torch-tiers convert MODEL out.gguf --adapter FOLDER`."
        )
    if left:
        message = f"The GGUF file has only the language model, and not {left[0]} or its like."
        warnings.warn(message, TiersWarning, stacklevel=5)
    links = {name: known[usual] for usual, name in names.items() if usual in known}
    return links, {names[usual]: key for usual, key in keys.items()}
