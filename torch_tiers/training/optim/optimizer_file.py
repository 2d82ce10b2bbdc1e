"""An optimizer's `state_dict` in a stored file, written and read a piece at a time."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.quant.parameters import is_ordinary
from torch_tiers.quant.tensor import plain_values
from torch_tiers.storage import StoredFile, staged_folder
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite, read_file

NAME = "optimizer.safetensors"
_SAMPLED_VALUES = 64
_PIECE_VALUES = 1 << 18


def write(state_dict: dict[str, Any], folder: PathLike, trained: Sequence[torch.Tensor]) -> None:
    """`trained` are the parameters that have a state."""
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
    metadata = {"param_groups": groups, "steps": steps, "weights_crc32": _checksum(trained)}
    with staged_folder(folder, last=NAME) as staging:
        FileContents(tensors, {}, metadata).write(staging / NAME)


def open_file(folder: PathLike) -> StoredFile:
    return StoredFile(as_path(folder) / NAME)


def read(file: StoredFile) -> dict[str, Any]:
    """Large tensors stay in the file until they are used."""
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


def check_weights(file: StoredFile, trained: Sequence[torch.Tensor]) -> None:
    """The weights are in a file of their own, so a kill can fall between the two saves."""
    if not all(map(is_ordinary, trained)):
        return
    checks = {"weights_crc32": _checksum, "parameters_crc32": _checksum_of_starts}
    if any(key in file.metadata and file.metadata[key] != f(trained) for key, f in checks.items()):
        raise StorageError(
            f"{file.path} was saved with other weights than the model has now. Load the weights "
            "first, from the same checkpoint and in the same dtype, and pass the parameters in the "
            "same order. If a save was cut short, resume from the checkpoint before it, or go on "
            "with a new optimizer."
        )


def _checksum(parameters: Sequence[torch.Tensor]) -> int:
    """Of all values, since a step may change only some rows, as of an embedding."""
    rows = (torch.atleast_1d(p.detach()) for p in parameters if p.numel())
    steps = ((each, max(_PIECE_VALUES * len(each) // each.numel(), 1)) for each in rows)
    return _crc32(each[at : at + step] for each, step in steps for at in range(0, len(each), step))


def _checksum_of_starts(parameters: Sequence[torch.Tensor]) -> int:
    """What the files of earlier releases hold."""
    return _crc32(p.detach().reshape(-1)[:_SAMPLED_VALUES] for p in parameters)


def _crc32(pieces: Iterable[torch.Tensor]) -> int:
    crc = 0
    for piece in pieces:
        copy = plain_values(piece).to("cpu", copy=True, memory_format=torch.contiguous_format)
        crc = zlib.crc32(bytes_of(copy.view(-1).view(torch.uint8)), crc)
    return crc


def _number(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    raise TiersError(f"A parameter group holds a {type(value).__name__}, which cannot be saved.")
