"""Which class a source is loaded into."""

from __future__ import annotations

import copy
from typing import Any

import transformers

from torch_tiers._base import transformers_private
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.huggingface.source.model_source import Source, untrusted
from torch_tiers.integrations.huggingface.source.repository import one_line


def choose_class(source: Source, model_class: Any = None) -> tuple[Any, Any]:
    """The model class, and a copy of the config or of the part of it that the class takes."""
    if model_class is None:
        chosen = named_class(source) or _from_auto(source, _likely_auto(source.config))
    elif isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        chosen = model_class
    elif isinstance(model_class, type) and transformers_private.is_auto_class(model_class):
        chosen = _from_auto(source, model_class)
    else:
        raise TiersError(
            f"model_class={model_class!r} is not a model class of transformers. "
            "Pass a class such as AutoModelForCausalLM or BertModel."
        )
    return chosen, _config_for(chosen, source)


def named_class(source: Source) -> Any:
    """The class that the config's `architectures` names, or None if there is no such class."""
    config = source.config
    names = [name for name in config.architectures or () if isinstance(name, str)]
    for auto, reference in _auto_map(config).items():
        if _trusted(source) and reference.rpartition(".")[2] in names:
            return _remote_class(source, auto, reference)
    for name in names:
        found = getattr(transformers, name, None)
        if isinstance(config, getattr(found, "config_class", None) or ()):
            return _trusted_instead(source, found)
    # Registered classes, and names that transformers has since changed: take the same kind of head.
    autos = transformers_private.auto_classes() if names else []
    known = [found for auto in autos if (found := transformers_private.class_for(auto, config))]
    for same in (str.lower, lambda name: name.rpartition("For")[2]):
        for found in known:
            if same(found.__name__) in map(same, names):
                return _trusted_instead(source, found)
    return None


def _trusted_instead(source: Source, native: Any) -> Any:
    """The repository's own class for this kind of head if it is trusted, as transformers has it."""
    for name in _auto_map(source.config) if _trusted(source) else ():
        auto = getattr(transformers, name, None)
        if auto is not None and transformers_private.class_for(auto, source.config) is native:
            return _from_auto(source, auto)
    return native


def _trusted(source: Source) -> bool:
    return bool(source.load_options.get("trust_remote_code"))


def _auto_map(config: Any) -> dict[str, str]:
    entries = getattr(config, "auto_map", None) or {}
    return {auto: entry for auto, entry in entries.items() if auto.startswith("AutoModel")}


def _likely_auto(config: Any) -> Any:
    """The head that a model of this kind is most often saved with."""

    def offers(name: str) -> bool:
        auto = getattr(transformers, name)
        return name in _auto_map(config) or transformers_private.has_class_for(auto, config)

    # Encoders such as BERT have a causal class too, which they are seldom used with.
    encoder = offers("AutoModelForMaskedLM") and not getattr(config, "is_decoder", False)
    heads = ["ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq", *([] if encoder else ["CausalLM"])]
    if any(str(name).endswith(("MaskedLM", "LMHeadModel")) for name in config.architectures or ()):
        heads.append("MaskedLM")
    names = (f"AutoModelFor{head}" for head in heads)
    return getattr(transformers, next(filter(offers, names), "AutoModel"))


def _from_auto(source: Source, auto: Any) -> Any:
    native = transformers_private.class_for(auto, source.config)
    reference = _auto_map(source.config).get(auto.__name__)
    registered = native is not None and not native.__module__.startswith("transformers.")
    if reference and _trusted(source) and not registered:
        return _remote_class(source, auto.__name__, reference)
    if native is not None:
        return native
    if reference:
        raise untrusted(source.name)
    raise TiersError(
        f"{auto.__name__} has no class for {source.name}, a {source.config.model_type} model. "
        "Pass another model_class."
    )


def _remote_class(source: Source, auto: str, reference: str) -> Any:
    import_class = transformers_private.remote_class_importer()
    try:
        found = import_class(
            reference,
            source.name,
            code_revision=source.load_options.get("code_revision"),
            **source.repository.options,
        )
    except (OSError, ImportError, AttributeError, SyntaxError) as error:
        raise StorageError(
            f"Cannot import {reference} of {source.name}: {one_line(error)}."
        ) from error
    found.register_for_auto_class(auto if hasattr(transformers, auto) else "AutoModel")
    return transformers_private.with_generation(found)


def _is_borrowed(model_class: Any, config: Any) -> bool:
    """Whether transformers builds this class, which is another type's, from such a config."""
    if any(
        isinstance(getattr(config, n, None), model_class.config_class) for n in config.sub_configs
    ):
        return False
    autos = transformers_private.auto_classes()
    return any(transformers_private.class_for(auto, config) is model_class for auto in autos)


def _config_for(model_class: Any, source: Source) -> Any:
    config = copy.deepcopy(source.config)
    wanted = model_class.config_class
    is_other = wanted is not None and not isinstance(config, wanted)
    # A type may borrow another's class. Its own config says how its tensors are named.
    if is_other and not model_class.is_remote_code() and not _is_borrowed(model_class, config):
        parts = (getattr(config, name, None) for name in config.sub_configs)
        if (part := next((part for part in parts if isinstance(part, wanted)), None)) is None:
            fields = {key: value for key, value in config.to_dict().items() if key != "model_type"}
            attention = transformers_private.attention_implementation(config)
            try:
                part = wanted.from_dict(fields, attn_implementation=attention)
            # A config class checks its fields as it likes.
            except Exception as error:
                raise TiersError(
                    f"{model_class.__name__} cannot take the {config.model_type} config of "
                    f"{source.name}: {one_line(error)}. Pass another model_class."
                ) from error
        config = part
    config.name_or_path = source.name
    return config
