"""A transformers model whose weights have not been read.

This takes the steps of `PreTrainedModel.from_pretrained` one at a time, on `LazyTensor` tensors,
so that missing weights are refused before transformers allocates them and fills them at random.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from torch_tiers._base import transformers_private
from torch_tiers._base.logs import get_logger
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, dropping_writes
from torch_tiers.errors import FormatError, StorageError, TiersError, TiersWarning, worded
from torch_tiers.integrations.huggingface.source.expert_stacks import with_stacks
from torch_tiers.integrations.huggingface.source.model_class import choose_class, named_class
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.mtp_names import MtpNames
from torch_tiers.integrations.huggingface.source.repository import one_line
from torch_tiers.loading.config_sizes import check_sizes, check_weight_count
from torch_tiers.tiers.module.install import set_tensor

_MODEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_HUB_DEFAULTS = dict.fromkeys(
    ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")
)

# Guards what transformers changes for the whole process while it builds, and then puts back:
# the default dtype, `torch.nn.init`, `torch.linspace` and `PreTrainedModel.tie_weights`.
_lock = threading.RLock()
_logger = get_logger()


def checkpoint_dtype(source: Source) -> torch.dtype:
    """The config's dtype, else that of the first float weight, as transformers chooses it."""
    named = source.config.dtype
    named = getattr(torch, named, None) if isinstance(named, str) else named
    if named in _MODEL_DTYPES:
        return named
    dtypes = (tensor.dtype for tensor in read_tensors(source.weight_files()).values())
    return next((dtype for dtype in dtypes if dtype in _MODEL_DTYPES), torch.float32)


def outline(source: Source, *, dtype: torch.dtype, model_class: Any = None) -> Any:
    """The names, shapes, dtypes and ties that `build` gives, on `meta`, from the config alone."""
    with building():
        model = _construct(source, dtype, model_class)
        stand_ins = {name: tensor.detach() for name, tensor in model.state_dict().items()}
        ties = _tied_groups(model)
        transformers_private.load_tensors(model, stand_ins, dtype, [], device="meta")
        _tie(model, ties, absent=model.all_tied_weights_keys)
        model.tie_weights(recompute_mapping=False)
        return model.eval()


def build(
    source: Source,
    *,
    dtype: torch.dtype,
    model_class: Any = None,
    tensors: Mapping[str, LazyTensor] | None = None,
) -> Any:
    """The model that transformers would load, with a `LazyTensor` for each stored tensor.

    `tensors` takes the place of the checkpoint. Its names are the model's own, like those of a
    packed folder, so nothing in it is renamed or converted. A missing weight raises `StorageError`,
    unless the model declares it optional, it is part of a head that `model_class` adds, or it is
    the vector that stands for masked inputs in training, which gives a warning.

    >>> model = build(Source.open("distilbert/distilgpt2"), dtype=torch.float16)  # doctest: +SKIP
    >>> model.lm_head.weight  # doctest: +SKIP
    LazyTensor(shape=(50257, 768), dtype=torch.float16)
    """
    if tensors is None:
        source.weight_files()  # A download must not hold up other threads' models.
    with building():
        model = _construct(source, dtype, model_class)
        fill(source, model, dtype, tensors=tensors, new_head=model_class is not None)
        model.eval()
        model.set_use_kernels(bool(source.load_options.get("use_kernels")))
    _set_generation(model, source)
    return model


def fill(
    source: Source,
    model: Any,
    dtype: torch.dtype,
    *,
    tensors: Mapping[str, LazyTensor] | None = None,
    new_head: bool,
) -> Any:
    """Gives a model on `meta` the tensors of `build`, and says what did not fit."""
    if tensors is None and (source.packed or source.gguf):
        tensors = source.tensors()
    stored = source.tensors() if tensors is None else tensors
    if (names := MtpNames.of(model.config)).is_declared(model.config):
        rest, head = names.split(stored)
        # A model with code of its own may hold its head itself.
        stored = rest if head and not names.is_among(model.state_dict()) else stored
    with building():
        ties = _tied_groups(model)
        if tensors is None and source.importer.inputs_last:
            stored = _with_inputs_first(model, stored)
        stored = with_stacks(model, stored) if tensors is None else stored
        key_mapping = source.load_options.get("key_mapping")
        conversions = (
            transformers_private.weight_conversions(model, key_mapping) if tensors is None else []
        )
        info = transformers_private.load_tensors(model, stored, dtype, conversions, device="cpu")
        if tensors is not None:
            # An empty list would tell `save_pretrained` that this kind of model has no conversions.
            transformers_private.forget_conversions(model)
        _check_shapes(source, info)
        mismatched = {name for name, *_ in info.mismatched_keys}
        absent = _tie(model, ties, absent=info.missing_keys | mismatched)
        resized = mismatched.union(*(group for group in ties if mismatched.intersection(group)))
        info.missing_keys = absent - resized
        transformers_private.drop_optional_keys(model, info)
        _check_missing(source, model, info, new_head)
        if info.unexpected_keys and tensors is None and not new_head:
            unused = _some(info.unexpected_keys)
            _logger.warning("%s has %s, which its config has no place for.", source.name, unused)
        _start_fresh(model, ties, absent)
        _tie_equal(model, tensors)
    return info


def check_present(source: Source, model: Any, present: set[str], new_head: bool) -> None:
    """Raises what `fill` would, if a checkpoint gave an outline only the tensors of these names."""
    missing = model.state_dict().keys() - present
    for group in _tied_groups(model):
        missing -= set(group) if present.intersection(group) else set()
    if new_head:
        # Only loaded weights show where a head starts, but no head has numbered blocks.
        blocks = re.compile(rf"{model.base_model_prefix}\.(.*\.)?\d+\.")
        missing = set(filter(blocks.match, missing))
    missing = {name for name in missing if not _is_mask_vector(model, name)}
    info = SimpleNamespace(missing_keys=missing, unexpected_keys=set())
    transformers_private.drop_optional_keys(model, info)
    _check_missing(source, model, info, new_head=False)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """One thread at a time, and no progress bar from that thread."""
    builder = threading.get_ident()

    def hook(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() == builder:
            return logging.EmptyTqdm(*args, **kwargs)
        return previous(factory, args, kwargs) if previous else factory(*args, **kwargs)

    with _lock, torch.inference_mode(False):
        previous = None
        previous = logging.set_tqdm_hook(hook)
        try:
            yield
        finally:
            logging.set_tqdm_hook(previous)


@contextlib.contextmanager
def constructing(model_class: Any, dtype: torch.dtype, config: Any) -> Iterator[None]:
    """Modules that are made in this block are on `meta`."""
    with contextlib.ExitStack() as stack:
        for context in transformers_private.construction_contexts(model_class, dtype, config):
            stack.enter_context(context)
        yield


def _construct(source: Source, dtype: torch.dtype, model_class: Any) -> Any:
    """The model on `meta`, its declared ties not yet made."""
    if dtype not in _MODEL_DTYPES:
        raise FormatError(f"dtype={dtype!r} is not torch.float32, torch.bfloat16 or torch.float16.")
    transformers_private.check_names()
    chosen, config = choose_class(source, model_class)
    check_sizes(config.to_dict(), source.name)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    with constructing(chosen, dtype, config):
        try:
            model = chosen(config, **source.model_arguments)
        # Each constructor objects in its own way to a config that it cannot use.
        except Exception as error:
            kind = TiersError if source.model_arguments else StorageError
            given = "".join(f" and {name}=" for name in source.model_arguments)
            raise kind(
                f"Cannot build {chosen.__name__} from the config of {source.name}{given}: "
                f"{one_line(error)}."
            ) from error
        transformers_private.patch_output_recorders(model)
    check_weight_count(model, source.name)
    return model


def _with_inputs_first(model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """Transposes the quantized weights of GPT-2's kind of layer. A square one would load wrong."""
    prefix = f"{model.base_model_prefix}."
    layers = (name for name, module in model.named_modules() if isinstance(module, Conv1D))
    names = {f"{name.removeprefix(prefix)}.weight" for name in layers}
    return {
        name: tensor.t() if name.removeprefix(prefix) in names and tensor.coding else tensor
        for name, tensor in stored.items()
    }


def _tied_groups(model: Any) -> list[list[str]]:
    """The names of each tensor that the model declares tied, or that its constructor shares."""
    groups = defaultdict(list)
    tensors = model.state_dict(keep_vars=True)
    for name in tensors:
        groups[id(tensors.get(model.all_tied_weights_keys.get(name), tensors[name]))].append(name)
    return [
        sorted(names, key=model.all_tied_weights_keys.__contains__)
        for names in groups.values()
        if len(names) > 1
    ]


def _tie(model: Any, groups: list[list[str]], absent: Collection[str]) -> set[str]:
    """Gives each absent name the tensor of one tied to it. Returns those that are still absent."""
    left = set(absent)
    for group in groups:
        if present := [name for name in group if name not in absent]:
            for name in left.intersection(group):
                set_tensor(model, name, model.get_parameter_or_buffer(present[0]))
            left.difference_update(group)
    return left


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def _check_shapes(source: Source, info: Any) -> None:
    for name, trace in info.conversion_errors.items():
        reason = " ".join(trace.splitlines()[-2:])
        raise StorageError(f"{source.name} has no valid parts for {name}: {reason}.")
    if info.mismatched_keys and not source.load_options.get("ignore_mismatched_sizes"):
        name, stored, wanted = min(info.mismatched_keys)
        others = len(info.mismatched_keys) - 1
        afresh = worded(", or pass ignore_mismatched_sizes=True to start those weights fresh", "")
        raise StorageError(
            f"{name} of {source.name} has the shape {tuple(stored)}, where the config asks for "
            f"{tuple(wanted)}{f', and {others} more differ' if others else ''}. Correct the "
            f"config{afresh}."
        )


def _check_missing(source: Source, model: Any, info: Any, new_head: bool) -> None:
    missing = info.missing_keys
    if missing and new_head:
        missing = missing - _new_head(source, model, missing)
    if missing and all(_is_mask_vector(model, name) for name in missing):
        warnings.warn(
            f"{source.name} lacks {_some(missing)}, which starts afresh, as in transformers. "
            "It stands for inputs that are masked in training, and no other output depends on it.",
            TiersWarning,
            stacklevel=2,
        )
    elif missing:
        unused = f" It has {_some(info.unexpected_keys)}, unused." if info.unexpected_keys else ""
        raise StorageError(
            f"{source.name} lacks {_some(missing)}, which {type(model).__name__} needs.{unused} "
            "Fetch the checkpoint again, or pass the model_class that it was saved from."
        )


def _is_mask_vector(model: Any, name: str) -> bool:
    """Whether it is the mask token, outside all layers and blocks, which fine-tuning drops."""
    if "mask" not in name.rpartition(".")[2]:
        return False
    path, tensor = name.split(".")[:-1], model.get_parameter_or_buffer(name)
    is_in_layer = next(model.get_submodule(".".join(path)).children(), None) is None
    return tensor.squeeze().ndim <= 1 and not is_in_layer and not any(map(str.isdigit, path))


def _new_head(source: Source, model: Any, missing: set[str]) -> set[str]:
    """Those of `missing` that belong to a head or pooler which the checkpoint's class lacks."""
    saved_class = named_class(source)
    if saved_class is type(model):
        return set()
    prefix = f"{model.base_model_prefix}."
    saved: set[str] = set()
    if saved_class is not None:
        plain = dataclasses.replace(source, model_arguments={})
        names = _construct(plain, torch.float32, saved_class).state_dict()
        saved = {name.removeprefix(prefix) for name in names}
    loaded = [name for name, t in model.state_dict().items() if isinstance(t, LazyTensor)]

    def is_new(name: str) -> bool:
        if name.removeprefix(prefix) in saved:
            return False
        if pooler := re.match(r"(.*\.)?pooler\.", name):
            return not any(other.startswith(pooler[0]) for other in loaded)
        if model.base_model is not model:
            return not name.startswith(prefix)
        # With no base model to be outside of, a head is a child that the checkpoint has none of.
        child = name.partition(".")[0]
        return not any(other.partition(".")[0] == child for other in loaded)

    return set(filter(is_new, missing)) if loaded else set()


def _start_fresh(model: Any, ties: list[list[str]], absent: set[str]) -> None:
    """Computes the non-persistent buffers and initialises what is absent, as transformers does."""
    twins = {name for group in ties for name in group[1:] if name in absent}
    for name in twins:
        transformers_private.mark_initialized(model.get_parameter_or_buffer(name))
    transformers_private.allocate_missing(model, absent - twins)
    # Some models read their weights while they initialise, or write to all when only one is new.
    for module in model.modules():
        if {type(tensor) for tensor in (*module.parameters(), *module.buffers())} == {LazyTensor}:
            transformers_private.mark_initialized(module)
    with dropping_writes():
        model.initialize_weights()
    _tie(model, ties, absent=twins)


def _tie_equal(model: Any, tensors: Mapping[str, LazyTensor] | None) -> None:
    """Ties the names that were both stored, where their values are the same."""
    model.tie_weights(missing_keys=set(), recompute_mapping=False)
    own = model.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    for name, tensor in (tensors or {}).items():
        if isinstance(own.get(name), LazyTensor):
            set_tensor(
                model, name, model.get_parameter_or_buffer(first.setdefault(id(tensor), name))
            )


def _set_generation(model: Any, source: Source) -> None:
    if not model.can_generate() or not hasattr(model, "adjust_generation_fn"):
        return
    # Reading it here reports a damaged file, which transformers would pass over in silence.
    if source.generation_config is None and source.file("config.json") is None:
        return
    try:
        model.adjust_generation_fn(
            source.load_options.get("generation_config"),
            False,
            None,
            source.name,
            trust_remote_code=source.load_options.get("trust_remote_code"),
            **_HUB_DEFAULTS | source.repository.options,
        )
    except (OSError, TypeError, ValueError) as error:
        raise StorageError(
            f"The generation settings of {source.name} are not valid: {one_line(error)}."
        ) from error
