"""The public functions. Each checks its arguments and hands the work to the layers below."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torch_tiers._base import transformers_private
from torch_tiers._base.paths import PathLike, names_gguf
from torch_tiers._base.units import Size
from torch_tiers.decode.optimize import deoptimize_module, optimize_module
from torch_tiers.errors import FormatError, TiersError
from torch_tiers.integrations import bitsandbytes, distributed, model_methods
from torch_tiers.quality.metrics import Quality
from torch_tiers.quality.modules import examples_for, quantize_calibrated
from torch_tiers.quant import QuantizedTensor, parameters
from torch_tiers.quant.quantize import quantize_module, quantize_tensor
from torch_tiers.quant.selection import Formats, Skip, check_calibratable
from torch_tiers.storage import staged_folder
from torch_tiers.tiers.machine import BudgetOptions, DeviceLike, MaxMemory
from torch_tiers.tiers.module.offload import materialize_module, offload_module, plan_module
from torch_tiers.tiers.module.save import contents_of, load_module, named_tensors
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.plan.policies import Policy

M = TypeVar("M", bound=nn.Module)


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

    `ram` is the most that the model adds to the process's peak memory, from this call on, at
    `batch` and `context`. The weights are converted piece by piece, once, into the cache or
    `offload_folder`. `format=None` keeps the checkpoint's precision. `model_class` picks another
    head. `progress=False` silences the bar. `hf_options` are transformers' own, such as `dtype`.

    `auto` mixes the formats to fill the budget, or to a mean of `bits` a weight. `calibration`
    makes rounding cost less: it takes texts, token ids or inputs, or `True` to have a language
    model write its own sample. `kv_format` rounds the KV cache to `fp16`, `int8` or `q4`. A cache
    that does not fit spills to disk, with the same results.

        model = tt.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB")
    """
    require_transformers("from_pretrained")
    from torch_tiers.integrations.huggingface import loader
    from torch_tiers.integrations.huggingface.load.options import LoadOptions

    options = LoadOptions.of(
        format=format,
        gpu=gpu,
        ram=ram,
        disk=disk,
        device=device,
        offload_folder=offload_folder,
        policy=policy,
        max_memory=max_memory,
        batch=batch,
        context=context,
        kv_format=kv_format,
        example=example,
        training=training,
        model_class=model_class,
        skip=skip,
        calibration=calibration,
        bits=bits,
        optimize=optimize,
        progress=progress,
        **hf_options,
    )
    return loader.load_model(source, options)


def load_tokenizer(source: PathLike, **hf_options: Any) -> Any:
    """The tokenizer of what `from_pretrained` takes. That of a GGUF file comes from the file.

    tokenizer = tt.load_tokenizer("smol.gguf")
    """
    require_transformers("load_tokenizer")
    from torch_tiers.integrations.huggingface.source.model_source import Source
    from torch_tiers.integrations.huggingface.source.tokenizer import tokenizer_of

    return tokenizer_of(Source.open(source, **hf_options))


def plan(
    source_or_module: PathLike | nn.Module,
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

    For a module it is what `offload` would do, after `quantize` if a format is named. The GPU
    need not be there. A budget that is too small is no error: see `fits` and `problem`.

        print(tt.plan("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB"))
    """
    if isinstance(source_or_module, nn.Module):
        if bits is not None:
            raise TiersError("bits= is for a model's name. Give a module's formats by name.")
        if kv_format is not None:
            raise TiersError("kv_format= is for a model's name.")
        if hf_options or model_class:
            raise TiersError(f"{next(iter(hf_options), 'model_class')}= is for a model's name.")
        wanted = None if format == "auto" else format
        limits = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
        return plan_module(source_or_module, limits, wanted, skip, example)
    require_transformers("Planning from a name")
    from torch_tiers.integrations.huggingface import loader
    from torch_tiers.integrations.huggingface.load.options import LoadOptions

    options = LoadOptions.of(
        format=format,
        gpu=gpu,
        ram=ram,
        disk=disk,
        device=device,
        offload_folder=offload_folder,
        policy=policy,
        max_memory=max_memory,
        batch=batch,
        context=context,
        kv_format=kv_format,
        example=example,
        training=training,
        model_class=model_class,
        skip=skip,
        calibration=calibration,
        bits=bits,
        optimize=optimize,
        **hf_options,
    )
    return loader.plan_model(source_or_module, options)


@overload
def quantize(tensor_or_module: torch.Tensor, format: str = "q4") -> QuantizedTensor: ...
@overload
def quantize(
    tensor_or_module: M, format: Formats = "q4", *, skip: Skip = (), calibration: Any = None
) -> M: ...
def quantize(
    tensor_or_module: torch.Tensor | nn.Module,
    format: Formats = "q4",
    *,
    skip: Skip = (),
    calibration: Any = None,
) -> torch.Tensor | nn.Module:
    """A `QuantizedTensor`, or the module itself with its large weights replaced by such tensors.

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
            quantize_module(tensor_or_module, format, skip)
        else:
            _quantize_calibrated(tensor_or_module, format, skip, calibration)
        return _adapted(tensor_or_module)
    if skip or calibration is not None or not isinstance(format, str):
        raise FormatError(
            "A single tensor takes the name of one format, and no skip or calibration."
        )
    return quantize_tensor(tensor_or_module, format)


def offload(
    module: M,
    *,
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    example: Any = None,
) -> M:
    """Spreads the module's weights over GPU, RAM and disk, in place, and returns it.

    The budget counts the weights, and holds from the return. `example` is an input from which to
    measure activations: a tensor, a tuple of arguments or a dict of keywords. A call that fails
    changes nothing.

        tt.offload(net, ram="2GiB")
    """
    options = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
    with bitsandbytes.taking_over(module):
        offload_module(module, options, example)
    return _adapted(module)


def materialize(module: M) -> M:
    """Undoes `quantize`, `offload` and `optimize`: plain tensors and no hooks. Rounding stays.

    tt.materialize(net)
    """
    materialize_module(module)
    deoptimize_module(module)
    distributed.release(module)
    model_methods.release(module)
    if _holds_transformers(module):
        from torch_tiers.integrations.huggingface import export

        export.release(module)
    return module


def optimize(module: M, *, compile: bool = False) -> M:
    """Prepares for inference: eval mode, channels-last convolutions, and `torch.compile` if asked.

    tt.optimize(net, compile=True)
    """
    parameters.check_module(module)
    optimize_module(module, compile=compile)
    return module


def save(module: M, folder: PathLike) -> M:
    """Stores the weights as they are, packed or float, all or nothing and within the budget.

    A Hugging Face model also gets its config and tokenizer, and `from_pretrained` opens it. A
    name that ends in `.gguf` gives one file for llama.cpp.

        tt.save(net, "packed")
    """
    parameters.check_module(module)
    if transformers_private.is_model(module):
        from torch_tiers.integrations.huggingface import export

        if names_gguf(folder):
            export.save_gguf(module, folder)
        else:
            export.save_model(module, folder, packed=True)
    elif names_gguf(folder):
        raise FormatError(
            f"GGUF holds a language model of transformers, not {type(module).__name__}. To add "
            "an adapter, save it and run `torch-tiers convert MODEL out.gguf --adapter FOLDER`."
        )
    else:
        contents = contents_of(named_tensors(module), module)
        with staged_folder(folder, last=WEIGHTS_NAME) as staging:
            contents.write(staging / WEIGHTS_NAME)
    return module


def load(
    module: M,
    folder: PathLike,
    *,
    gpu: Size | None = None,
    ram: Size | None = None,
    disk: Size | None = None,
    device: DeviceLike | None = None,
    offload_folder: PathLike | None = None,
    policy: Policy | None = None,
    max_memory: MaxMemory | None = None,
    example: Any = None,
) -> M:
    """Gives the module, which may be on `meta`, the weights and dtypes that `save` stored.

    Nothing is quantized again, and what does not fit streams from the saved file.

        with torch.device("meta"):
            net = Net()
        tt.load(net, "packed", ram="2GiB")
    """
    options = BudgetOptions(gpu, ram, disk, device, offload_folder, policy, max_memory)
    load_module(module, folder, options, example)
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
    from torch_tiers.integrations.huggingface.load.options import LoadOptions

    load_options = LoadOptions.of(
        context=context, kv_format=kv_format, progress=progress, **options
    )
    return evaluate_model(source, original, text, tokens, load_options)


def require_transformers(what: str) -> None:
    if "transformers" not in sys.modules and importlib.util.find_spec("transformers") is None:
        raise TiersError(f'{what} needs transformers. Run: pip install "torch-tiers[hf]"')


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


def _adapted(module: M) -> M:
    if _holds_transformers(module):
        from torch_tiers.integrations.huggingface import export

        export.adapt(module)
    else:
        model_methods.adapt(module)
    distributed.adapt(module)
    return module
