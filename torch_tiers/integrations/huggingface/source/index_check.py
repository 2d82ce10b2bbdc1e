"""Refuses a checkpoint by the names of its tensors, before its shards are downloaded."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from torch_tiers._base import transformers_private
from torch_tiers.checkpoints.parts import weight_names
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.expert_stacks import parts_of_stacks
from torch_tiers.integrations.huggingface.source.model_source import Source, read_json
from torch_tiers.storage import MAX_HEADER_BYTES
from torch_tiers.storage.failures import damaged
from torch_tiers.storage.header import LENGTH_BYTES, Invalid, parse_json

_INDEX = "model.safetensors.index.json"


def check_index(source: Source, model: Any, *, may_have_new_head: bool) -> None:
    """`model` is the outline. Raises only what loading it would."""
    if not (places := _indexed_tensors(source)):
        return
    shards, listed = sorted(set(places.values())), set(source.repository.known_names())
    try:
        if not listed.issuperset(shards):
            raise StorageError("The listing lacks a shard.")
        _check_names(source, model, places, may_have_new_head)
    except TiersError:
        # An index or a listing may be stale, so the last word is with the shards' own headers.
        _check_names(source, model, _stored_names(source, shards), may_have_new_head)


def _indexed_tensors(source: Source) -> dict[str, str]:
    """The shard of each tensor, if the usual shards are to be loaded and are still on the hub."""
    options, listed = source.load_options, source.repository.known_names()
    has_other_files = (
        source.chosen_files
        or options.get("variant")
        or options.get("use_safetensors") is False
        or getattr(source.config, "transformers_weights", None)
        or "model.safetensors" in listed
    )
    is_local = Path(source.name).is_absolute()
    if is_local or has_other_files or _INDEX not in listed or source.has_weights_at_hand():
        return {}
    places = read_json(index).get("weight_map") if (index := source.file(_INDEX)) else None
    # A load says what is wrong with any other index, also before it fetches a shard.
    is_valid = isinstance(places, dict) and all(isinstance(x, str) for x in places.values())
    return dict(places or {}) if is_valid else {}


def _check_names(source: Source, model: Any, stored: Iterable[str], new_head: bool) -> None:
    names = weight_names(stored, source.importer.packing)
    names |= parts_of_stacks(model, names).keys()
    conversions = transformers_private.weight_conversions(
        model, source.load_options.get("key_mapping")
    )
    skeleton.check_present(
        source, model, transformers_private.filled_names(model, names, conversions), new_head
    )


def _stored_names(source: Source, shards: Collection[str]) -> set[str]:
    names: set[str] = set()
    for shard in shards:
        if (file := source.repository.peek(shard)) is None:
            raise StorageError(
                f"{source.repository.label} lacks the shard {shard}, which {_INDEX} names. "
                f"{source.repository.remedy}"
            )
        length = int.from_bytes(_read(file, 0, LENGTH_BYTES), "little")
        try:
            if length > MAX_HEADER_BYTES:
                raise Invalid(f"its header claims {length:,} bytes")
            names.update(parse_json(_read(file, LENGTH_BYTES, length)))
        except Invalid as reason:
            raise damaged(file.path, str(reason)) from None
    return names


def _read(file: Any, offset: int, nbytes: int) -> bytes:
    if offset + nbytes > file.size:
        raise damaged(file.path, f"it is cut short, at {file.size:,} bytes")
    return bytes(file.extent(offset, nbytes).read(0, nbytes).numpy())
