"""A digest of all in a model that its cache depends on. Equal models have equal ones anywhere."""

from __future__ import annotations

import enum
import functools
import hashlib
import numbers
import sys
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torch_tiers._base.code_origin import file_mark
from torch_tiers._base.code_reach import foreign_in
from torch_tiers._base.mixins import mixins_of, original_class
from torch_tiers._base.torch_private import (
    child_table,
    forward_hook_tables,
    has_modes,
    tensor_tables,
    tensor_version,
)
from torch_tiers.engine.prefill import chunks
from torch_tiers.fusion.watch import Entries
from torch_tiers.kernels import library
from torch_tiers.quant.blob import Use
from torch_tiers.quant.tensor import tensor_view, weight_of
from torch_tiers.quant.weight import Weight
from torch_tiers.storage.buffers import bytes_of

_PLAIN = str, bytes, numbers.Number, type(None), enum.Enum, torch.dtype, torch.device
# Where a model came from, how it samples, and what a call leaves behind change no key or value.
_IDLE = frozenset(vars(nn.Module())) - {"training"} | {
    *("name_or_path", "_name_or_path", "_commit_hash", "quantization_config"),
    *("generation_config", "rope_deltas", "_is_hf_initialized"),
}


class Identity:
    """Settings are read again only once one is replaced, and our weights once they are written.

    Plain tensors are summed each time, since a write through `.data` leaves no other trace.
    """

    def __init__(self, is_lasting: bool) -> None:
        """Unless it `is_lasting`, it is for this process alone, and reads none of our weights."""
        self._is_lasting = is_lasting
        self._settings: _Settings | None = None
        self._weights: weakref.WeakKeyDictionary[Weight, tuple[int, str]]
        self._weights = weakref.WeakKeyDictionary()

    def is_touched(self) -> bool:
        """Whether a setting or a tensor has been replaced since `read`. It takes microseconds."""
        return self._settings is None or not self._settings.is_current()

    def read(self, model: Any) -> tuple[str, int] | None:
        """The digest and a count of writes, or None if it may depend on what cannot be seen."""
        if (settings := self._settings) is None or not settings.is_current():
            settings = self._settings = _Settings(model)
        if settings.is_opaque or has_modes():
            return None
        parts, tensors = [settings.digest, _surroundings(), str(model.dtype)], settings.tensors()
        if settings.rotaries:  # They write to themselves, so they are put back and read afresh.
            chunks.forget_longest(model)
            rotaries = _Settings(*settings.rotaries, is_rotary=True)
            parts += rotaries.digest, *map(_summed, rotaries.tensors())
        writes = 0
        for tensor in tensors:
            if (weight := weight_of(tensor)) is not None:
                parts.append(self._described(weight, tensor))
                writes += weight.version
            else:
                parts.append(_summed(tensor))
                writes += tensor_version(tensor)
        return digest(parts), writes

    def _described(self, weight: Weight, tensor: Tensor) -> str:
        version, text = self._weights.get(weight, (None, ""))
        if version != weight.version:
            version, blob, layout = weight.version, weight.blob, weight.layout
            if not self._is_lasting:
                content = f"{int(weight.key)} {version}"
            elif not (content := (blob.source and blob.source.fingerprint()) or ""):
                content = str(_crc(data for _, data in blob.pieces(0, blob.nbytes, Use.COPY)))
            form = layout.format.name, layout.shape, layout.cols, layout.transposed
            text = digest([content, str(form), str(blob.device)])
            self._weights[weight] = version, text
        return f"{text} {tensor_view(tensor)}"


class _Settings:
    """The classes, attributes and configs of modules, as they are now. It keeps no tensor alive."""

    def __init__(self, *roots: nn.Module, is_rotary: bool = False) -> None:
        self._entries: list[tuple[dict[Any, Any], Any]] = []
        self._sized: list[Any] = []
        self._lists: list[Any] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._configs: dict[int, str] = {}
        self._modules: list[nn.Module] = []
        self.rotaries: list[nn.Module] = []
        self.is_opaque = False
        texts: list[str] = []
        for name, module in (pair for root in roots for pair in root.named_modules()):
            if chunks.follows_length(module) and not is_rotary:
                self.rotaries.append(module)
            else:
                texts += name, self._module(module)
                self._modules += [module] * (module not in roots)
        self.digest = digest(texts)
        self._watched = Entries(self._entries, self._sized)
        self._copies = [each.copy() for each in self._lists]
        self._seen = self._marks()

    def tensors(self) -> list[Tensor]:
        return [table[name] for table, name in self._slots]

    def is_current(self) -> bool:
        is_same = self._watched.are_unchanged() and self._lists == self._copies
        return is_same and self._seen == self._marks()

    def _marks(self) -> list[Any]:
        return [*map(type, self._modules), *(id(table.get(name)) for table, name in self._slots)]

    def _module(self, module: nn.Module) -> str:
        hooks, own = forward_hook_tables(module), vars(module)
        tables: list[Any] = [*hooks, child_table(module)]
        for table in tables:
            self._watch(table, table)
        # The user's code may read anything, and dropout draws numbers.
        self.is_opaque |= any(foreign_in(hook, "") for table in hooks for hook in table.values())
        self.is_opaque |= "forward" in own and bool(foreign_in(own["forward"], ""))
        self.is_opaque |= module.training and isinstance(module, nn.Dropout) and module.p > 0
        is_model = isinstance(module, transformers.PreTrainedModel)
        self.is_opaque |= module.training and is_model
        skipped = "_" if is_model else "_tiers_"  # A model's private attributes are bookkeeping.
        names = [name for name in own if name not in _IDLE and not name.startswith(skipped)]
        classes = map(_origin, (original_class(module), *mixins_of(module)))
        return f"{[*classes]} {self._table(own, names)} {[*map(self._text, tensor_tables(module))]}"

    def _watch(self, table: Any, names: Iterable[Any]) -> None:
        self._sized.append(table)
        self._entries += ((table, name) for name in names)

    def _table(self, table: dict[Any, Any], names: Iterable[Any]) -> str:
        names = sorted(names, key=str)
        tensors = [name for name in names if isinstance(table[name], Tensor)]
        self._slots += ((table, name) for name in tensors)
        self.is_opaque |= not all(_is_readable(table[name]) for name in tensors)
        self._watch(table, others := [name for name in names if name not in tensors])
        return f"{tensors} {[(name, self._text(table[name])) for name in others]}"

    def _text(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, dict):
            return self._table(value, value)
        if isinstance(value, (list, tuple, set, frozenset)):
            if any(hasattr(each, "shape") for each in value):  # Arrays that no table names.
                self.is_opaque = True
            elif isinstance(value, (list, set)):
                self._lists.append(value)
            texts = [*map(self._text, value)]
            return str(texts if isinstance(value, (list, tuple)) else sorted(texts))
        if isinstance(value, transformers.PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = digest(
                    [self._table(vars(value), vars(value).keys() - _IDLE)]
                )
            return self._configs[id(value)]
        if isinstance(value, functools.partial):
            return self._text((value.func, value.args, value.keywords))
        return getattr(value, "__qualname__", type(value).__qualname__)


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:32]


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (is_plain and not tensor.is_meta) or weight_of(tensor) is not None


def _summed(tensor: Tensor) -> str:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    pieces = [data] if data.is_cpu else data.split(1 << 20)
    return f"{_crc(pieces)} {tensor.dtype} {tensor.shape} {tensor.device}"


def _crc(pieces: Iterable[Tensor]) -> int:
    return functools.reduce(lambda total, data: zlib.crc32(bytes_of(data.cpu()), total), pieces, 0)


def _surroundings() -> str:
    casts = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]
    precisions = (
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
    )
    release = sys.modules["torch_tiers"].__version__  # An import would reach every layer.
    kernels = library.kernel_name(), library.load() and file_mark(library.opened()._name)
    return str((release, torch.__version__, transformers.__version__, kernels, casts, precisions))


@functools.cache
def _origin(cls: type) -> str:
    """A repository's own code has no version, and may be edited."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return f"{cls.__module__}.{cls.__qualname__} {file and file_mark(file)}"
