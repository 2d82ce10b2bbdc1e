"""The files beside the weights: which a saved model gets, and which of a folder's give way.

A file of weights lists the side files that were copied with it, each with its digest. That tells
them from those that a user has saved there, before or since.
"""

from __future__ import annotations

import glob
import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch_tiers._base.logs import get_logger
from torch_tiers.errors import FormatError, StorageError, TiersWarning
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.file_names import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    matches,
    names_in,
)
from torch_tiers.integrations.huggingface.source.model_source import read_json
from torch_tiers.integrations.huggingface.source.tokenizer import NoTokenizer
from torch_tiers.integrations.huggingface.traits import Traits
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME

NO_TOKENIZER = "The tokenizer is not saved beside the weights; save it yourself."

_COPIED_KEY = "side_files"
_SPECIAL_TOKENS = "special_tokens_map.json"
_MODULES = "modules.json"
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.M)
_logger = get_logger()


def write_side_files(
    traits: Traits, folder: Path, kept: Collection[str], with_tokenizer: bool
) -> dict[str, Any]:
    """Into an empty folder, but for the globs in `kept`. Returns the metadata that lists them.

    Files are copied where they can be, since a loaded tokenizer may not fit the budget.
    """
    for name, path in _files_of(traits, with_tokenizer).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    is_in_gguf = traits.source and traits.source.gguf and not traits.has_own_tokenizer
    try:
        if with_tokenizer and (is_in_gguf or traits.given_tokenizer is not None):
            traits.tokenizer().save_pretrained(folder)
    except NoTokenizer as error:
        _logger.info("There is no tokenizer to save. %s", error)
    except FormatError as error:
        warnings.warn(f"{NO_TOKENIZER} {error}", TiersWarning, stacklevel=2)
    _fold_special_tokens(folder)
    for name in names_in(folder):
        if matches(name, kept):
            (folder / name).unlink()
    return {_COPIED_KEY: _digests(folder, names)} if (names := names_in(folder)) else {}


def _files_of(traits: Traits, with_tokenizer: bool) -> dict[str, Path]:
    files = traits.source.side_files() if traits.source else {}
    own = {n: traits.adapter / n for n in names_in(traits.adapter)} if traits.adapter else {}
    if traits.has_own_tokenizer or not with_tokenizer:
        # A processor's template goes with the processor, unless there is a new one.
        is_new = traits.given_tokenizer is not None or any(matches(n, CHAT_TEMPLATE) for n in own)
        stays = () if is_new else ("chat_template.json",)
        files = {n: path for n, path in files.items() if n in stays or not matches(n, TOKENIZER)}
    elif traits.chat_template is not None:
        files = {name: path for name, path in files.items() if not matches(name, CHAT_TEMPLATE)}
    taken: tuple[str, ...] = file_names.PROCESSOR
    if with_tokenizer and traits.given_tokenizer is None:
        taken += TOKENIZER if traits.has_own_tokenizer else CHAT_TEMPLATE
    code = _code_files(traits.adapter) if traits.adapter else ()
    files |= {name: path for name, path in own.items() if matches(name, taken) or name in code}
    return {name: path for name, path in files.items() if name not in (CONFIG, GENERATION_CONFIG)}


def _fold_special_tokens(folder: Path) -> None:
    """A tokenizer that is saved here later writes no such file, and this one would overrule it."""
    legacy, path = folder / _SPECIAL_TOKENS, folder / TOKENIZER_CONFIG
    if not legacy.exists():
        return
    config = read_json(path) if path.exists() else {}
    tokens = {} if "added_tokens_decoder" in config else read_json(legacy)
    if named := [name for name in tokens if name.endswith("_token")]:
        for name in named:
            token = tokens.pop(name)
            is_described = isinstance(token, dict)
            config[name] = (
                token | {"__type": "AddedToken", "special": True} if is_described else token
            )
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    if tokens:
        legacy.write_text(json.dumps(tokens, indent=2), encoding="utf-8")
    else:
        legacy.unlink()


def _digests(folder: Path, names: Collection[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _copied_earlier(folder: Path) -> set[str]:
    """The side files that an earlier save put in the folder, and that nobody has changed."""
    present, copied = set(names_in(folder)), set()
    for weights in present & {WEIGHTS_NAME, file_names.FLOAT_WEIGHTS}:
        try:
            listed = StoredFile(folder / weights).metadata.get(_COPIED_KEY)
        except StorageError as error:
            _logger.debug("The files beside these weights are not ours. %s", error)
            continue
        if isinstance(listed, dict):
            now = _digests(folder, present & listed.keys())
            copied |= {name for name, digest in now.items() if digest == listed[name]}
    return copied


def has_users_tokenizer(folder: Path) -> bool:
    """Whether the folder holds a tokenizer that no earlier save of a model has put there."""
    own = set(names_in(folder)) - _copied_earlier(folder)
    return any(matches(name, TOKENIZER) and not matches(name, CHAT_TEMPLATE) for name in own)


def kept_and_stale(folder: Path, traits: Traits) -> tuple[tuple[str, ...], set[str]]:
    """For a save: globs for the files that are left to the user, and the names of those that go.

    A tokenizer's files belong together, so one of the user's keeps all others away.
    """
    present = set(names_in(folder))
    replaced = _copied_earlier(folder)
    if traits.given_tokenizer is not None:
        replaced |= {name for name in present if matches(name, TOKENIZER)}
    own = set(filter(file_names.is_side_file, present)) - replaced - _code_files(folder)
    of_tokenizer = [name for name in own if matches(name, TOKENIZER)]
    is_template = all(matches(name, CHAT_TEMPLATE) for name in of_tokenizer)
    group = () if not of_tokenizer else CHAT_TEMPLATE if is_template else TOKENIZER
    return (*map(glob.escape, own), *group), {n for n in replaced if not matches(n, group)}


def model_files(folder: Path) -> set[str]:
    """All in the folder that a loader would take for a part of a model."""
    present = set(names_in(folder))
    named = _copied_earlier(folder) | _code_files(folder)
    for index in (name for name in present if matches(name, file_names.INDEXES)):
        places = _json(folder / index, dict).get("weight_map")
        named |= set(map(str, places.values() if isinstance(places, dict) else ()))
    named.add(str(_json(folder / CONFIG, dict).get("transformers_weights")))
    parts = [part.get("path") for part in _json(folder / _MODULES, list) if isinstance(part, dict)]
    if parts:
        named |= {_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"}
        named |= {name for name in present if "/" in name and name.partition("/")[0] in parts}
    return {name for name in present if name in named or matches(name, file_names.MODEL)}


def _code_files(folder: Path) -> set[str]:
    """The modules that the folder's configs name, and those that they import."""
    waiting, found = list(_named_modules(folder)), set[str]()
    present = set(names_in(folder))
    while waiting:
        if (name := f"{waiting.pop()}.py") in present - found:
            found.add(name)
            code = (folder / name).read_text(encoding="utf-8", errors="replace")
            waiting += map("".join, _RELATIVE_IMPORT.findall(code))
    return found


def _named_modules(folder: Path) -> Iterator[str]:
    for name in CONFIG, TOKENIZER_CONFIG, *file_names.PROCESSOR:
        classes = json.dumps(_json(folder / name, dict).get("auto_map"))
        yield from re.findall(r'"(\w+)\.\w+"', classes)


def _json(path: Path, kind: type) -> Any:
    """Empty for a file that is missing or damaged, which must not keep a model from its place."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        _logger.debug("%s names no files: %s", path, error)
        return kind()
    return content if isinstance(content, kind) else kind()
