"""Writing a Hugging Face model to a folder: packed for us, or as floats for anyone."""

from __future__ import annotations

import copy
import dataclasses
import glob
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers._base.notes import read_notes
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.errors import FormatError, StorageError, TiersError, TiersWarning
from torch_tiers.integrations import model_methods, trainer_tokenizer
from torch_tiers.integrations.huggingface import mtp, side_files
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.file_names import CONFIG, FLOAT_WEIGHTS, SHARDS
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.mtp_names import MtpNames
from torch_tiers.integrations.huggingface.traits import Traits, resolve_traits
from torch_tiers.integrations.peft import recording
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import WeightTensor, weight_of
from torch_tiers.storage import staged_folder, sweep
from torch_tiers.tiers.module.save import contents_of, named_tensors
from torch_tiers.tiers.module.weights_file import (
    OPTIONAL,
    WEIGHTS_NAME,
    FileContents,
    TensorToWrite,
)

_INDEX = "model.safetensors.index.json"
_TRAINER_STATE = "trainer_state.json"
_TRAINED = "trained.safetensors"
# transformers refuses a config whose weights have this name, and shows it in its error. Float
# weights that were in the folder before therefore cannot be taken for the packed ones.
_PACKED_MARK = "packed by torch_tiers: "
_NOT_FOR_TRANSFORMERS = (
    f"{_PACKED_MARK}first run `from torch_tiers import TiersConfig`, or open this folder with "
    "torch_tiers.from_pretrained"
)


def save_model(
    model: Any,
    folder: PathLike,
    *,
    packed: bool,
    for_trainer: bool = False,
    tokenizer: Any = None,
) -> None:
    """`packed` writes our own file, and otherwise one that plain transformers opens."""
    _check_adapters(model, as_path(folder))
    source_name = model.config.name_or_path or None
    if packed:
        contents = contents_of(named_tensors(model) | mtp.loaded_tensors(model), model, source_name)
    else:
        contents = as_floats(model, contents_of(_state_and_head(model), model), {})
    trained = _trained(model, as_path(folder)) if packed and for_trainer else None
    if tokenizer is None and not side_files.has_users_tokenizer(as_path(folder)):
        tokenizer = trainer_tokenizer.of(model)
    traits = _traits_of(model, tokenizer)
    write_folder(model, contents, folder, traits, model.dtype, packed, False, trained)


def _state_and_head(model: Any) -> dict[str, torch.Tensor]:
    return {**model.state_dict(keep_vars=True), **mtp.loaded_tensors(model)}


def _check_adapters(model: Any, folder: Path) -> None:
    if "adapter" in read_notes(model) and transformers_private.has_own_adapter(model):
        raise TiersError(
            "This model was loaded with an adapter. Save that with model.save_pretrained, or merge "
            "it with `torch-tiers convert`."
        )
    has_adapter = (folder / file_names.ADAPTER_CONFIG).exists()
    if has_adapter and any(map(parameters.was_written, model.parameters())):
        raise StorageError(
            f"{folder} holds an adapter, which a load would add to these weights, and they have "
            "been merged or changed already. Save them to another folder."
        )


def _copy_adapter_files(model: Any, folder: Path) -> None:
    """The tokenizer and the like of the adapter that it was loaded with, unless the user's stay."""
    if (adapter := read_notes(model).get("adapter")) is None:
        return
    try:
        traits = resolve_traits(None, adapter)
    except StorageError as error:
        warnings.warn(f"{side_files.NO_TOKENIZER} {error}", TiersWarning, stacklevel=3)
        return
    kept, _ = side_files.kept_and_stale(folder, traits)
    with staged_folder(folder, file_names.TOKENIZER_CONFIG) as staging:
        side_files.write_side_files(traits, staging, kept, with_tokenizer=True)


def _trained(model: Any, folder: Path) -> FileContents | None:
    """What an optimizer is changing, and the buffers, for transformers' `Trainer` to load back.

    It reads no packed file. Without these it could not resume, and `load_best_model_at_end` would
    keep the last weights.
    """
    held, buffers = parameters.held_by_optimizers(), set(map(id, model.buffers()))
    own = model.state_dict(keep_vars=True)
    names = {name for name, tensor in own.items() if tensor.requires_grad and id(tensor) in held}
    has_other_index = (folder / _INDEX).exists() and not (folder / _TRAINED).exists()
    if not names or has_other_index:
        return None
    changing = {name: t for name, t in own.items() if name in names or id(t) in buffers}
    return as_floats(model, contents_of(changing, model), {})


def save_gguf(model: Any, path: PathLike, tokenizer: Any = None) -> None:
    from torch_tiers.integrations.huggingface.gguf_export import GgufExport

    traits = _traits_of(model, trainer_tokenizer.of(model) if tokenizer is None else tokenizer)
    if _has_outgrown_tokenizer(model, traits):
        raise FormatError(
            "This model has more tokens than the one that it was loaded from, so that one's "
            "tokenizer is not its own. Pass yours as tt.save(model, path, tokenizer=tokenizer)."
        )
    file = GgufExport.of(model, path, traits)
    weight = next(filter(None, map(weight_of, model.parameters())), None)
    if weight is not None and model.device.type == "cpu":
        weight.blob.make_room(file.vocabulary_bytes)
    file.write(model, contents_of(_state_and_head(model), model), False)


def as_floats(
    model: Any, contents: FileContents, dtypes: Mapping[str, torch.dtype]
) -> FileContents:
    """Parameters lose nothing but to their entry in `dtypes`. Ties of transformers are left out."""
    is_parameter = dict(model.named_parameters(remove_duplicate=False))
    declared = model.all_tied_weights_keys
    twins = {
        alias: contents.tensors[name]
        for alias, name in contents.aliases.items()
        if alias not in declared and name not in declared
    }
    tensors = {}
    for name, entry in {**contents.tensors, **twins}.items():
        tensor = entry.tensor
        # A head's weights are no parameters of the model.
        is_weight = name in is_parameter or entry.layout or weight_of(tensor)
        if is_weight and tensor.dtype in FLOAT_FORMATS and tensor.numel():
            layout = Layout.of(tensor.shape, FLOAT_FORMATS[dtypes.get(name) or _own_dtype(entry)])
            entry = dataclasses.replace(entry, layout=layout)
        tensors[name] = entry
    return FileContents(tensors, {}, contents.metadata)


def _own_dtype(entry: TensorToWrite) -> torch.dtype:
    """A weight may be stored wider than it computes, and training updates what is stored."""
    declared, own = entry.declared()[0], entry.tensor.dtype
    return declared if entry.layout or declared.itemsize > own.itemsize else own


def write_folder(
    model: Any,
    contents: FileContents,
    folder: PathLike,
    traits: Traits | None,
    dtype: torch.dtype,
    packed: bool,
    progress: bool | None,
    trained: FileContents | None = None,
    *,
    replaces_model: bool = False,
) -> None:
    """With `replaces_model`, no file stays of a model that is there.

    Otherwise the tokenizer and the like that a user has saved there stay, as with transformers.
    """
    traits = traits or Traits(None, settings=getattr(model, "generation_config", None))
    sweep(folder := as_path(folder))
    name = WEIGHTS_NAME if packed else FLOAT_WEIGHTS
    kept: tuple[str, ...] = ()
    if replaces_model:
        stale = side_files.model_files(folder) | _for_trainer(folder)
        # The weights leave first: without its config, the folder would load as an adapter's.
        weights = (old for old in stale if file_names.matches(old, file_names.WEIGHTS))
        last = [CONFIG, file_names.ADAPTER_CONFIG, *map(glob.escape, weights), name]
    else:
        kept, stale = side_files.kept_and_stale(folder, traits)
        stale, last = stale | _outdated_weights(folder, packed), [name, CONFIG, _TRAINER_STATE]
    is_in_place = traits.source is not None and Path(traits.source.name) == folder
    with_tokenizer = replaces_model or is_in_place or not _has_outgrown_tokenizer(model, traits)
    config = _config_of(model, traits, dtype, contents.version if packed else None)
    if (head := MtpNames.of(config)).is_among(contents.tensors):
        setattr(config.get_text_config(), head.setting, 1)
        contents = dataclasses.replace(
            contents, metadata={**contents.metadata, OPTIONAL: [*head.starts.values()]}
        )
    with staged_folder(folder, last, [*map(glob.escape, stale)]) as staging:
        copied = side_files.write_side_files(traits, staging, kept, with_tokenizer)
        # Not `save_pretrained`, which may leave out the name of the weights.
        (staging / CONFIG).write_text(config.to_json_string(), encoding="utf-8")
        if model.can_generate() and traits.generation_config is not None:
            traits.generation_config.to_json_file(staging / file_names.GENERATION_CONFIG)
        contents = dataclasses.replace(contents, metadata={**contents.metadata, **copied})
        with progress_bar("Writing", contents.data_bytes, progress) as advance:
            contents.write(staging / name, advance, aligned=packed)
        if trained is not None:
            trained.write(staging / _TRAINED, aligned=False)
            index = {"metadata": {}, "weight_map": dict.fromkeys(trained.tensors, _TRAINED)}
            (staging / _INDEX).write_text(json.dumps(index), encoding="utf-8")


def _config_of(model: Any, traits: Traits, dtype: torch.dtype, packed_version: int | None) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    vars(config).pop("quantization_config", None)
    vars(config).pop("transformers_weights", None)
    traits.align(config)
    own = dict(model.named_parameters(remove_duplicate=False))
    if any(own.get(a) is not own.get(b) for a, b in model.all_tied_weights_keys.items()):
        # A merge has parted them. Whoever loads the folder would tie them, and drop one of the two.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if packed_version is not None:
        config.quantization_config = {"quant_method": QUANT_METHOD, "version": packed_version}
        config.transformers_weights = _NOT_FOR_TRANSFORMERS
    return config


def _outdated_weights(folder: Path, packed: bool) -> set[str]:
    """What a loader or a resumed `Trainer` would take for the new weights, or read them by."""
    outdated = {*file_names.QUANTIZER, *_for_trainer(folder)}
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        # `Trainer` writes it last. An earlier run's would resume these weights with its optimizer.
        outdated.add(_TRAINER_STATE)
    if not packed:
        outdated |= {n for n in file_names.names_in(folder) if file_names.matches(n, SHARDS)}
        outdated |= {WEIGHTS_NAME} if _is_packed(folder) else set()
    return outdated


def _for_trainer(folder: Path) -> set[str]:
    return {_INDEX, _TRAINED} if (folder / _TRAINED).exists() and _is_packed(folder) else set()


def _is_packed(folder: Path) -> bool:
    config = folder / CONFIG
    return os.access(config, os.R_OK) and _PACKED_MARK.encode() in config.read_bytes()


def _traits_of(model: Any, tokenizer: Any) -> Traits:
    """Those of what the model was loaded from, with the settings that it has now."""
    own = {"generation_config": getattr(model, "generation_config", None), "tokenizer": tokenizer}
    options = dict(read_notes(model).get("source", {}))
    if not (name := options.pop("name", None)):
        # transformers has loaded this one, so only what is already on this machine is used.
        name, options = model.config.name_or_path, {"local_files_only": True}
    if not name:
        return resolve_traits(None, **own)
    try:
        source = Source.open(name, config=model.config.__class__.from_dict(_bare(model)), **options)
        # Now, so that a download that fails does not stop the weights from being saved.
        source.side_files()
        return resolve_traits(source, read_notes(model).get("adapter"), **own)
    except StorageError as error:
        if tokenizer is None:
            warnings.warn(f"{side_files.NO_TOKENIZER} {error}", TiersWarning, stacklevel=2)
        return resolve_traits(None, **own)


def _has_outgrown_tokenizer(model: Any, traits: Traits) -> bool:
    """Whether tokens were added to the model, and the only tokenizer at hand is from before."""
    if traits.has_own_tokenizer or traits.source is None:
        return False
    before = traits.source.stored_vocab_size()
    return before is not None and getattr(model.config.get_text_config(), "vocab_size", 0) > before


def _bare(model: Any) -> Mapping[str, Any]:
    return {k: v for k, v in model.config.to_dict().items() if k != "quantization_config"}


class SavePretrained(model_methods.ModelMethod):
    """Writes a tile at a time, and keeps packed weights packed."""

    name = "save_pretrained"

    def __call__(
        self,
        save_directory: PathLike,
        is_main_process: bool = True,
        state_dict: Any = None,
        **options: Any,
    ) -> None:
        model = self.model
        is_ours = any(isinstance(tensor, WeightTensor) for tensor in model.parameters())
        if not is_ours or transformers_private.has_own_adapter(model):
            save = type(model).save_pretrained
            with recording.of_rounding(model):
                save(model, save_directory, is_main_process, state_dict, **options)
            if is_main_process:
                _copy_adapter_files(model, as_path(save_directory))
            return
        own = model.state_dict()
        keys = {name: parameters.values_key(tensor) for name, tensor in own.items()}
        if state_dict is not None and keys != {
            n: parameters.values_key(t) for n, t in state_dict.items()
        }:
            raise TiersError("This model saves its own weights. Call load_state_dict first.")
        if refused := [name for name in ("push_to_hub", "variant") if options.get(name)]:
            raise TiersError(f"save_pretrained takes no {refused[0]} here. Save to a folder first.")
        if is_main_process:
            weights = filter(None, map(weight_of, own.values()))
            packed = any(weight.layout.format.packed for weight in weights)
            save_model(model, save_directory, packed=packed, for_trainer=True)


_SavePretrained = SavePretrained  # Old pickles name it so.
