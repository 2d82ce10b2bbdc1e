"""Finds the tensors in a file of `torch.save`, without running any of its code."""

from __future__ import annotations

import io
import itertools
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

import torch

from torch_tiers._base.units import MiB, format_size
from torch_tiers.checkpoints.expressions import Stored
from torch_tiers.errors import StorageError
from torch_tiers.storage import DiskFile

# A tensor takes about 200 bytes of pickle, so this allows some 300,000 of them.
_MAX_PICKLE_BYTES = 64 * MiB
_MAX_DIMS = _MOST_DICTIONARIES = _MOST_FOREIGN_NAMES = 64
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ZIP_MAGIC = b"PK\x03\x04"

_STORAGE_DTYPES = {
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}

_Places = dict[str, tuple[int, int]]
"""For each storage's key, its offset in the file and its size, in bytes."""


class _HoldsCode(ValueError):
    """The file is whole, but names a class or function that is no part of a tensor."""


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    offset: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: Any
    shape: Any
    strides: Any
    dtype: torch.dtype


class _Foreign:
    """Stands for an object beside the weights, such as a trainer's arguments, and keeps nothing.

    One that is given a tensor could be the model, so it is refused.
    """

    name: ClassVar[str]
    seen: ClassVar[dict[int, object]]

    def __new__(cls, /, *args: object, **kwargs: object) -> Self:
        (self := super().__new__(cls))(*args, **kwargs)
        return self

    def __call__(self, /, *args: object, **kwargs: object) -> Self:
        waiting = [*args, *kwargs.values()]
        while waiting:
            if isinstance(each := waiting.pop(), (_Tensor, _Storage)):
                raise _HoldsCode(self.name)
            if isinstance(each, (dict, list, tuple)) and id(each) not in self.seen:
                self.seen[id(each)] = each
                waiting += dict.values(each) if isinstance(each, dict) else each
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    """Answers the few names that a state dict uses with recorders, and imports no other."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.dtypes: dict[str, torch.dtype] = {}
        self._foreign: dict[str, type[_Foreign]] = {}
        self._seen: dict[int, object] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda", "torch.storage"):
            dtype = _STORAGE_DTYPES.get(name, vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        # Each function is new, because a pickle can set attributes on whatever it is handed.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _record(*[*args[:4], args[0].dtype, *args[6:]])
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return lambda *args: _record(*args[:4], *args[6:])
        if module == "torch._utils" and name.removesuffix("_with_state") == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        # A tensor with attributes is a call of one of the above, a type, and the attributes.
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, kind, args, _state: (kind or _itself)(rebuild(*args))
        if (module, name) in (("torch", "Tensor"), ("torch.nn.parameter", "Parameter")):
            return None
        if (name := " ".join(f"{module}.{name}".split())[:200]) not in self._foreign:
            if len(self._foreign) == _MOST_FOREIGN_NAMES:
                raise _HoldsCode(name)
            self._foreign[name] = type("Foreign", (_Foreign,), {"name": name, "seen": self._seen})
        return self._foreign[name]

    def persistent_load(self, saved: Any) -> _Storage:
        kind, dtype, key, _device, _count, *view = saved
        if isinstance(dtype, type) and issubclass(dtype, _Foreign):
            raise _HoldsCode(dtype.name)
        if kind != "storage" or not isinstance(dtype, torch.dtype):
            raise ValueError("it holds something other than tensors")
        self.dtypes.setdefault(key, dtype)
        return _Storage(key, dtype, view[0][1] if view and view[0] else 0)


def _itself(value: Any) -> Any:
    return value


def _record(
    storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, flags: Any = None
) -> _Tensor:
    if not isinstance(storage, _Storage) or not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no storage")
    if flags and any(flags.values()):
        raise ValueError("a tensor is a negated or conjugated view")
    return _Tensor(storage, offset, shape, strides, dtype)


class _Recording:
    """Keeps what is read from a file, and refuses to read more than a pickle may take."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.data = bytearray()

    def read(self, nbytes: int) -> bytes:
        if len(self.data) + nbytes > _MAX_PICKLE_BYTES:
            raise ValueError(f"its index is larger than {format_size(_MAX_PICKLE_BYTES)}")
        return self._keep(self._file.read(nbytes))

    def readline(self) -> bytes:
        return self._keep(self._file.readline(4096))

    def _keep(self, data: bytes) -> bytes:
        self.data += data
        return data


def _load(file: IO[bytes]) -> tuple[Any, dict[str, torch.dtype]]:
    """The file's next pickle, and the dtypes of the storages that it names."""
    # The unpickler allocates by the lengths and memo slots that it is told, so check those first.
    recording: Any = _Recording(file)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(recording)):
        limit = _MAX_PICKLE_BYTES if opcode.name == "FRAME" else count + 1
        if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > limit:
            raise ValueError("its index is damaged")
    unpickler = _Unpickler(bytes(recording.data))
    return unpickler.load(), unpickler.dtypes


def _read_zip(file: IO[bytes]) -> tuple[Any, _Places]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members:
            with archive.open(members["byteorder"]) as order:
                if order.read(8) != b"little":
                    raise ValueError("it is big-endian")
        with archive.open(members["data.pkl"]) as index:
            state, dtypes = _load(index)
    places = {}
    for key in dtypes:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after it was saved")
        file.seek(member.header_offset)
        magic, name_bytes, extra_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise ValueError(f"the header of storage {key} is damaged")
        places[key] = (file.tell() + name_bytes + extra_bytes, member.file_size)
    return state, places


def _read_legacy(file: IO[bytes]) -> tuple[Any, _Places]:
    """Five pickles, then each storage after its count of elements."""
    _refuse_foreign(magic := _load(file)[0])
    if magic != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system = _load(file), _load(file)
    state, dtypes = _load(file)
    places = {}
    for key in _load(file)[0]:
        (count,) = struct.unpack("<Q", file.read(8))
        places[key] = (file.tell(), count * dtypes[key].itemsize)
        file.seek(sum(places[key]))
    return state, places


def _locate(name: str, tensor: _Tensor, places: _Places, disk: DiskFile) -> Stored:
    shape, strides = tuple(tensor.shape), tuple(tensor.strides)
    numbers = (*shape, *strides, tensor.offset, tensor.storage.offset)
    if len(shape) > _MAX_DIMS or not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
        raise ValueError(f"the shape of {name} is damaged")
    start, nbytes = places[tensor.storage.key]
    offset = tensor.storage.offset + tensor.offset
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * tensor.dtype.itemsize > nbytes:
        raise ValueError(f"{name} reaches past its storage")
    # Raises if the sizes overflow, as they can where a stride is 0.
    torch.empty(shape, dtype=tensor.dtype, device="meta")
    return Stored(shape, tensor.dtype, disk.extent(start, nbytes), strides, offset)


def _dictionaries(state: dict[Any, Any]) -> Iterator[tuple[str, dict[str, _Tensor]]]:
    """Its own tensors, and those of each dictionary in it, as a trainer's checkpoint has."""
    # Not `state.items()`, which the pickle could have replaced.
    inner = ((k, v) for k, v in dict.items(state) if k and type(k) is str and isinstance(v, dict))
    has_inner = False
    for key, each in *itertools.islice(inner, _MOST_DICTIONARIES), ("", state):
        tensors = {k: v for k, v in dict.items(each) if type(k) is str and isinstance(v, _Tensor)}
        if tensors if key else not has_inner:
            _refuse_foreign(*dict.values(each))
            has_inner = True
        yield key, tensors


def _refuse_foreign(*values: object) -> None:
    """Among the weights themselves, an object might have been one of them."""
    for value in values:
        if isinstance(value, _Foreign):
            raise _HoldsCode(value.name)


def read_pickled(path: Path) -> dict[str, dict[str, Stored]]:
    """Where each tensor lies, by the key of its dictionary, which for the outer one is "".

    The file is in the zip form, or in the one before torch 1.6.
    """
    try:
        with path.open("rb") as file:
            zipped = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            file.seek(0)
            state, places = _read_zip(file) if zipped else _read_legacy(file)
            if max(map(sum, places.values()), default=0) > file.seek(0, io.SEEK_END):
                raise ValueError("it is cut short")
        _refuse_foreign(state)
        if not isinstance(state, dict):
            raise ValueError("it is not a state dict")
        disk = DiskFile(path)
        return {
            key: {name: _locate(name, tensor, places, disk) for name, tensor in tensors.items()}
            for key, tensors in _dictionaries(state)
            if tensors or not key
        }
    except StorageError:
        raise
    except _HoldsCode as code:
        raise StorageError(
            f"{path} cannot be read as a PyTorch checkpoint: it asks to run {code}, and pickled "
            "code is never run. If you trust the file, open it with torch.load(path, "
            "weights_only=False), and save its state dict alone."
        ) from None
    # A damaged pickle or archive can raise nearly anything.
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise StorageError(
            f"{path} cannot be read as a PyTorch checkpoint: {reason or type(error).__name__}. "
            "Fetch it again, or save the model as safetensors."
        ) from error
