"""Finds what a language model does around its blocks, and proves it to the bit.

The model's own code runs on a twin, whose blocks and head only note what they are given. It runs on
a short prompt, and on two tokens that lie past every window.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from torch_tiers._base.torch_private import child_table, tensor_tables
from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion import linear, probe
from torch_tiers.fusion.block import Match
from torch_tiers.fusion.ends import BlockInputs, Embedding, Head, Rotary, layer_inputs
from torch_tiers.fusion.matchers.attending import ANGLES, Attending
from torch_tiers.fusion.matchers.block import LAYER_INPUT, Block
from torch_tiers.fusion.matchers.block_mixer import RECURRENT_MASK, Hybrid
from torch_tiers.fusion.matchers.sparsity import EARLIER_PICKS, PICKS, counts_all
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Inputs, Options, require
from torch_tiers.fusion.positions import cos_and_sin
from torch_tiers.fusion.twin import Random, bare_copy

_TOKENS = 3
_LARGE_LOGITS = 100.0  # They bring out a cap.


@dataclass(frozen=True)
class Ends:
    embedding: Embedding
    inputs: list[BlockInputs]
    head: Head


@dataclass(frozen=True)
class _Run:
    ids: Tensor
    positions: Tensor
    x: Tensor
    """What the first block was given."""
    calls: list[Options]
    raw_logits: Tensor
    logits: Tensor


class _Noting(nn.Module):
    """Stands for a block or the head."""

    def __init__(
        self,
        real: nn.Module,
        cols: int,
        calls: list[Any],
        random: Random,
        returned: Callable[[Tensor], Any] = lambda out: out,
    ) -> None:
        super().__init__()
        vars(self).update(real=real, cols=cols, calls=calls, random=random, returned=returned)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = (*args, *kwargs.values())[0]
        out = (self.random(*x.shape[:2], self.cols) * _LARGE_LOGITS).to(x.device, x.dtype)
        self.calls.append((self.real, x.flatten(2).clone(), out.clone(), args, kwargs))
        return self.returned(out)


class _LongLayer(DynamicLayer):
    length = 0

    def get_seq_length(self) -> int:
        return self.length


def find_ends(
    model: Any, stack: Any, blocks: Sequence[nn.Module], matches: Sequence[Match], head: Head
) -> Ends:
    """Raises `NotFusable` if the model does anything else."""
    with probe.foreign_code():
        # A rotary module may remember the positions that it has seen.
        rotaries = {m: copy.deepcopy(m) for m in stack.children() if "rope_type" in vars(m)}
        layers = DynamicCache(config=model.config).layers
        windows = [getattr(layer, "sliding_window", 0) for layer in layers]
        settings = ("sliding_window", "attention_chunk_size")
        window, chunk = (getattr(stack.config, name, 0) or 0 for name in settings)
        far = _TOKENS + max(*windows, window, chunk)
        runs = [_run(model, stack, blocks, matches, head, dict(rotaries), at) for at in (0, far)]
        inputs = []
        for index, match in enumerate(matches):
            mixer: Any = match.pattern.mixer  # type: ignore[attr-defined]
            inputs.append(_inputs_of(mixer, index, runs, rotaries, chunk))
            kept = windows[mixer.layer_index] if 0 <= mixer.layer_index < len(windows) else 0
            require(kept in (0, inputs[-1].window), "the cache has another window than the mask")
        for run in runs if any(call.get(LAYER_INPUT) is not None for call in runs[0].calls) else ():
            given = torch.stack([call[LAYER_INPUT] for call in run.calls], 2)
            require(given.equal(layer_inputs(stack, run.ids, run.x)), "blocks have unknown inputs")
        return Ends(_embedding(stack, runs), inputs, _adjusted(head, (model, stack.config), runs))


def _run(
    model: Any,
    stack: Any,
    blocks: Sequence[nn.Module],
    matches: Sequence[Match],
    head: Head,
    swaps: dict[nn.Module, nn.Module],
    past: int,
) -> _Run:
    calls: list[Any] = []
    random, rows = Random(), len(stack.get_input_embeddings().weight)
    for block, match in zip(blocks, matches, strict=True):
        require(isinstance(match.pattern, Block), "a layer is no block")
        returned = functools.partial(match.pattern.result, options={PICKS: match})
        swaps[block] = _Noting(block, match.pattern.width, calls, random, returned)
    swaps[head.module] = _Noting(head.module, len(head.module.weight), calls, random)
    cache: Any = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            cache.layers[index] = _LongLayer()
            cache.layers[index].length = past
        elif past and hasattr(layer, "update_conv_state"):
            layer.update_conv_state(torch.zeros(1, 1, past), conv_kernel_size=1)
    device = stack.get_input_embeddings().weight.device
    ids = torch.arange(_TOKENS, device=device)[None] * 7 + rows // 3
    positions = torch.arange(past, past + _TOKENS, device=device)[None]
    caching = {cache_argument(): cache, "use_cache": True, "return_dict": True}
    logits = _twin(model, swaps)(input_ids=ids, position_ids=positions, **caching).logits
    reals, given, made, *_ = zip(*calls, strict=True)
    require(reals == (*blocks, head.module), "the blocks do not run one after another")
    expected = *made[:-2], head.normed(made[-2])
    require(all(map(torch.equal, given[1:], expected)), "the model works between its blocks")
    named: list[Mapping[str, Any]] = []
    for match, (block, _, _, args, kwargs) in zip(matches, calls, strict=False):
        options = match.signature.split(args, kwargs)[1]
        match.check_arguments(block, options)
        pattern: Any = match.pattern
        sparse = getattr(pattern.mixer, "sparse", None)
        if sparse is not None and sparse.indexer is None:
            is_handed_on = bool(named) and options.get(EARLIER_PICKS) is matches[len(named) - 1]
            require(is_handed_on, "a block is given other picks than the last one's")
        named.append(pattern.mixer_options(options))
        require(named[-1].get(cache_argument()) is cache, "a block is given another cache")
    return _Run(ids, positions, given[0], named, made[-1], logits)


def _twin(module: nn.Module, swaps: dict[nn.Module, nn.Module]) -> Any:
    """It shares every part that holds none of `swaps`."""
    if module in swaps or swaps.keys().isdisjoint(module.modules()):
        return swaps.get(module, module)
    twin = bare_copy(module, deep=False)
    for own, real in zip(tensor_tables(twin), tensor_tables(module), strict=True):
        own.update(real)
    children = child_table(module).items()
    child_table(twin).update((k, None if v is None else _twin(v, swaps)) for k, v in children)
    return twin


def _inputs_of(
    mixer: Inputs, index: int, runs: list[_Run], rotaries: dict[nn.Module, nn.Module], chunk: int
) -> BlockInputs:
    given = runs[-1].calls[index]
    if isinstance(mixer, Hybrid):
        require(given.get(RECURRENT_MASK) is None, "a block has an unusual mask")
        mixer = mixer.attention
    if not isinstance(mixer, Attending):
        require(given.get("attention_mask") is None, "a block has an unusual mask")
        return BlockInputs()
    mixer.check_angles(given)
    if (scale := mixer.query_scale) is not None and not scale.counts_tokens:
        are_own = (run.positions.equal(run.calls[index]["position_ids"]) for run in runs)
        require(all(are_own), "a block is given other positions")
    mask, positions = given.get("attention_mask"), runs[-1].positions
    if mixer.sparse is None:
        window, chunk = _reach_of(mask, positions, chunk)
    else:
        length, window, chunk = int(positions.max()) + 1, 0, 0
        require(counts_all(mask, 1, length), "a block has an unusual mask")
    if mixer.turn is None:
        return BlockInputs(None, window, chunk, scale)
    for real, rotary in _ways_to_rotate(rotaries):
        # A module fails in its own way on arguments that it does not take.
        with contextlib.suppress(TypeError, IndexError, RuntimeError):
            if all(_gives_angles(rotary, run, index) for run in runs):
                return BlockInputs(rotary, window, chunk, scale).using({rotary.module: real})
    raise NotFusable("the angles do not come from a rotary module")


def _reach_of(mask: Any, positions: Tensor, chunk: int) -> tuple[int, int]:
    """The window and the chunk that a mask shows, if it has them."""
    require(isinstance(mask, Tensor) and mask.ndim == 4, "a block has an unusual mask")
    seen = (mask if mask.dtype is torch.bool else mask == 0)[0]
    distance = positions.T - torch.arange(int(positions.max()) + 1, device=positions.device)
    window = 0 if seen[0, -1, 0] else int(seen[0, -1].sum())
    if ((distance >= 0) & (distance < (window or torch.inf))).expand_as(seen).equal(seen):
        return window, 0
    is_chunked = chunk and ((distance >= 0) & (distance <= positions.T % chunk)).expand_as(
        seen
    ).equal(seen)
    require(is_chunked, "attention is neither causal, in a window nor in chunks")
    return chunk, chunk


def _ways_to_rotate(rotaries: dict[nn.Module, nn.Module]) -> Iterator[tuple[nn.Module, Rotary]]:
    for real, twin in rotaries.items():
        kinds: Any = twin.rope_type
        arguments = [(kind,) for kind in kinds] if isinstance(kinds, dict) else [()]
        yield from ((real, Rotary(twin, *way)) for way in itertools.product(arguments, (0, 3)))


def _gives_angles(rotary: Rotary, run: _Run, index: int) -> bool:
    positions = torch.cat([run.positions[0], run.positions[0, -1:]])
    given = cos_and_sin(run.calls[index][ANGLES])
    return all(map(torch.equal, rotary.angles(positions, run.x.dtype), given))


def _numbers(holders: Iterable[object], name: str, usual: float) -> list[float]:
    found = (getattr(holder, name, None) for holder in holders)
    return [usual, *(float(each) for each in found if each is not None)]


def _embedding(stack: Any, runs: list[_Run]) -> Embedding:
    module, (run, _) = stack.get_input_embeddings(), runs
    tables = [m for m in stack.children() if type(m) is nn.Embedding and m is not module]
    root = float(torch.tensor(run.x.shape[2] ** 0.5, dtype=run.x.dtype, device="cpu"))
    scales = [*_numbers([stack], "embedding_multiplier", 1.0), root]
    streams = max(run.x.shape[2] // module.weight.shape[1], 1)
    for table, scale in itertools.product([None, *tables], scales):
        found = Embedding(module, scale, table, None, streams)
        if not all(found(each.ids, each.positions).equal(each.x) for each in runs):
            continue
        if table is None and isinstance(module, nn.Embedding) and module.max_norm is None:
            rows = F.embedding(run.ids, module.weight).repeat(1, 1, streams)
            fitting = (each for each in scales if (rows * each).equal(run.x))
            return dataclasses.replace(found, table_scale=next(fitting, None))
        return found
    raise NotFusable("the first hidden states are no scaled embedding")


def _adjusted(head: Head, holders: tuple[object, ...], runs: list[_Run]) -> Head:
    for divisor, factor, cap in itertools.product(
        _numbers(holders, "logits_scaling", 1.0),
        [*_numbers(holders, "logit_scale", 1.0), *_numbers(holders, "lm_head_multiplier", 1.0)],
        _numbers(holders, "final_logit_softcapping", 0.0),
    ):
        found = dataclasses.replace(head, divisor=divisor, factor=factor, cap=cap)
        if all(found.adjust(run.raw_logits).float().equal(run.logits.float()) for run in runs):
            return dataclasses.replace(found, is_native=linear.is_linear(head.module))
    raise NotFusable("the logits are changed in an unknown way after the head")
