"""Writing a language model as one GGUF file, for llama.cpp and what is built on it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.gguf.writer import writing
from torch_tiers.errors import FormatError, StorageError, TiersWarning
from torch_tiers.integrations.huggingface.gguf.architectures import Architecture
from torch_tiers.integrations.huggingface.gguf.config import architecture_of, write_keys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import HEAD, Links
from torch_tiers.integrations.huggingface.gguf.tensors_out import Outgoing, can_hold, type_keys
from torch_tiers.integrations.huggingface.gguf.vocabulary_keys import (
    NO_VOCABULARY,
    copied_keys,
    model_name,
    tokenizer_keys,
)
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import Repository
from torch_tiers.integrations.huggingface.source.tokenizer import NoTokenizer, tokenizer_of
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant.layout import Layout
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite

# Measured while a tokenizer is loaded and described: 1,300 for Qwen's, and 2,300 for Llama 3's.
_BYTES_PER_TOKEN = 2300


@dataclass(frozen=True)
class GgufExport:
    """A file that is to be written. Making one refuses a model that GGUF cannot hold."""

    path: Path
    architecture: Architecture
    links: Links
    """By the names that the parameters have in this model."""
    source: Source | None
    """Has the tokenizer."""
    name: str
    vocabulary_bytes: int
    """The memory that it takes to write the tokenizer."""

    @classmethod
    def of(
        cls, model: Any, path: PathLike, source: Source | None, adapter: PathLike | None = None
    ) -> GgufExport:
        """A tokenizer beside the `adapter` goes before that of `source`. No weight is read."""
        if (path := as_path(path)).is_dir():
            raise StorageError(f"{path} is a folder. Choose another name for the file.")
        config = model.config.get_text_config()
        architecture = architecture_of(config)
        links, name = _links_of(model, architecture), Path(source.name if source else path).name
        if source and adapter and (as_path(adapter) / "tokenizer_config.json").is_file():
            source = replace(source, repository=Repository(str(as_path(adapter)), ""))
        nbytes = config.vocab_size * _BYTES_PER_TOKEN // (4 if source and source.gguf else 1)
        return cls(path, architecture, links, source, name.removesuffix(".gguf"), nbytes)

    def allows(self, name: str, layout: Layout) -> bool:
        """Whether the file can hold this weight in this packed layout."""
        return name not in self.links or can_hold(self.links[name], layout)

    def check_vocabulary(self, model: Any) -> None:
        """Raises what `write` would, for a caller who has long work to do before that."""
        with contextlib.suppress(NoTokenizer):
            self._vocabulary(model)
        trim_heap()

    def write(self, model: Any, contents: FileContents, progress: bool | None) -> FileContents:
        """Returns the weights as the file has them."""
        keys, settings = write_keys(model.config.get_text_config(), self.architecture)
        weights = self._outgoing(contents, settings)
        total_bytes = sum(weight.nbytes for weight in weights)
        keys |= {"general.type": "model", **type_keys(weights)}
        try:
            keys |= self._vocabulary(model)
        except NoTokenizer as error:
            message = f"The GGUF file has no tokenizer, so llama.cpp can give it only ids. {error}"
            warnings.warn(message, TiersWarning, stacklevel=4)
            keys |= {"general.name": model_name(self.name, None), **NO_VOCABULARY}
        trim_heap()
        declared = {name: each for weight in weights for name, each in weight.declared.items()}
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

    def _vocabulary(self, model: Any) -> dict[str, Any]:
        """With the file's name, from which llama.cpp tells one thing about tokens."""
        source, vocab_size = self.source, model.config.get_text_config().vocab_size
        if source is None:
            raise NoTokenizer("This model has no name to find a tokenizer by.")
        if source.gguf is not None:
            metadata = source.gguf.checkpoint.metadata
            name = metadata.text("general.name", model_name(self.name, None))
            return {"general.name": name, **copied_keys(metadata, vocab_size)}
        stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        stops = [stops] if isinstance(stops, int) else list(stops or ())
        tokenizer = tokenizer_of(source)
        name = model_name(self.name, tokenizer)
        return {"general.name": name, **tokenizer_keys(tokenizer, vocab_size, stops)}

    def _outgoing(
        self, contents: FileContents, settings: Mapping[str, torch.Tensor]
    ) -> list[Outgoing]:
        """`settings` are the tensors that stand for parts of the config."""
        entries = dict(contents.tensors)
        for alias, name in contents.aliases.items():
            is_head = alias in self.links and self.links[alias].names == ("output.weight",)
            if not (is_head and self.architecture.can_tie):
                entries[alias] = entries[name]
        vectors = (Link((name,), is_matrix=False, is_packable=False) for name in settings)
        links = {**{link.names[0]: link for link in vectors}, **self.links}
        entries |= {name: TensorToWrite(tensor) for name, tensor in settings.items()}
        return [
            Outgoing.of(name, link, entries[name].tensor, entries[name].layout)
            for name, link in links.items()
            if name in entries
        ]


def _links_of(model: Any, architecture: Architecture) -> Links:
    """The language model may be a part of one that also sees or hears."""
    modules = {module: name for name, module in model.named_modules()}
    head, decoder = model.get_output_embeddings(), model.get_decoder()
    if head is None or model.config.is_encoder_decoder:
        raise FormatError(
            f"GGUF holds a model that continues a text, not {type(model).__name__}. "
            "Write a folder instead."
        )
    own = {f"{architecture.base}.{name}": name for name in decoder.state_dict()}
    names = {usual: f"{modules[decoder]}.{name}" for usual, name in own.items()}
    names |= {HEAD.replace("weight", name): f"{modules[head]}.{name}" for name in head.state_dict()}
    known = architecture.links(model.config.get_text_config())
    if unknown := [name for usual, name in names.items() if usual not in known]:
        raise FormatError(
            f"GGUF has no place for {unknown[0]}. If it belongs to an adapter, save that and run "
            "`torch-tiers convert MODEL out.gguf --adapter FOLDER`."
        )
    if left := sorted(model.state_dict().keys() - names.values()):
        message = f"The GGUF file has only the language model, and not {left[0]} or its like."
        warnings.warn(message, TiersWarning, stacklevel=5)
    return {name: known[usual] for usual, name in names.items()}
