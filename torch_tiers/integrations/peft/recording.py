"""Has peft save with each adapter how the base under it is rounded, and check that as it loads.

peft offers no hook for that, so `PeftModel`'s methods are wrapped, once a model of ours and peft
are in one process. Other models pass through.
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
from torch_tiers._base.system import system
from torch_tiers.errors import FormatError
from torch_tiers.integrations import model_methods, trainer_tokenizer
from torch_tiers.integrations.bitsandbytes import was_taken_over
from torch_tiers.integrations.peft.adapter import is_in_copy, keeps_base, plain_name
from torch_tiers.integrations.peft.rounding import (
    BASE_NAME,
    CONFIG_NAME,
    KEY,
    Rounding,
    first_values,
    sign,
)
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
_IS_AUTO = "_tiers_format_is_auto"
_logger = get_logger()
_last_files: weakref.WeakKeyDictionary[nn.Module, tuple[Path, object]] = weakref.WeakKeyDictionary()


def adapt(model: nn.Module, converted: nn.Module) -> None:
    """`converted` is the module that was loaded or quantized: `model`, or one that holds it."""
    note = read_notes(converted) if "format" in read_notes(converted) else read_notes(model)
    vars(model)[_NOTE] = {
        topic: note[topic] for topic in ("format", "calibration") if topic in note
    }
    mark_auto(model, _IS_AUTO in vars(model))  # A pickle keeps the mark, and not the method.
    if "peft.peft_model" in sys.modules:
        _wrap_peft()
    else:
        _wait_for_peft()


def release(model: nn.Module) -> None:
    vars(model).pop(_NOTE, None)
    mark_auto(model, False)


def mark_auto(model: Any, is_auto: bool) -> None:
    """Says whether the format was left to us. Only then is an adapter of another one refused."""
    vars(model).pop(_IS_AUTO, None)
    _LoadAdapter.remove(model)
    if is_auto:
        vars(model)[_IS_AUTO] = True
        _LoadAdapter.install(model)


class _LoadAdapter(model_methods.ModelMethod):
    name = "load_adapter"

    def __call__(self, peft_model_id: Any = None, *args: Any, **options: Any) -> Any:
        model = self.model
        _check_base(model, peft_model_id, options.get("adapter_kwargs") or {})
        return type(model).load_adapter(model, peft_model_id, *args, **options)


def _check_base(model: Any, name: PathLike | None, options: dict[str, Any]) -> None:
    """An adapter has learnt to offset its base's rounding, and over another gives other answers."""
    if _IS_AUTO not in vars(model) or name is None:
        return
    folder = Path(name, options.get("subfolder") or "")
    trained = Rounding.read(folder) if (folder / CONFIG_NAME).is_file() else None
    if trained is None or trained.format is None:
        return
    formats = {trained.format} if isinstance(trained.format, str) else {*trained.format.values()}
    here = _rounding(model, folder, is_base_kept=True)[0]
    is_same = (trained.format, trained.has_weights) == (here.format, here.has_weights)
    if not is_same and any(FORMATS[each].packed for each in formats & FORMATS.keys()):
        raise FormatError(
            f"The adapter in {folder} was trained over a base in {', '.join(sorted(formats))}, "
            "and this one was loaded with no format and is rounded in another way. "
            f"tt.from_pretrained({str(folder)!r}) loads the model that was trained. To run the "
            "adapter over another base, name that base's format."
        )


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

    save, load = PeftModel.save_pretrained, PeftModel.load_adapter
    create = PeftModel.from_pretrained.__func__

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        with of_rounding(self.get_base_model(), self.peft_config):
            return save(self, *args, **options)

    @functools.wraps(load)
    def load_adapter(self: Any, model_id: Any, *args: Any, **options: Any) -> Any:
        _check_base(self.get_base_model(), model_id, options)
        return load(self, model_id, *args, **options)

    # It calls `load_adapter` too, but only after it has changed the model.
    @functools.wraps(create)
    def from_pretrained(cls: type, model: Any, model_id: Any, *args: Any, **options: Any) -> Any:
        _check_base(model, model_id, options)
        return create(cls, model, model_id, *args, **options)

    PeftModel.save_pretrained, PeftModel.load_adapter = save_pretrained, load_adapter
    PeftModel.from_pretrained = classmethod(from_pretrained)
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
            system.replace(link, target)
    except OSError as error:
        _logger.info("%s is written anew, since it cannot be linked. %s", target, error)
        return False
    return True
