"""Sparse attention: each row sees only its picks, from the layer's indexer or an earlier one's."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from torch_tiers._base.torch_private import child_table
from torch_tiers._base.units import KiB
from torch_tiers.fusion import call_checks
from torch_tiers.fusion.matchers.indexer import Indexer
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Options, require
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import Random
from torch_tiers.kernels.decoder import Form, Span
from torch_tiers.kv.index_keys import STREAM
from torch_tiers.kv.paged_cache import CompressedLayer, PagedIndexedLayer

INDEXER = "indexer"
EARLIER_PICKS = "prev_topk_indices"
PICKS = "picks"
"""Where a call's options have its picks, and where a sequence's layers share theirs."""
_TWIN_PICKED_GROUPS, _TWIN_GROUPS = 3, 9
_NOTABLE_BYTES = 256 * KiB
_OTHER_CACHE = "the cache holds another shape, dtype or device"


@dataclass(frozen=True)
class Sparsity:
    budget: int
    group: int
    indexer: Indexer | None
    results: tuple[bool, ...]
    """For each that attention returns after its first, whether that is the picks or None."""

    @classmethod
    def of(cls, attention: Any, indexer: Indexer | None) -> Sparsity:
        shares = EARLIER_PICKS in call_checks.signature(attention).names
        results = (False, bool(getattr(attention, "next_skip_topk", True)))[: 1 + shares]
        if indexer is not None:
            return cls(indexer.budget, indexer.group, indexer, results)
        config = attention.config
        return cls(int(config.index_topk), int(getattr(config, "index_kpool", 1)), None, results)

    @property
    def width(self) -> int:
        """The most picks that a row has."""
        return (self.budget // self.group + 1) * self.group - 1

    @property
    def probe_tokens(self) -> int:
        """The token after them completes a group."""
        return _TWIN_GROUPS * self.group - 1

    def emit(self, attention: Any, program: Program, x: Span, low_query: Span) -> dict[str, Any]:
        """Gives the fields of the op that attends."""
        if self.indexer is not None:
            with program.scope():
                self.indexer.emit(attention.get_submodule(INDEXER), program, x, low_query)
        return {"form": Form.PICKED, "kind": self.width}

    def picks_for(self, x: Tensor, options: Options) -> Tensor:
        """Room for a call's own picks, or those that it is given, in the library's order."""
        shape = *x.shape[:2], self.width
        if self.indexer is not None:
            return torch.empty(shape, dtype=torch.int32, device="cpu")
        given: Any = options.get(EARLIER_PICKS)
        require(is_plain(given, torch.int32) and given.shape == shape, "the picks are unusual")
        return _in_order(given)

    def check_call(self, options: Options, length: int) -> None:
        """`length` counts the call's tokens too."""
        picks = options[PICKS]
        require(
            counts_all(options.get("attention_mask"), len(picks), length),
            "sparse attention is given padding or packed sequences",
        )
        if self.indexer is None:
            ends = torch.arange(length - picks.shape[1], length, device="cpu")[:, None]
            repeats = (picks.diff() == 0) & (picks[..., 1:] >= 0)
            require(not (picks > ends).any() and not repeats.any(), "the picks are unusual")

    def open_state(self, cache: Any, index: int, shared: Any, step: Step) -> None:
        """Comes after attention has found its own pages."""
        layer, rows, fields = cache.layers[index], step.batch * step.tokens, step.context.index
        require(type(layer) is PagedIndexedLayer, "the cache has another kind of layer")
        if self.indexer is not None:
            if (nbytes := rows * self.width * torch.int32.itemsize) > _NOTABLE_BYTES:
                step.make_room(nbytes)
            if PICKS not in shared:
                shared[PICKS] = torch.empty(rows * self.width, dtype=torch.int32, device="cpu")
            self._open_keys(layer, self.indexer.cols, step)
            if self.indexer.tail_cols:
                self._open_tail(layer, self.indexer.tail_cols, shared, step)
        require(
            PICKS in shared and shared[PICKS].numel() == rows * self.width, "no picks are shared"
        )
        step.held.append(shared[PICKS])
        fields.picks, fields.pick_rows = shared[PICKS].data_ptr(), rows

    def _open_keys(self, layer: Any, cols: int, step: Step) -> None:
        if (pages := layer.fit_index(cols, self.group, step.make_room)) is None:
            raise NotFusable(_OTHER_CACHE)
        slots = step.tokens // self.group + 1 + step.tree_rows
        pages.reserve(slots, step.make_room)
        span, commit = pages.span(0, pages.end + slots), step.commit
        step.held.append(keys := span.fields(slots, step.page_memory, step.spilled))
        step.context.index.keys, step.pages = keys, [*step.pages, *span.pages]
        step.commit = lambda tokens: (commit(tokens), layer.advance_index(pages, self.group))

    def _open_tail(self, layer: Any, cols: int, shared: Any, step: Step) -> None:
        """The call updates it in place."""
        require(not layer.record_past, "the cache keeps earlier states of an indexer")
        tails, shape = layer.compression_tails, (step.batch, self.group, cols)
        if STREAM not in tails and not layer.get_seq_length():
            tails[STREAM] = torch.zeros(shape, dtype=step.dtype, device="cpu")
        tail = tails.get(STREAM)
        is_fit = is_plain(tail, step.dtype) and tail.shape == shape and tail.is_contiguous()
        require(is_fit and not tail.requires_grad, _OTHER_CACHE)
        step.held.append(tail)
        fields, step.changes_cache = step.context.index, True
        fields.tail, fields.noted_rows = tail.data_ptr(), step.tree_rows
        if step.tree_rows:  # A tree outlasts the step, when pages move.
            noted = shared.setdefault(id(layer), tail.new_empty(step.tree_rows, cols))
            fields.noted = noted.data_ptr()

    def fill(self, twin: Any, query_rank: int, random: Random) -> Sparsity:
        budget, indexer = _TWIN_PICKED_GROUPS * self.group, self.indexer
        if indexer is not None:
            indexer = indexer.fill(twin.get_submodule(INDEXER), budget, query_rank, random)
        return dataclasses.replace(self, budget=budget, indexer=indexer)

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        samples = {"attention_mask": _counts(BATCH, past + tokens).contiguous()}
        if self.indexer is None:
            scores = random(BATCH, tokens, past + tokens + self.width).exp().tril(past)
            best, picks = scores.topk(self.width)
            samples[EARLIER_PICKS] = picks.masked_fill(best == 0, -1).int()
        return samples

    def comparable(self, result: Any, layer: Any) -> Any:
        """transformers orders picks by their scores, and keeps a key for the unfinished group."""
        if (keys := layer.compressed_states.get(STREAM)) is not None:
            layer.compressed_states[STREAM] = keys[:, : layer.get_seq_length() // self.group]
        if type(result) is not tuple:
            return result
        is_picks = functools.partial(is_plain, dtype=torch.int32)
        return result[0], *(_in_order(each) if is_picks(each) else None for each in result[1:])


def is_sparse(attention: nn.Module) -> bool:
    """One that shares the picks has None for an indexer."""
    return INDEXER in child_table(attention) or INDEXER in vars(attention)


def new_cache(layers: int) -> Any:
    cache = DynamicCache()
    cache.layers += [CompressedLayer() for _ in range(layers)]
    return cache


def counts_all(mask: Any, batch: int, length: int) -> bool:
    """Sparse attention's mask has the running count of the tokens that are no padding."""
    return is_plain(mask, torch.long) and mask.equal(_counts(batch, length))


def _in_order(picks: Tensor) -> Tensor:
    """Rising, and then the -1 that stand for none."""
    return (picks.long() % (1 << 32)).sort().values.int().contiguous()


def _counts(batch: int, length: int) -> Tensor:
    return torch.arange(length + 1, device="cpu").expand(batch, -1)
