"""Every private name of transformers that the package uses, so that a new one is checked here.

transformers is imported on use. A name that is called or read raises when it is gone. One that is
only written, looked up in a dictionary or overridden would not, so those are checked by name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from torch_tiers.errors import TiersError

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Keys of a config's `__dict__`, for paths on which its properties would take too long.
ATTENTION_KEY = "_attn_implementation_internal"
OUTPUT_ATTENTIONS_KEY = "_output_attentions"
GENERATION_STEPS = "_prefill", "_update_model_kwargs_for_generation", "_sample"
CAPTURING_HOOKS_MODULE = "transformers.utils.output_capturing"
"""Where the forward hooks come from with which transformers collects hidden states."""


@functools.cache
def check_names() -> None:
    """Raises if this transformers lacks one of the names whose loss would go unnoticed."""
    import transformers

    config, model = transformers.PreTrainedConfig(), transformers.PreTrainedModel
    _require(vars(config), ATTENTION_KEY, OUTPUT_ATTENTIONS_KEY)
    _require(dir(type(config)), "_attn_implementation", "_experts_implementation")
    _require(dir(model), "_hf_peft_config_loaded", "_initialize_weights")
    _require(dir(transformers.GenerationMixin), "_valid_auto_compile_criteria")
    _require(_mentioned(transformers.GenerationMixin), "_is_user_defined")
    _require(dir(transformers.GenerationMixin), "_sample", "_assisted_decoding")
    _require(inspect.unwrap(model._initialize_weights).__code__.co_names, "_is_hf_initialized")
    if importlib.util.find_spec(CAPTURING_HOOKS_MODULE) is None:
        raise _untested(f"has no {CAPTURING_HOOKS_MODULE}")
    capturing = importlib.import_module(CAPTURING_HOOKS_MODULE)
    _require(vars(capturing), "_active_collector")
    _require(_mentioned(capturing), "_output_capturing_hooks_installed")
    _require(_mentioned(model.loss_function), "_loss_function")
    _require(dir(transformers.AutoModel), "_model_mapping")
    experts = _mentioned(importlib.import_module("transformers.integrations.moe"))
    _require(experts, "_apply_gate", "has_gate")
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):
        _require(experts, "_is_expert_parallel", "has_post_expert_norm")


def _mentioned(owner: Any) -> set[str]:
    """The names and strings in a property's getter, or in the functions of a module."""
    functions = [owner.fget] if isinstance(owner, property) else vars(owner).values()
    waiting = [each.__code__ for each in functions if inspect.isfunction(each)]
    found: set[str] = set()
    while waiting:
        code = waiting.pop()
        found.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        waiting += filter(inspect.iscode, code.co_consts)
    return found


def _require(present: Collection[str], *names: str) -> None:
    if missing := [name for name in names if name not in present]:
        raise _untested(f"has no {missing[0]}")


def _untested(difference: str) -> TiersError:
    return TiersError(
        f"transformers {sys.modules['transformers'].__version__} {difference}, which torch_tiers "
        "relies on. Upgrade torch-tiers, or install transformers 5.27, which is tested."
    )


def _checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Says plainly when a name or a signature that `function` itself uses has changed."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except (ImportError, AttributeError, TypeError) as error:
            if len(traceback.extract_tb(error.__traceback__)) > 2:
                raise
            raise _untested(f"has changed a private name ({error})") from error

    return call


@functools.cache
@_checked
def cache_argument() -> str:
    """What models and blocks call their cache. It was `past_key_values` in earlier releases."""
    from transformers.masking_utils import create_causal_mask

    takes_cache = "cache" in inspect.signature(create_causal_mask).parameters
    return "cache" if takes_cache else "past_key_values"


def cache_names() -> Sequence[str]:
    """Under which a model's output may hold its cache."""
    return [
        cache_argument(),
        *importlib.import_module("transformers.generation.utils").ALL_CACHE_NAMES,
    ]


@_checked
def takes_dynamic_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


@_checked
def generation_config(model: Any, given: Any, options: Mapping[str, Any]) -> Any:
    """The settings that `generate` would take from its arguments, the model and its defaults."""
    with unlogged():  # It would name the model's settings for sampling, where there is none.
        config, unknown = model._prepare_generation_config(given, **options)
    if unknown := sorted(unknown.keys() - {"output_attentions", "output_hidden_states"}):
        raise TiersError(f"{unknown[0]} is no setting of generation. Drop it.")
    with unlogged():
        model._prepare_special_tokens(config, True, device="cpu")
    return config


@_checked
def logits_processors(model: Any, config: Any, ids: torch.Tensor, own: Sequence[Any]) -> Any:
    """Those that `generate` would apply after the prompt `ids`."""
    return model._get_logits_processor(config, ids.shape[1], ids, None, list(own), "cpu", {})


@_checked
def forward_step(model: Any, ids: Any, config: Any, kwargs: dict[str, Any], is_first: bool) -> Any:
    """One step of transformers' own loop. It brings `kwargs` up to date, and gives the logits."""
    if is_first:
        output = model._prefill(ids, config, kwargs, is_first_iteration=True)
    else:
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs)
        output = model(**inputs, return_dict=True)
    kwargs.update(model._update_model_kwargs_for_generation(output, kwargs))
    return output.logits[:, -1].to("cpu", torch.float32, copy=True)


@_checked
def plain_loop(model: Any) -> Callable[..., Any]:
    return type(model)._sample


@_checked
def pad_token(config: Any) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def is_users_cache(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


class GenerationLoops:
    """`generate` prepares its processors and criteria, and then looks up its loop on the class.

    Its `custom_generate` would do too, but gets neither the tokenizer nor a draft model.
    """

    def run_loop(self, plain: Callable[..., Any], ids: torch.Tensor, /, **options: Any) -> Any:
        """`plain` is transformers' own loop for greedy, sampled or assisted decoding."""
        raise NotImplementedError

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_loop(super()._sample.__func__, *args, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self, *args: Any, inputs_tensor: Any = None, **kwargs: Any) -> Any:
        plain = super()._assisted_decoding.__func__  # type: ignore[misc]
        return self.run_loop(plain, *args, inputs_tensor=inputs_tensor, **kwargs)


@_checked
def construction_contexts(model_class: Any, dtype: torch.dtype, config: Any) -> list[Any]:
    """Those in which `from_pretrained` builds a model on `meta`."""
    takes_config = "config" in inspect.signature(model_class.get_init_context).parameters
    return model_class.get_init_context(dtype, False, False, False, *[config] * takes_config)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """transformers logs nothing from this thread, and what it says once is still to be said."""
    from transformers.utils import logging

    thread, handlers = threading.get_ident(), list(logging.get_logger().handlers)
    count = logging.warning_once.cache_info().currsize

    def is_of_another_thread(record: Any) -> bool:
        return bool(record.thread != thread)

    for handler in handlers:
        handler.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_of_another_thread)
        if logging.warning_once.cache_info().currsize != count:
            logging.warning_once.cache_clear()


def is_model(module: object) -> bool:
    """Whether it is a `PreTrainedModel`. This imports nothing."""
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


@_checked
def causal_loss_function() -> Callable[..., torch.Tensor]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


@_checked
def decodes_by_backend(tokenizer: Any) -> bool:
    """Whether its `decode` is that of its `backend_tokenizer`, but for cleaning up spaces."""
    from transformers import PreTrainedTokenizerFast as plain

    kind = type(tokenizer)
    return issubclass(kind, plain) and (kind.decode, kind._decode) == (plain.decode, plain._decode)


def has_causal_loss(model: Any) -> bool:
    """Whether `model.loss_function` is the usual one. Reading that would log a warning."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    usual = causal_loss_function()
    return vars(model).get("_loss_function", LOSS_MAPPING.get(model.loss_type, usual)) is usual


def forget_loss_function(model: Any, function: Callable[..., Any]) -> None:
    """If `model.loss_function` was set to `function`, it is the class's own again."""
    if vars(model).get("_loss_function") is function:
        del vars(model)["_loss_function"]


def forget_output_hooks(model: Any) -> None:
    """For a copy without hooks, so that those which collect hidden states are installed again."""
    for part in model.modules():
        vars(part).pop("_output_capturing_hooks_installed", None)


def has_own_adapter(model: Any) -> bool:
    """Whether transformers itself, not `get_peft_model`, has put an adapter in."""
    return bool(model._hf_peft_config_loaded)


def mark_own_adapter(model: Any) -> None:
    """Has the model treat the adapter in it as one from its own `load_adapter`."""
    model._hf_peft_config_loaded = True


def attention_implementation(config: Any) -> Any:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: Any) -> None:
    config._attn_implementation = name


def experts_implementation(config: Any) -> Any:
    return config._experts_implementation


def set_experts_implementation(config: Any, name: Any) -> None:
    config._experts_implementation = name


def mask_functions() -> tuple[Any, Callable[..., Any]]:
    """The registry of the functions that make masks, and the one that it has for sdpa."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

    return ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask


def collects_inner_outputs() -> bool:
    """Whether the running model wants more of its blocks than their hidden states."""
    wanted = sys.modules[CAPTURING_HOOKS_MODULE]._active_collector.get() or ()
    return any("hidden_states" not in name for name in wanted)


def is_experts(module: object) -> bool:
    """Whether it takes its forward from the registry of experts, and holds all of them."""
    is_registered = all(hasattr(module, name) for name in ("_apply_gate", "has_gate", "config"))
    return is_registered and not getattr(module, "_is_expert_parallel", False)


def activate_experts(module: Any, projected: Any) -> Any:
    """What experts do between their two products."""
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


def finish_experts(module: Any, out: Any, experts: Any) -> Any:
    """What they do after the second, given the expert of each row."""
    is_normed = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(out, experts) if is_normed else out


@_checked
def auto_classes() -> list[Any]:
    """`AutoModel` and each of its kin with a head."""
    from transformers.models.auto import modeling_auto

    return [auto for name, auto in vars(modeling_auto).items() if name.startswith("AutoModel")]


def causal_class_name(model_type: str) -> str:
    from transformers.models.auto import modeling_auto

    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def experts_registry() -> Any:
    from transformers.integrations import moe

    return moe.ALL_EXPERTS_FUNCTIONS


def is_auto_class(cls: type) -> bool:
    return hasattr(cls, "_model_mapping")


def has_class_for(auto: Any, config: Any) -> bool:
    return type(config) in auto._model_mapping


@_checked
def class_for(auto: Any, config: Any) -> Any:
    """The model class that `auto` has registered for the config, or None."""
    from transformers.models.auto import auto_factory

    if not has_class_for(auto, config):
        return None
    return auto_factory._get_model_class(config, auto._model_mapping)


@_checked
def remote_class_importer() -> Callable[..., Any]:
    """The function that runs a repository's own code, and returns one of its classes."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module


@_checked
def with_generation(remote_class: Any) -> Any:
    """The class, or a subclass with `generate` if it was written when every model had that."""
    from transformers.models.auto import auto_factory

    return auto_factory.add_generation_mixin_to_remote_model(remote_class)


@_checked
def patch_output_recorders(model: Any) -> None:
    """What `from_pretrained` does right after it has constructed a model."""
    from transformers import monkey_patching

    monkey_patching.patch_output_recorders(model)


@_checked
def weight_conversions(model: Any, key_mapping: Any) -> list[Any]:
    """How a checkpoint's tensors are renamed, merged and split to become the model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, key_mapping)


@_checked
def merged_stacks(model: Any) -> dict[str, int]:
    """The last names of parameters that loading stacks, and how many matrices make each slice."""
    from transformers.core_model_loading import MergeModulelist

    return {
        target.rpartition(".")[2]: len(each.source_patterns)
        for each in weight_conversions(model, None)
        if any(isinstance(op, MergeModulelist) for op in getattr(each, "operations", ()))
        for target in each.target_patterns
    }


@_checked
def joins_experts(model: Any) -> bool:
    """Whether loading gathers experts that are stored one by one, by whatever operation."""
    patterns = (each.source_patterns for each in weight_conversions(model, None))
    return any("experts.*." in pattern for own in patterns for pattern in own)


@_checked
def load_tensors(
    model: Any, stored: Mapping[str, Any], dtype: torch.dtype, conversions: list[Any], device: str
) -> Any:
    """Renames, merges and casts `stored` into the model, and says what did not fit."""
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=conversions,
        # Any entry for the disk has tensors taken in turn. Otherwise each is handed to a thread at
        # once, which costs 3 KiB a tensor and a heap for each thread.
        device_map={"": device, "no such module": "disk"},
    )
    return convert_and_load_state_dict_in_model(model, dict(stored), settings)[0]


@_checked
def filled_names(model: Any, stored: Iterable[str], conversions: list[Any]) -> set[str]:
    """At least the names in the model that `load_tensors` would fill from these."""
    from transformers import core_model_loading as loading

    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    targets = {key: each.target_patterns for each in converters for key in each.source_patterns}
    own, prefix, found = model.state_dict(), model.base_model_prefix, set()
    for name in sorted(stored, key=loading.dot_natural_key):
        renamed, pattern = loading.rename_source_key(name, renamings, converters, prefix, own)
        found |= {name, renamed, loading.rename_source_key(name, [], [], prefix, own)[0]}
        if pattern is not None:
            # One tensor may be cut into several, and then the first of those stands for all.
            first = targets[pattern][0]
            found |= {renamed.replace(first, other) for other in targets[pattern]}
    return found


@_checked
def forget_conversions(model: Any) -> None:
    """Drops the record that `load_tensors` left, from which `save_pretrained` converts back."""
    del model._weight_conversions


@_checked
def drop_optional_keys(model: Any, info: Any) -> None:
    """Takes out of `load_tensors`' answer the names that the model says may be absent or extra."""
    model._adjust_missing_and_unexpected_keys(info)


def mark_initialized(module_or_tensor: Any) -> None:
    """Has `initialize_weights` pass over it."""
    module_or_tensor._is_hf_initialized = True


@_checked
def allocate_missing(model: Any, names: set[str]) -> None:
    """Gives memory on the CPU to these tensors and to the non-persistent buffers."""
    model._move_missing_keys_from_meta_to_device(names, None, None, None)


def _require_overridden(hooks: type, inherited: Any) -> None:
    names = [name for name in vars(hooks) if name[0] == "_" and not name.startswith("__")]
    _require([name for name in names if hasattr(inherited, name)], *names)


@dataclass(frozen=True)
class FoundCheckpoint:
    """What `from_pretrained` has made of its arguments. `options` are under their names there."""

    name: str
    files: tuple[Path, ...]
    dtype: torch.dtype
    options: dict[str, Any]
    adapter: str | None
    """The name of the one that will be added once the weights are there."""
    adapter_options: dict[str, Any]


class QuantizerHooks:
    """Goes before `HfQuantizer` among a class's bases, and calls three methods of that class.

    `load_weights` takes the place of transformers' reading of files, once `hand_over_loads` has
    run. It returns what `load_tensors` does.
    """

    before_files: Callable[[Any], None]
    load_weights: Callable[[Any, FoundCheckpoint], Any]
    after_weights: Callable[[Any], None]
    is_loading = has_loaded = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _require_overridden(QuantizerHooks, super())

    def update_attn_implementation(self, config: Any) -> Any:
        check_names()
        self.is_loading = True
        self.before_files(config)
        return config

    update_tp_plan = update_attn_implementation  # The same moment in earlier releases.

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if not self.is_loading:
            raise _untested("shows a quantizer no config")
        self.is_loading = self.has_loaded = False
        self.after_weights(model)
        return model


@_checked
def hand_over_loads(config_class: Any, merge_configs: Callable[[Any, Any], Any]) -> None:
    """Wraps three steps of `from_pretrained`. Loads without our quantizer pass through as before.

    A quantizer's own hooks get only whole tensors that are read already, and never the caller's
    config if the folder has one. `merge_configs` takes those two configs, in that order.
    """
    from transformers import PreTrainedModel
    from transformers.quantizers.auto import AutoHfQuantizer, AutoQuantizationConfig

    load, finalize = PreTrainedModel._load_pretrained_model, PreTrainedModel._finalize_model_loading
    merge = AutoHfQuantizer.merge_quantization_configs

    def load_ours(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kw: Any
    ) -> Any:
        hooks = load_config.hf_quantizer
        if not (isinstance(hooks, QuantizerHooks) and hooks.is_loading and checkpoint_files):
            return load(model, state_dict, checkpoint_files, load_config, *args, **kw)
        hooks.has_loaded = True
        return hooks.load_weights(model, _found(model, checkpoint_files, load_config)), None

    def finalize_ours(model: Any, load_config: Any, loading_info: Any) -> Any:
        hooks = load_config.hf_quantizer
        is_done = isinstance(hooks, QuantizerHooks) and hooks.has_loaded
        return loading_info if is_done else finalize(model, load_config, loading_info)

    def merge_ours(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        stored, given = quantization_config, quantization_config_from_args
        if isinstance(given, config_class):
            stored = AutoQuantizationConfig.from_dict(stored) if type(stored) is dict else stored
            if isinstance(stored, config_class):
                return merge_configs(given, stored)
        return merge(stored, given)

    PreTrainedModel._load_pretrained_model = staticmethod(load_ours)
    PreTrainedModel._finalize_model_loading = staticmethod(finalize_ours)
    AutoHfQuantizer.merge_quantization_configs = staticmethod(merge_ours)


@_checked
def _found(model: Any, files: Sequence[str], settings: Any) -> FoundCheckpoint:
    hub = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
    options = {name: settings.download_kwargs[name] for name in hub}
    # The caller's `key_mapping` comes before the conversions that the model has anyway.
    own_count = len(settings.weight_mapping) - len(weight_conversions(model, None))
    renamed = {
        each._original_source_patterns[0]: each._original_target_patterns[0]
        for each in settings.weight_mapping[:own_count]
    }
    options["key_mapping"] = renamed or None
    options["ignore_mismatched_sizes"] = settings.ignore_mismatched_sizes
    name = str(settings.pretrained_model_name_or_path)
    return FoundCheckpoint(name, tuple(map(Path, files)), settings.dtype, options, *_next_adapter())


def _next_adapter() -> tuple[str | None, dict[str, Any]]:
    """A quantizer is not told of it, so it is read from the running `from_pretrained`."""
    from transformers import PreTrainedModel

    code = inspect.unwrap(PreTrainedModel.from_pretrained.__func__).__code__
    _require(code.co_varnames, "_adapter_model_path", "adapter_kwargs")
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    if (frame := next(frames, None)) is None or not (name := frame.f_locals["_adapter_model_path"]):
        return None, {}
    return str(name), dict(frame.f_locals["adapter_kwargs"])


class CompilesOnRequest:
    """Goes before a model's class. `generate` then compiles only if given a `compile_config`."""

    def _valid_auto_compile_criteria(self, model_kwargs: Any, generation_config: Any) -> bool:
        inherited: Any = super()
        is_asked = generation_config.compile_config is not None
        return is_asked and inherited._valid_auto_compile_criteria(model_kwargs, generation_config)


class TrainerHooks:
    """Goes before `Trainer` among a class's bases, and offers that class each save and resume.

    Where its method returns False, transformers does the work.
    """

    _save_own_optimizer: Callable[[str], bool]
    _load_own_optimizer: Callable[[str], bool]
    _load_own_weights: Callable[[str, Any], bool]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _require_overridden(TrainerHooks, super())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        inherited: Any = super()
        if not self._save_own_optimizer(output_dir):
            inherited._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self: Any, output_dir: str) -> None:
        """The first rank writes the trainer's state next, which marks the checkpoint as whole."""
        inherited: Any = super()
        inherited._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        inherited: Any = super()
        if checkpoint is None or not self._load_own_optimizer(checkpoint):
            inherited._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        inherited: Any = super()
        if not self._load_own_weights(resume_from_checkpoint, model or self.model):
            inherited._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self: Any) -> None:
        inherited: Any = super()
        folder = self.state.best_model_checkpoint
        if folder is None or not self._load_own_weights(folder, self.model):
            inherited._load_best_model()
