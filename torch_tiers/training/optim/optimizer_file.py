"""An optimizer's `state_dict` in a stored file, written and read a piece at a time."""

from __future__ import annotations

import json
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.quant.parameters import is_ordinary
from torch_tiers.storage import StoredFile, staged_folder
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite, read_file

NAME = "optimizer.safetensors"


def write(state_dict: dict[str, Any], folder: PathLike) -> None:
    tensors: dict[str, TensorToWrite] = {}
    steps = {}
    for key, state in state_dict["state"].items():
        steps[str(key)] = int(state["step"])
        tensors |= {
            f"{key}.{name}": TensorToWrite(t) for name, t in state.items() if name != "step"
        }
    if not all(is_ordinary(outgoing.tensor) for outgoing in tensors.values()):
        raise TiersError("This state is sharded. Save it with torch.distributed.checkpoint.")
    groups = json.dumps(state_dict["param_groups"], default=_number)
    with staged_folder(folder, last=NAME) as staging:
        FileContents(tensors, {}, {"param_groups": groups, "steps": steps}).write(staging / NAME)


def read(folder: PathLike) -> dict[str, Any]:
    """Large tensors stay in the file until they are used."""
    file = StoredFile(as_path(folder) / NAME)
    tensors = read_file(file)
    try:
        groups = json.loads(file.metadata["param_groups"])
        for group in groups:
            group["betas"], group["params"] = tuple(group["betas"]), list(group["params"])
        states: dict[int, dict[str, Any]] = {
            int(key): {"step": int(count)} for key, count in file.metadata["steps"].items()
        }
        for name, tensor in tensors.items():
            key, _, moment = name.partition(".")
            states[int(key)][moment] = tensor
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{file.path} does not describe an optimizer ({error!r}).") from error
    return {"state": states, "param_groups": groups}


def _number(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    raise TiersError(f"A parameter group holds a {type(value).__name__}, which cannot be saved.")
