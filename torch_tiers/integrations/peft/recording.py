"""Has peft save, with each adapter, how the base under it is rounded.

peft offers no hook for that, so `PeftModel.save_pretrained` is wrapped, once a model of ours and
peft are in one process. Other models pass through.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from torch_tiers._base.logs import get_logger
from torch_tiers._base.notes import read_notes
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.integrations import trainer_tokenizer
from torch_tiers.integrations.bitsandbytes import was_taken_over
from torch_tiers.integrations.peft.adapter import is_in_copy, keeps_base, plain_name
from torch_tiers.integrations.peft.rounding import BASE_NAME, KEY, Rounding, first_values, sign
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS, FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import output_head, select
from torch_tiers.quant.tensor import whole_weight, wrap
from torch_tiers.quant.weight import Weight
from torch_tiers.storage.temporary import temporary
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite

_NOTE = "_tiers_conversion"
_logger = get_logger()
_last_files: weakref.WeakKeyDictionary[nn.Module, tuple[Path, object]] = weakref.WeakKeyDictionary()


def adapt(model: nn.Module, converted: nn.Module) -> None:
    """`converted` is the module that was loaded or quantized: `model`, or one that holds it."""
    note = read_notes(converted) if "format" in read_notes(converted) else read_notes(model)
    vars(model)[_NOTE] = {
        topic: note[topic] for topic in ("format", "calibration") if topic in note
    }
    if "peft.peft_model" in sys.modules:
        _wrap_peft()
    else:
        _wait_for_peft()


def release(model: nn.Module) -> None:
    vars(model).pop(_NOTE, None)


@contextlib.contextmanager
def of_rounding(model: Any, configs: Any = None) -> Iterator[None]:
    """In the block, the configs of the model's adapters save its rounding with themselves."""
    configs = list((configs or getattr(model, "peft_config", {})).values())
    if _NOTE not in vars(model):
        configs = []
    folders: list[Path] = []
    for config in configs:
        # A partial, so that a deep copy of the config saves that copy.
        vars(config)["save_pretrained"] = functools.partial(
            _save_config, config, weakref.ref(model), all(map(_keeps_base, configs)), folders.append
        )
    try:
        yield
        for folder in folders:
            sign(folder)
    finally:
        for config in configs:
            vars(config).pop("save_pretrained", None)


@functools.cache
def _wait_for_peft() -> None:
    """Importing peft takes seconds, so it is wrapped when it first takes a model."""

    def notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_model" and type(parent).__module__.startswith("peft."):
            _wrap_peft()

    nn.modules.module.register_module_module_registration_hook(notice)


@functools.cache
def _wrap_peft() -> None:
    from peft import PeftModel

    save = PeftModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        with of_rounding(self.get_base_model(), self.peft_config):
            return save(self, *args, **options)

    PeftModel.save_pretrained = save_pretrained
    trainer_tokenizer.watch_trainers()


def _keeps_base(config: Any) -> bool:
    return keeps_base(getattr(config, "init_lora_weights", True)) and not getattr(
        config, "kasa_config", None
    )


def _save_config(
    config: Any,
    reference: Any,
    is_base_kept: bool,
    on_saved: Callable[[Path], None],
    save_directory: PathLike,
    **options: Any,
) -> None:
    model, folder = reference(), as_path(save_directory)
    rounding, weights = _rounding(model, folder, is_base_kept)
    if rounding.has_weights:
        _write_weights(model, weights, folder / BASE_NAME)
    else:
        (folder / BASE_NAME).unlink(missing_ok=True)
    # peft's `AutoPeftModel` needs these two wherever the field is.
    own = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    field = (options.pop("auto_mapping_dict", None) or own) | {KEY: rounding.entry()}
    type(config).save_pretrained(config, save_directory, auto_mapping_dict=field, **options)
    on_saved(folder)


def _rounding(model: Any, folder: Path, is_base_kept: bool) -> tuple[Rounding, dict[str, Weight]]:
    """The rounding, and by name the weights that are packed."""
    # Whoever loads the adapter repeats what it has done to the base, from the packed values.
    is_own_change = not is_base_kept or any(
        getattr(part, "merged_adapters", None) for part in model.modules()
    )
    slots, layouts, packed = _base_slots(model), {}, {}
    for slot in slots:
        if (weight := whole_weight(slot.tensor)) is not None and slot.tensor.ndim > 1:
            origin = weight.origin if is_own_change else None
            layouts[slot.name] = origin.layout if origin else weight.layout
            if layouts[slot.name].format.packed:
                packed[slot.name] = weight
    note = vars(model)[_NOTE]
    told = [note, *map(read_notes, model.modules())]
    is_calibrated = any(each.get("calibration", {}).get("weights") for each in told)
    has_weights = bool(packed) and (is_calibrated or was_taken_over(model))
    for name in packed if has_weights else ():
        if layouts[name].format.name not in FORMATS:  # No load can ask for it, as with `fp4`.
            layouts[name] = Layout.of(layouts[name].shape, FLOAT_FORMATS[model.dtype])
    changed = None if is_own_change else _changed(model, slots)
    format = note.get("format", "mixed")
    if format is None and not has_weights:
        return Rounding(folder, None, is_in_checkpoint=bool(packed), changed=changed), packed
    if format not in FORMATS or not _is_rounded_to(format, model, slots, layouts):
        format = {name: layout.format.name for name, layout in layouts.items()} or None
    return Rounding(folder, format, has_weights=has_weights, changed=changed), packed


def _changed(model: Any, slots: list[Slot]) -> tuple[str, list[float]] | None:
    """The first weight that a write has widened, but for the vocabulary's, which peft saves."""
    ends: list[nn.Module] = [part for part in model.modules() if isinstance(part, nn.Embedding)]
    ends += filter(None, [output_head(model)])
    saved = {id(tensor) for end in ends for tensor in end.parameters()}
    for slot in slots:
        weight = whole_weight(slot.tensor)
        if weight is not None and weight.is_widened and id(slot.tensor) not in saved:
            return slot.name, first_values(slot.tensor)
    return None


def _base_slots(model: nn.Module) -> list[Slot]:
    """The base's own parameters, by the names that they have without an adapter."""
    return [
        Slot(slot.tensor, [*map(plain_name, slot.names)], slot.holders)
        for slot in parameters.slots(model)
        if not is_in_copy(slot.name) and not _is_adapters(slot, model)
    ]


def _is_adapters(slot: Slot, model: Any) -> bool:
    """An adapter may have the name of a module, such as `mlp`, but holds no weight of ours."""
    is_named = not set(slot.name.split(".")).isdisjoint(getattr(model, "peft_config", ()))
    return is_named and whole_weight(slot.tensor) is None


def _is_rounded_to(format: str, model: Any, slots: list[Slot], layouts: dict[str, Layout]) -> bool:
    """Whether the name of the format is enough to give every weight the one that it has."""
    wrapped = output_head(model)
    bare = (part for part in (wrapped.modules() if wrapped else ()) if not any(part.children()))
    head = next(bare, None)
    stand_in: Any = types.SimpleNamespace(get_output_embeddings=lambda: head)
    wanted = {name: x.format for name, x in select(stand_in, slots, format).layouts.items()}
    held = {n: x.format for n, x in layouts.items() if x.format.packed or n in wanted}
    return held == wanted


def _write_weights(model: Any, weights: dict[str, Weight], path: Path) -> None:
    """A training's checkpoints share one file, where the file system has hard links."""
    keys = [(name, int(weight.key)) for name, weight in weights.items()]
    last, identity = _last_files.get(model, (path, None))
    path.parent.mkdir(parents=True, exist_ok=True)
    if identity != (keys, _identity(last)) or not _link(last, path):
        tensors = {}
        for name, weight in weights.items():
            (packed := weight.copy()).narrow()
            floats = Layout.of(packed.layout.shape, FLOAT_FORMATS[model.dtype])
            layout = None if packed.layout.format.name in FORMATS else floats
            tensors[name] = TensorToWrite(wrap(packed, model.dtype), layout)
        FileContents(tensors, {}, {"source": model.name_or_path}).write(path)
    _last_files[model] = path, (keys, _identity(path))


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _link(source: Path, target: Path) -> bool:
    try:
        with temporary(target.parent) as link:
            os.link(source, link)
            link.replace(target)
    except OSError as error:
        _logger.info("%s is written anew, since it cannot be linked. %s", target, error)
        return False
    return True
