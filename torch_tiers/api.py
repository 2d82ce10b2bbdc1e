"""The public functions. Each checks its arguments and hands the work to the layers below."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torch_tiers._base import diffusers_private, transformers_private
from torch_tiers._base.paths import PathLike, as_path, names_gguf
from torch_tiers._base.units import Size
from torch_tiers.errors import FormatError, TiersError
from torch_tiers.fusion.optimize import deoptimize_module, optimize_module
from torch_tiers.integrations import bitsandbytes, distributed, model_methods
from torch_tiers.integrations.diffusers import export as diffusers_export
from torch_tiers.integrations.diffusers.pipeline import Components, changing, models_of, module_of
from torch_tiers.integrations.diffusers.turns import measure_turns
from torch_tiers.loading import loader
from torch_tiers.loading.live_module import LiveModule, budget_for
from torch_tiers.loading.module_file import ModuleFile
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.source import LoadSource
from torch_tiers.quality.metrics import Quality
from torch_tiers.quality.modules import examples_for, quantize_calibrated
from torch_tiers.quant import QuantizedTensor, parameters
from torch_tiers.quant.quantize import quantize_module, quantize_tensor
from torch_tiers.quant.selection import Formats, Skip, check_calibratable
from torch_tiers.storage import staged_folder
from torch_tiers.tiers.machine import BudgetOptions, DeviceLike, MaxMemory
from torch_tiers.tiers.module import report as reports
from torch_tiers.tiers.module.materialize import materialize_module
from torch_tiers.tiers.module.save import contents_of, named_tensors
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.plan.policies import Policy
from torch_tiers.tiers.runtime.meter import Meter

M = TypeVar("M", bound=nn.Module)
P = TypeVar("P")
"""A module, or a pipeline of diffusers."""


_FILE_SUFFIXES = ".gguf", ".safetensors"


def from_pretrained(
    source: PathLike,
    *,
    format: Formats | None = "auto",
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    batch: int = 1,
    context: int = 1024,
    kv_format: str | None = None,
    prompt_cache: bool | PathLike | None = None,
    prompt_cache_size: Size | None = None,
    speculate: bool = True,
    draft: PathLike | None = None,
    example: Any = None,
    training: bool = False,
    model_class: type | None = None,
    skip: Skip = (),
    calibration: Any = None,
    bits: float | None = None,
    optimize: bool = True,
    progress: bool | None = None,
    **hf_options: Any,
) -> Any:
    """Loads a hub name, a folder or a GGUF file within a budget, as the class its config names.

    It may be a model of transformers, or a pipeline or model of diffusers. A folder with an adapter
    gives the model with that adapter on it, as in transformers.

    `ram` is the most that the model adds to the process's peak memory, from this call on, at
    `batch` and `context`. The weights are converted piece by piece, once, into the cache or
    `offload_folder`. `format=None` keeps the checkpoint's precision. `model_class` picks another
    head. `progress=False` silences the bar. `hf_options` are transformers' own, such as `dtype`.

    `auto` mixes the formats to fill the budget, or to a mean of `bits` a weight. `calibration`
    makes rounding cost less: it takes texts, token ids or inputs, or `True` to have a language
    model write its own sample. `kv_format` rounds the KV cache to `fp16`, `int8` or `q4`. A cache
    that does not fit spills to disk, with the same results.

    With `prompt_cache=True`, `generate` computes no start of a prompt twice. A folder in its place
    keeps them for later processes too, in `prompt_cache_size` at most, which is 8 GiB by default.

    `generate` checks guesses at later tokens in the pass of the next, unless `speculate=False`.
    `draft` names a small model of the same family that guesses too, within the same budget.

        model = tt.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB")
    """
    options = _load_options(locals())
    _import_loader("from_pretrained")
    model = loader.load(functools.partial(_open, source), options)
    return model if transformers_private.is_model(model) else _adapted(model)


def load_tokenizer(source: PathLike, **hf_options: Any) -> Any:
    """The tokenizer of what `from_pretrained` takes. That of a GGUF file comes from the file.

    tokenizer = tt.load_tokenizer("smol.gguf")
    """
    require_transformers("load_tokenizer")
    from torch_tiers.integrations.huggingface.source.model_source import Source
    from torch_tiers.integrations.huggingface.traits import resolve_traits

    return resolve_traits(Source.open(source, **hf_options)).tokenizer()


def plan(
    source_or_module: Any,
    *,
    format: Formats | None = "auto",
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    batch: int = 1,
    context: int = 1024,
    kv_format: str | None = None,
    prompt_cache: bool | PathLike | None = None,
    prompt_cache_size: Size | None = None,
    speculate: bool = True,
    draft: PathLike | None = None,
    example: Any = None,
    training: bool = False,
    model_class: type | None = None,
    skip: Skip = (),
    calibration: Any = None,
    bits: float | None = None,
    optimize: bool = True,
    **hf_options: Any,
) -> Plan:
    """What `from_pretrained` would put where, and whether it fits, without reading weights.

    For a module or a pipeline it is what `offload` would do, after `quantize` if a format is named.
    The GPU need not be there. A budget that is too small is no error: see `fits` and `problem`.

        print(tt.plan("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB"))
    """
    if not isinstance(module_of(source_or_module), nn.Module):
        options = _load_options(locals())
        _import_loader("Planning from a name")
        budget = options.limits.resolve(described=True)
        return loader.preview(_open(source_or_module, options, budget))
    if bits is not None:
        raise TiersError("bits= is for a model's name. Give a module's formats by name.")
    if kv_format is not None:
        raise TiersError("kv_format= is for a model's name.")
    if prompt_cache or prompt_cache_size is not None:
        raise TiersError("prompt_cache= is for a model's name.")
    if draft is not None:
        raise TiersError("draft= is for a model's name.")
    if hf_options or model_class:
        raise TiersError(f"{next(iter(hf_options), 'model_class')}= is for a model's name.")
    limits = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
    options = LoadOptions(None if format == "auto" else format, skip, example=example)
    module = module_of(source_or_module)
    return loader.preview(_live(module, options, budget_for(module, limits, described=True)))


@overload
def quantize(tensor_or_module: torch.Tensor, format: str = "q4") -> QuantizedTensor: ...
@overload
def quantize(
    tensor_or_module: P, format: Formats = "q4", *, skip: Skip = (), calibration: Any = None
) -> P: ...
def quantize(
    tensor_or_module: Any,
    format: Formats = "q4",
    *,
    skip: Skip = (),
    calibration: Any = None,
) -> Any:
    """A `QuantizedTensor`, or the module or pipeline itself with such tensors as weights.

    `skip` takes names or globs of parameters or modules, or a predicate of a parameter's name;
    one that matches nothing is an error. Vectors and buffers stay as they are. Under `q4` and
    `q4_min`, embeddings and the output head become `int8`. A call that fails changes nothing.

    `calibration` is an example input or a list of them, for which the rounding errors are made to
    cancel. A transformers model also takes texts, or `True` to write its own.

        tt.quantize(net, "int8", skip=["head"])
    """
    format = "int8" if format == "auto" else format
    if not isinstance(tensor_or_module, torch.Tensor):
        if calibration is None or calibration is False:
            with changing(tensor_or_module) as module:
                quantize_module(module, format, skip)
        elif diffusers_private.is_pipeline(tensor_or_module):
            raise FormatError("calibration is for one model of a pipeline, with its own inputs.")
        else:
            _quantize_calibrated(tensor_or_module, format, skip, calibration)
        return _adapted(tensor_or_module)
    if skip or calibration is not None or not isinstance(format, str):
        raise FormatError(
            "A single tensor takes the name of one format, and no skip or calibration."
        )
    return quantize_tensor(tensor_or_module, format)


def offload(
    module: P,
    *,
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    example: Any = None,
) -> P:
    """Spreads the module's weights over GPU, RAM and disk, in place, and returns it.

    The budget counts the weights, and holds from the return. `example` is an input from which to
    measure activations: a tensor, a tuple of arguments or a dict of keywords. A call that fails
    changes nothing.

    The models of a diffusers pipeline share the budget, and the one at work gets the room. Its
    `example` is the keywords of a call.

        tt.offload(net, ram="2GiB")
    """
    limits = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
    with changing(module) as whole, bitsandbytes.taking_over(whole):
        options = LoadOptions(None, example=example, progress=False)
        loader.fill(_live(whole, options, budget_for(whole, limits)), whole, None)
    return _adapted(module)


def materialize(module: P) -> P:
    """Undoes `quantize`, `offload` and `optimize`: plain tensors and no hooks. Rounding stays.

    tt.materialize(net)
    """
    materialize_module(module_of(module))
    for model in models_of(module):
        deoptimize_module(model)
        distributed.release(model)
        model_methods.release(model)
        if _holds_transformers(model):
            from torch_tiers.integrations.huggingface import patches

            patches.remove(model)
    return module


def report(module: Any) -> reports.Report:
    """Sizes, placement, errors and slow paths of a module or a pipeline. It prints as a table.

    print(tt.report(model))
    """
    return reports.report(module_of(module))


def optimize(module: M, *, compile: bool = False) -> M:
    """Prepares for inference: eval mode, channels-last convolutions, and `torch.compile` if asked.

    tt.optimize(net, compile=True)
    """
    parameters.check_module(module)
    optimize_module(module, compile=compile)
    return module


def save(module: P, folder: PathLike, *, tokenizer: Any = None) -> P:
    """Stores the weights as they are, packed or float, all or nothing and within the budget.

    A model or pipeline of transformers or diffusers also gets its configs and tokenizers, and
    `from_pretrained` opens it. A name that ends in `.gguf` gives one file for llama.cpp.
    `tokenizer` takes the place of the one that a model of transformers came with.

        tt.save(net, "packed")
    """
    parameters.check_module(whole := module_of(module))
    if transformers_private.is_model(module):
        from torch_tiers.integrations.huggingface import export

        if names_gguf(folder):
            export.save_gguf(module, folder, tokenizer)
        else:
            export.save_model(module, folder, packed=True, tokenizer=tokenizer)
    elif tokenizer is not None:
        raise TiersError(f"tokenizer= is for a model of transformers, not {type(module).__name__}.")
    elif names_gguf(folder):
        raise FormatError(
            f"GGUF holds a language model of transformers, not {type(module).__name__}. To add "
            "an adapter, save it and run `torch-tiers convert MODEL out.gguf --adapter FOLDER`."
        )
    elif diffusers_private.is_pipeline(module):
        diffusers_export.save_pipeline(module, folder)
    elif diffusers_private.is_model(module):
        diffusers_export.save_model(module, folder)
    else:
        contents = contents_of(named_tensors(whole), whole)
        with staged_folder(folder, last=WEIGHTS_NAME) as staging:
            contents.write(staging / WEIGHTS_NAME)
    return module


def load(
    module: M,
    folder: PathLike,
    *,
    format: Formats | None = None,
    skip: Skip = (),
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    example: Any = None,
) -> M:
    """Gives the module, which may be on `meta`, the weights of a file or folder, within a budget.

    `folder` is what `save` wrote, whose dtypes the module takes, or anyone's safetensors, sharded,
    PyTorch or GGUF checkpoint. No pickled code runs. `format` and `skip` pack weights on the way,
    as in `quantize`. A file that does not fit the module changes nothing.

        with torch.device("meta"):
            net = Net()
        tt.load(net, "net.safetensors", format="int8", ram="2GiB")
    """
    limits = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
    budget, format = budget_for(module, limits), "int8" if format == "auto" else format
    meter, options = Meter(budget.ram_bytes), LoadOptions(format, skip, example=example)
    loader.fill(ModuleFile.open(module, folder, options, budget), module, meter)
    return _adapted(module)


def evaluate(
    source: PathLike,
    text: Any,
    *,
    tokens: int | None = 8192,
    context: int = 256,
    kv_format: str | None = None,
    original: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Quality:
    """What `from_pretrained(source, **options)` loses against the original weights in fp32.

    `text` is a string, a path, token ids, or a list of those. Its first `tokens` are predicted,
    `context` at a time. Both models keep to the budget, one after the other. A packed folder is
    compared with the model that it was made from, or with `original`.

        print(tt.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", Path("test.txt"), format="q4"))
    """
    if isinstance(source, nn.Module):
        raise TiersError("evaluate takes a model's name or folder. Save this model first.")
    require_transformers("evaluate")
    from torch_tiers.integrations.huggingface.evaluate import evaluate_model

    load_options = LoadOptions.of(
        context=context, kv_format=kv_format, progress=progress, **options
    )
    return evaluate_model(source, original, text, tokens, load_options)


def require_transformers(what: str) -> None:
    if "transformers" not in sys.modules and importlib.util.find_spec("transformers") is None:
        raise TiersError(f'{what} needs transformers. Run: pip install "torch-tiers[hf]"')


def _import_loader(what: str) -> None:
    """Ahead of the budget, since what transformers takes is not free for a model."""
    require_transformers(what)
    importlib.import_module("torch_tiers.integrations.huggingface.loader")


def _quantize_calibrated(module: nn.Module, format: Formats, skip: Skip, calibration: Any) -> None:
    parameters.check_module(module)
    check_calibratable(format)
    if transformers_private.is_model(module):
        from torch_tiers.integrations.huggingface.calibrate.in_place import quantize_model

        quantize_model(module, format, skip, calibration)
    else:
        examples = examples_for(module, calibration)
        quantize_calibrated(module, format, skip, examples, f"{len(examples):,} examples")


def _holds_transformers(module: nn.Module) -> bool:
    return any(map(transformers_private.is_model, module.modules()))


def _adapted(target: P) -> P:
    for module in models_of(target):
        if _holds_transformers(module):
            from torch_tiers.integrations.huggingface import patches

            patches.apply(module)
        else:
            model_methods.adapt(module)
        distributed.adapt(module)
    return target


def _load_options(arguments: dict[str, Any]) -> LoadOptions:
    """From the `locals()` of a function that has only its arguments yet."""
    others = "source", "source_or_module", "hf_options"
    own = {name: value for name, value in arguments.items() if name not in others}
    return LoadOptions.of(**own, **arguments["hf_options"])


def _open(name: PathLike, options: LoadOptions, budget: Budget) -> LoadSource:
    from torch_tiers.integrations.huggingface.loader import LoadRequest
    from torch_tiers.integrations.huggingface.source.model_source import OfDiffusers

    if (
        diffusers_private.is_model_class(options.model_class)
        and as_path(name).suffix in _FILE_SUFFIXES
    ):
        from torch_tiers.integrations.diffusers.source import DiffusersSource

        return DiffusersSource.of_file(name, options, budget)
    try:
        return LoadRequest.open_to_run(name, options, budget)
    except OfDiffusers as other:
        repository = other.repository
    if importlib.util.find_spec("diffusers") is None:
        raise TiersError("This model needs diffusers. Run: pip install diffusers")
    from torch_tiers.integrations.diffusers.source import DiffusersSource

    return DiffusersSource.open(repository, options, budget)


def _live(module: nn.Module, options: LoadOptions, budget: Budget) -> LiveModule:
    turns = measure_turns(module, options.example) if isinstance(module, Components) else None
    return LiveModule(options, budget, module, turns)
