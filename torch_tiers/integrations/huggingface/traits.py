"""What a model is besides its weights. `run`, `serve`, `save`, `convert` and GGUF ask here."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.text import read_text
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.model_source import (
    Source,
    read_generation_config,
)
from torch_tiers.integrations.huggingface.source.repository import Repository, one_line
from torch_tiers.integrations.huggingface.source.tokenizer import (
    NoTokenizer,
    special_token_id,
    tokenizer_of,
)
from torch_tiers.integrations.peft.rounding import Rounding

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.gguf.model import GgufModel

_MARKS_OF_TOKENIZER = file_names.TOKENIZER_CONFIG, *file_names.VOCABULARY
_ROLES = "bos_token", "eos_token", "pad_token"


@dataclass(frozen=True, eq=False)
class Traits:
    """A model's tokenizer, chat template, end tokens, sampling settings and base's rounding.

    The tokenizer also says how the model marks its calls. It is large, so it is not kept here.
    """

    source: Source | None
    adapter: Path | None = None
    tokenizer_folder: Path | None = None
    """Holds the tokenizer that takes the place of the source's."""
    chat_template: str | dict[str, str] | None = None
    """One that was saved without a tokenizer, and takes the place of the tokenizer's."""
    given_tokenizer: Any = field(default=None, repr=False)
    settings: Any = field(default=None, repr=False)
    """The generation config as it was found."""

    @property
    def has_own_tokenizer(self) -> bool:
        """Whether its tokenizer is another than the source's."""
        return self.given_tokenizer is not None or self.tokenizer_folder is not None

    @property
    def gguf(self) -> GgufModel | None:
        """The GGUF file whose tokenizer and chat template are this model's, unchanged."""
        is_changed = self.has_own_tokenizer or self.chat_template is not None
        return None if is_changed or self.source is None else self.source.gguf

    def tokenizer(self) -> Any:
        """Loads it, with the model's chat template. Raises `NoTokenizer` if there is none."""
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        tokenizer = tokenizer_of(self._tokenizer_source())
        if self.chat_template is not None:
            tokenizer.chat_template = self.chat_template
        return tokenizer

    def processor(self) -> Any:
        """Loads what prepares its pictures. None for a model that takes none."""
        source = self.source
        if source is None or source.gguf is not None:
            return None
        if getattr(source.config, "vision_config", None) is None:
            return None
        beside = [] if self.adapter is None else file_names.names_in(self.adapter)
        name, options = source.name, source.repository.options
        if any(file_names.matches(each, file_names.PROCESSOR) for each in beside):
            name, options = str(self.adapter), {}
        trust = bool(source.load_options.get("trust_remote_code"))
        try:
            processor = transformers.AutoProcessor.from_pretrained(
                name, **options | {"trust_remote_code": trust}
            )
        # Each kind fails in its own way without its files or its packages.
        except Exception as error:
            raise TiersError(
                f"The processor of {name} does not load ({one_line(error)}). Add what it lacks."
            ) from error
        if self.chat_template is not None:
            processor.chat_template = self.chat_template
        return processor if hasattr(processor, "image_processor") else None

    @functools.cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """Each of these ends an answer: the tokenizer's, then the generation config's."""
        ends = [self._token_id("eos_token"), *listed(getattr(self.settings, "eos_token_id", None))]
        return tuple(dict.fromkeys(end for end in ends if end is not None))

    @functools.cached_property
    def generation_config(self) -> Any:
        """With the special tokens of a fine-tune's own tokenizer, as its training had them."""
        if self.settings is None or not self.has_own_tokenizer:
            return self.settings
        config = copy.deepcopy(self.settings)
        if set(self.end_tokens) != set(listed(config.eos_token_id)):
            config.eos_token_id = list(self.end_tokens)
        for role in "bos_token", "pad_token":
            if (index := self._token_id(role)) is not None:
                setattr(config, f"{role}_id", index)
        return config

    @functools.cached_property
    def rounding(self) -> Rounding | None:
        """Of the base that the adapter was trained over. One that does not say had it unchanged."""
        if self.adapter is None:
            return None
        return Rounding.read(self.adapter) or Rounding(self.adapter, None)

    def apply(self, model: Any) -> None:
        """Gives a fine-tune the generation config and the special tokens that it was trained to."""
        if self.adapter is None and not self.has_own_tokenizer:
            return
        if model.can_generate():
            model.generation_config = copy.deepcopy(self.generation_config)
        self.align(model.config)

    def align(self, config: Any) -> None:
        """Puts the special tokens of its own tokenizer in a model's config, as `Trainer` does.

        A classifier finds the last token of a row by the one for padding.
        """
        config = config.get_text_config()
        for role in _ROLES if self.has_own_tokenizer else ():
            index = self._token_id(role)
            if index is not None and index not in listed(getattr(config, f"{role}_id", None)):
                setattr(config, f"{role}_id", index)

    def _token_id(self, role: str) -> int | None:
        if self.given_tokenizer is not None:
            return getattr(self.given_tokenizer, f"{role}_id")
        try:
            return special_token_id(self._tokenizer_source(), role)
        except NoTokenizer:
            if self.has_own_tokenizer:
                raise
            return None

    def _tokenizer_source(self) -> Source:
        if self.source is None:
            raise NoTokenizer("This model has no name to find a tokenizer by.")
        if self.tokenizer_folder is None:
            return self.source
        return replace(self.source, repository=Repository(str(self.tokenizer_folder), ""))


def resolve_traits(
    source: Source | None,
    adapter: PathLike | None = None,
    *,
    generation_config: Any = None,
    tokenizer: Any = None,
) -> Traits:
    """What the caller gives goes first, then what lies beside the adapter, then the source's own.

    Without `adapter`, the one that the source holds counts.

        traits = resolve_traits(Source.open(name), "lora")
        traits.tokenizer().chat_template, traits.end_tokens
    """
    folder = (
        as_path(adapter) if adapter is not None else source.adapter_folder() if source else None
    )
    if folder is not None and not (folder / file_names.ADAPTER_CONFIG).is_file():
        raise StorageError(
            f"{folder / file_names.ADAPTER_CONFIG} cannot be read. Name a folder that peft's "
            "save_pretrained wrote."
        )
    beside = {} if folder is None else {n: folder / n for n in file_names.names_in(folder)}
    has_tokenizer = any(file_names.matches(name, _MARKS_OF_TOKENIZER) for name in beside)
    settings = generation_config or _generation_config(source, beside)
    if tokenizer is not None:
        return Traits(source, folder, given_tokenizer=tokenizer, settings=settings)
    if has_tokenizer:
        return Traits(source, folder, tokenizer_folder=folder, settings=settings)
    return Traits(source, folder, chat_template=_chat_template(beside), settings=settings)


def listed(tokens: int | list[int] | None) -> list[int]:
    """A config gives one token, several or none."""
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _generation_config(source: Source | None, beside: Mapping[str, Path]) -> Any:
    if source is None:
        return None
    is_given = source.gguf is None and "generation_config" in source.load_options
    if file_names.GENERATION_CONFIG in beside and not is_given:
        return read_generation_config(beside[file_names.GENERATION_CONFIG])
    return source.generation_config or transformers.GenerationConfig.from_model_config(
        source.config
    )


def _chat_template(beside: Mapping[str, Path]) -> str | dict[str, str] | None:
    named = {
        path.stem if "/" in name else "default": read_text(path)
        for name, path in beside.items()
        if name.endswith(".jinja") and file_names.matches(name, file_names.CHAT_TEMPLATE)
    }
    return named["default"] if named.keys() == {"default"} else named or None
