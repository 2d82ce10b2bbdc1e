"""Taking over a load from transformers' `from_pretrained`, which has built a model on `meta`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.logs import get_logger
from torch_tiers._base.transformers_private import FoundCheckpoint
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.integrations.huggingface.load.expert_tensors import note_importer
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.load.request import LoadRequest
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_class import named_class
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import HUB_OPTIONS
from torch_tiers.quant import parameters
from torch_tiers.tiers.plan.budget import Budget

_logger = get_logger()


def request_for(
    model: Any, config: Any, found: FoundCheckpoint, options: LoadOptions, budget: Budget
) -> LoadRequest:
    """What our `from_pretrained` would have opened, so that the two share entries in the cache."""
    name = found.files[0].parent if Path(found.name).is_file() else found.name
    source = Source.open(name, config=config, **found.options)
    source = dataclasses.replace(source, chosen_files=found.files)
    source.restore_dtype()
    model_class = None if named_class(source) is type(model) else type(model)
    options = dataclasses.replace(options, model_class=model_class, adapter=_adapter(config, found))
    return LoadRequest.of(source, found.dtype, options, budget).as_trained(found.dtype)


def _adapter(config: Any, found: FoundCheckpoint) -> Path | None:
    if found.adapter is None:
        return None
    # The revision of `found` is the base's.
    given = found.options | {"revision": None} | found.adapter_options
    options = {name: given[name] for name in (*HUB_OPTIONS, "subfolder") if name in given}
    return Source.open(found.adapter, config=config, **options).adapter_folder()


def fill(request: LoadRequest, model: Any) -> Any:
    """Gives the model its weights unread, and says what did not fit in transformers' terms."""
    source = request.source
    new_head = request.options.model_class is not None
    info = skeleton.fill(source, model, request.dtype, new_head=new_head)
    if new_head and info.missing_keys:
        names = ", ".join(sorted(info.missing_keys))
        _logger.warning("%s lacks this head, which starts afresh: %s.", source.name, names)
    note_importer(model, source.importer)
    return info


def as_unread(model: Any) -> None:
    """Has weights that came from a `state_dict` pass for those of a checkpoint."""
    for slot in parameters.slots(model):
        lazy = torch.nn.Parameter(LazyTensor.of(slot.tensor.detach()), slot.tensor.requires_grad)
        for holder, attribute in slot.holders:
            setattr(holder, attribute, lazy)
