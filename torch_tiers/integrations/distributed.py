"""Several ranks: each streams its frozen weights for itself, and collectives write through."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import DDP_IGNORED_NAMES, Op, tensors_in
from torch_tiers.errors import TiersError
from torch_tiers.quant import parameters
from torch_tiers.quant.tensor import WeightTensor, implements, weight_of

# These wrappers pass DDP's question on to the model inside, whose names they lengthen.
_PREFIXES = [
    compiled + adapted
    for compiled in ("", "_orig_mod.")
    for adapted in ("", "base_model.", "base_model.model.")
]
_FINGERPRINT = "_tiers_fingerprint"
_CHECK = "_tiers_fingerprint_check"
# These write to their first argument, although their schemas do not say so.
_COLLECTIVES = (
    "allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ "
    "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ "
    "alltoall_base_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"
)


def adapt(module: nn.Module) -> None:
    """Has DDP leave the frozen weights in `module` alone, where it would unpack and send them.

    Loading, `quantize` and `offload` do this. A module of your own around such a model needs it.

        adapt(wrapper)
        wrapper = DistributedDataParallel(wrapper)
    """
    earlier = vars(module).pop(DDP_IGNORED_NAMES, ())
    others = earlier.others if isinstance(earlier, _FrozenNames) else list(earlier)
    vars(module)[DDP_IGNORED_NAMES] = _FrozenNames(module, others)


def release(module: nn.Module) -> None:
    """Undoes `adapt`."""
    for part in module.modules():
        _drop_fingerprint(part)
        if isinstance(names := vars(part).get(DDP_IGNORED_NAMES), _FrozenNames):
            del vars(part)[DDP_IGNORED_NAMES]
            if names.others:
                vars(part)[DDP_IGNORED_NAMES] = names.others


def fully_shard(module: Any, **options: Any) -> Any:
    """FSDP2's `fully_shard` for what is trainable. torch's own would unpack the frozen weights.

    for block in blocks:
        fully_shard(block)
    fully_shard(model)
    """
    from torch.distributed import fsdp

    ignored = set(options.pop("ignored_params", None) or ())
    for part in module if isinstance(module, list) else [module]:
        for name, tensor in part.named_parameters():
            if isinstance(tensor, WeightTensor) and tensor.requires_grad:
                raise TiersError(
                    f"{name} is offloaded and trainable. FSDP2 cannot shard it, and would not "
                    "average its gradient over the ranks. Freeze it, or use DDP."
                )
            if isinstance(tensor, WeightTensor):
                ignored.add(tensor)
    return fsdp.fully_shard(module, ignored_params=ignored, **options)


def _ops(names: str) -> list[Op]:
    """Those that this build of torch has."""
    c10d = torch.ops.c10d
    return [getattr(c10d, name).default for name in names.split() if hasattr(c10d, name)]


@implements(*_ops("recv_ recv_any_source_"))
def _receive(op: Op, *args: Any, **kwargs: Any) -> Any:
    # The caller waits for the values, and a second wait, here, would never end.
    raise TiersError("A stored weight cannot be received into. Receive a plain tensor and copy it.")


@implements(*_ops(_COLLECTIVES))
def _collective(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Runs on plain copies and stores them, so it is over when it returns, `async_op` or not."""
    stored = [each for each in tensors_in(args[0]) if isinstance(each, WeightTensor)]
    if not stored:
        return NotImplemented
    copies = {id(target): target.dequantize() for target in stored}

    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, list) else copies.get(id(value), value)

    result = op(plain(args[0]), *args[1:], **kwargs)
    work = result[1] if isinstance(result, tuple) else result
    if work is not None:
        work.wait()
    for target in stored:
        target.detach().copy_(copies.pop(id(target)))
    return (args[0], work) if isinstance(result, tuple) else work


class _FrozenNames:
    """The names as they are when DDP asks, which is after adapters have been put in.

    It holds a stand-in that shares the module's tables, so that `del model` frees it at once.
    """

    def __init__(self, module: nn.Module, others: list[str]) -> None:
        self.others = others
        self._module = nn.Module()
        vars(self._module).update({k: vars(module)[k] for k in vars(self._module)})

    def __iter__(self) -> Iterator[str]:
        slots = parameters.slots(self._module)
        frozen = [s for s in slots if weight_of(s.tensor) and not s.tensor.requires_grad]
        if frozen and torch.distributed.is_available() and torch.distributed.is_initialized():
            _add_fingerprint(frozen)
        yield from self.others
        yield from (prefix + name for s in frozen for name in s.names for prefix in _PREFIXES)


def _add_fingerprint(frozen: list[parameters.Slot]) -> None:
    """DDP overwrites a buffer with rank 0's, which shows a rank that has other weights."""
    checksum = 0
    for weight in filter(None, (weight_of(slot.tensor) for slot in frozen)):
        layout = weight.layout
        checksum = zlib.crc32(f"{layout.format.name}{layout.shape}".encode(), checksum)
        for row in (0, layout.rows - 1):
            panel = weight.blob.read(*layout.byte_range(row, row + 1))
            checksum = zlib.crc32(bytes(panel[:4096].tolist()), checksum)
    holder = frozen[0].holders[0][0]
    _drop_fingerprint(holder)
    buffer = torch.tensor(checksum, device=frozen[0].tensor.device)
    holder.register_buffer(_FINGERPRINT, buffer, persistent=False)
    vars(holder)[_CHECK] = holder.register_forward_pre_hook(_Check(checksum))


def _drop_fingerprint(module: nn.Module) -> None:
    if (hook := vars(module).pop(_CHECK, None)) is not None:
        hook.remove()
        delattr(module, _FINGERPRINT)


class _Check:
    def __init__(self, checksum: int) -> None:
        self._checksum = checksum

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and getattr(module, _FINGERPRINT) != self._checksum:
            raise TiersError(
                "This rank's frozen weights differ from rank 0's, so their gradients cannot be "
                "averaged. Load the same model on every rank, and name its format."
            )
