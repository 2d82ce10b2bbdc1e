"""Guesses for the passes of one scheduler, and learns from what comes of them."""

from __future__ import annotations

import bisect
import itertools
import time
from typing import Any

from torch import Tensor

from torch_tiers._base.notes import notes
from torch_tiers.engine.drafters import Drafter, Node, likeliest, temperature_of
from torch_tiers.engine.drafters.draft_model import DraftModel
from torch_tiers.engine.drafters.forced import Forced
from torch_tiers.engine.drafters.matches import Matches
from torch_tiers.engine.drafters.mtp import KEPT_STATES, MtpHead
from torch_tiers.engine.drafters.runners_up import RunnersUp
from torch_tiers.engine.drafters.small_model import Pace
from torch_tiers.engine.drafting import HEAD_NOTE, Drafting
from torch_tiers.engine.engine import Engine, longest_context
from torch_tiers.engine.room import Room
from torch_tiers.engine.runners.choice import Runners
from torch_tiers.engine.runners.gpu.runner import GpuRunner
from torch_tiers.engine.runners.native import NativeRunner
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.engine.speculation import trees
from torch_tiers.engine.speculation.costs import WIDTHS, Costs
from torch_tiers.engine.speculation.memory import Learnt, Memory
from torch_tiers.engine.speculation.trees import Tree
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.stamp import Values
from torch_tiers.kernels.decoder import MOST_TREE_ROWS

# Before any is measured: the rows of a pass that are free, and what each further one adds to it.
_FIRST_COSTS: dict[tuple[str, str], tuple[Any, ...]] = {
    **{("resident", "dense"): (2, 0.12), ("resident", "mixture"): (1, 0.5)},
    **{("streamed", "dense"): (12, 0.025), ("streamed", "mixture"): (1, 0.7)},
    # A GPU multiplies while it waits for the bus, and a row costs little but its logits.
    **{("bus", "dense"): (128, 0.004, 0.002), ("bus", "mixture"): (12, 0.025)},
}
_MOST_SEQUENCES = 48
# So many rows of a streamed prompt also go through the head, for their runners-up.
_TEACHING_ROWS = 64
_LONGEST_REST, _BEARABLE_SHARE = 32, 0.01


class Speculation:
    @classmethod
    def of(cls, engine: Engine, draft: Any = None, *, is_asked: bool = False) -> Speculation | None:
        """With the model's own draft unless one is given. None if it is off, and not asked for."""
        setting = Drafting.of(engine.model)
        if not (setting.is_on or is_asked or draft is not None):
            return None
        return cls(engine, setting.draft if draft is None else draft)

    def __init__(self, engine: Engine, draft: Any) -> None:
        model, self._engine, self._room = engine.model, engine, Room(engine.model)
        engine.drafting = engine.drafting or Memory()
        self._memory: Memory = engine.drafting
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._longest = longest_context(model) or 1 << 60
        self.models: list[Drafter] = []
        """The drafters that need passes of their own, but for the head."""
        if draft is not None:
            is_own = draft is Drafting.of(model).draft
            pace = self._memory.paces.setdefault(DraftModel.name, Pace()) if is_own else Pace()
            self.models.append(DraftModel(draft, self._vocabulary, pace))
        self._head: MtpHead | None = None
        self._native: NativeRunner | None = None
        """The runner whose hidden states the head is given."""
        self.is_named = draft is not None
        self.is_watched = False
        """Whether code of the user's runs between two tokens of one pass."""
        self._values: tuple[object, Values] | None = None
        self._own: dict[Sequence, tuple[Learnt, list[Drafter]]] = {}
        self._trees: dict[Sequence, Tree] = {}
        self._costs: Costs | None = None
        self._rest = self._resting = 0
        self._spent_s = self._gain = 0.0
        """What growing the last trees took, and the share of speed that they were to add."""

    def grow(self, parts: list[Rows], runners: Runners) -> None:
        self._trees, start_s = {}, time.perf_counter()
        self._costs = costs = self._costs_of(runners)
        if costs is None:
            return
        self._prepare_head(runners.native if isinstance(runners.native, NativeRunner) else None)
        if any(len(part.tokens) > 1 or not part.wanted for part in parts):
            return self._teach(parts, runners)
        if self._resting or len(parts) > _MOST_SEQUENCES or not costs.seconds:
            self._resting = max(self._resting - 1, 0)
            return
        if (most_rows := self._most_rows(runners)) <= len(parts):
            self._engine.note["not_drafting"] = "the budget has no room for more rows"
            return
        self._engine.note.pop("not_drafting", None)
        self._trees = {part.sequence: self._plant(part.sequence, runners) for part in parts}
        planted = [*self._trees.values()]
        for drafter in {id(each): each for tree in planted for each in tree.drafters}.values():
            drafter.begin([tree.root for tree in planted if drafter in tree.drafters])
        times = costs.relative()
        rate = trees.grow(planted, times, costs.seconds, most_rows)
        self._gain = rate * times[bisect.bisect_left(WIDTHS, len(parts))] / len(parts) - 1
        for part, tree in zip(parts, planted, strict=True):
            if len(tree.nodes) > 1:
                rows = {node: row for row, node in enumerate(tree.nodes)}
                part.tokens, part.wanted = [node.token for node in tree.nodes], len(rows)
                part.parents = [-1 if node.parent is None else rows[node.parent] for node in rows]
        self._spent_s = time.perf_counter() - start_s

    def is_stale(self, runners: Runners) -> bool:
        if not self.is_watched or runners.native is None:
            return self.is_watched and self._engine.identity.is_touched()
        is_same = self._values is not None and self._values[1].are_unchanged()
        return not (is_same and runners.native.has_held_weights())

    def learn(self, parts: list[Rows], logits: Tensor, seconds: float) -> None:
        if (costs := self._costs) is None:
            return
        rows, start_s, row = sum(len(part.tokens) for part in parts), time.perf_counter(), 0
        is_prompt = any(len(part.tokens) > 1 and not part.parents for part in parts)
        self._feed_head(parts)
        for part in parts if is_prompt or self._trees else ():
            self._learn_from(part, logits.numpy()[row : (row := row + part.wanted)])
        learning_s = time.perf_counter() - start_s
        if is_prompt or rows > WIDTHS[-1]:
            costs.interrupt()
        else:
            costs.add(rows, seconds + learning_s)  # That too grows with the rows.
        if self._trees:
            spent_s = self._spent_s + learning_s
            is_wasted = spent_s > (self._gain + _BEARABLE_SHARE) * seconds
            self._rest = min(2 * self._rest + 1, _LONGEST_REST) if is_wasted else 0
            # It rests only as long as it takes to make the waste bearable.
            self._resting = min(self._rest // 4, int(spent_s / (_BEARABLE_SHARE * seconds)))

    def forget(self, sequence: Sequence) -> None:
        self._trees.pop(sequence, None)
        for drafter in self._own.pop(sequence, (None, self.models))[1]:
            drafter.forget(sequence)
        if self._head is not None:
            self._head.forget(sequence)

    def _prepare_head(self, native: NativeRunner | None) -> None:
        """A change to the model gives it a new runner, and may concern the head too."""
        if native is self._native and (self._head is None or self._head.is_current()):
            return
        self._native, self._head, model = native, None, self._engine.model
        if native is None or (head := Drafting.of(model).head) is None:
            return
        pace = self._memory.paces.setdefault(MtpHead.name, Pace())
        try:
            self._head = MtpHead(head.model, model, self._vocabulary, pace)
        except NotFusable as reason:
            notes(model)[HEAD_NOTE] = f"not used: {reason}"
        else:
            notes(model)[HEAD_NOTE], native.kept_states = "in use", KEPT_STATES

    def _feed_head(self, parts: list[Rows]) -> None:
        if self._head is None or self._native is None:
            return
        for part in parts:
            # There are none if the model's own code has run this pass.
            states, count = self._native.states.pop(part.sequence, None), len(part.tokens)
            if part.parents and states is not None:
                count = len(states := states[part.path(part.sequence.accepted)])
            self._head.follow(part.sequence, states, count)

    def _costs_of(self, runners: Runners) -> Costs | None:
        """None where guesses could change a result, unless the user has named a draft."""
        native, note = runners.native, self._engine.note
        reason = None
        if not self.is_named and (native is None or not native.is_exact):
            reason = "results would agree only to rounding"
        elif self.is_watched and native is not None:
            if (
                self._values is None
                or self._values[0] is not native
                or not native.has_held_weights()
            ):
                self._values = native, native.plain_values()
            self._values[1].renew()
            reason = (
                "your code could write to large weights" if self._values[1].are_too_many else None
            )
        if reason is not None:
            note["not_drafting"] = reason
            return None
        if self._costs is not None:
            return self._costs
        note.pop("not_drafting", None)
        crosses_bus = isinstance(native, GpuRunner) and native.crosses_bus
        kind = (
            "bus" if crosses_bus else ("resident", "streamed")[self._room.is_streamed],
            ("dense", "mixture")[self._engine.is_mixture],
        )
        return self._memory.costs.setdefault(kind, Costs(*_FIRST_COSTS[kind]))

    def _most_rows(self, runners: Runners) -> int:
        return MOST_TREE_ROWS if runners.native is None else runners.native.most_scored_rows

    def _teach(self, parts: list[Rows], runners: Runners) -> None:
        if (
            runners.native is not None
            and self._room.is_streamed
            and len(parts) == 1 == parts[0].wanted
            and not runners.native.why_not(parts)
        ):
            parts[0].wanted = min(len(parts[0].tokens), _TEACHING_ROWS, self._most_rows(runners))

    def _drafters_of(self, sequence: Sequence) -> tuple[Learnt, list[Drafter]]:
        if sequence not in self._own:
            learnt = self._memory.of(sequence.teacher)
            # As for prefixes, one call's text serves the next only if the user has asked for that.
            matches = Matches(learnt.texts if self._engine.pool is not None else None)
            forced = [Forced()] if sequence.sampler and sequence.sampler.grammar else []
            self._own[sequence] = learnt, [matches, RunnersUp(learnt.table), *forced, *self.models]
        return self._own[sequence]

    def _plant(self, sequence: Sequence, runners: Runners) -> Tree:
        learnt, drafters = self._drafters_of(sequence)
        drafters = drafters if self._head is None else [*drafters, self._head]
        end = min(
            sequence.most_tokens - 1, self._longest, runners.rotation.limit(sequence) or 1 << 60
        )
        is_chain, is_random = runners.native is None, temperature_of(sequence) > 0
        depth = 0 if is_chain and not runners.takes_chains(sequence) else end - len(sequence.tokens)
        root = Node(sequence, sequence.tokens[-1])
        vocabulary = self._vocabulary  # A closure over `self` would make a cycle.

        def can_guess(token: int) -> bool:
            # A head may be larger than the embedding, and have ended a remembered text.
            return token < vocabulary and runners.can_guess(token)

        tree = Tree(root, drafters, learnt.acceptance[is_random], depth, is_chain, can_guess)
        if is_random and sequence.sampler is not None:
            tree.coming_times = sequence.sampler.coming_times(self._vocabulary)
        return tree

    def _learn_from(self, part: Rows, logits: Any) -> None:
        sequence, temperature = part.sequence, temperature_of(part.sequence)
        if sequence.is_torn or sequence.error is not None:
            return
        if (tree := self._trees.get(sequence)) is None:
            tokens = [
                0,
                *sequence.tokens[max(sequence.computed - part.wanted - 1, 0) : sequence.computed],
            ]
            rows = [(pair, True) for pair in itertools.pairwise(tokens[-part.wanted - 1 :])]
        else:
            del tree.nodes[len(part.tokens) :]  # Its runner may have dropped the guesses.
            path = [
                tree.nodes[row] for row in (part.path(sequence.accepted) if part.parents else [0])
            ]
            self._score(tree, path)
            before = sequence.tokens[max(sequence.computed - len(path) - 1, 0)]
            pairs = ((before if n.parent is None else n.parent.token, n.token) for n in tree.nodes)
            rows = [(pair, node in path) for pair, node in zip(pairs, tree.nodes, strict=True)]
        for (pair, is_real), row in zip(rows, logits, strict=True):
            seen = likeliest(row[: self._vocabulary], temperature)
            for drafter in self._drafters_of(sequence)[1]:
                drafter.learn(sequence, pair, seen, is_real)

    def _score(self, tree: Tree, path: list[Node]) -> None:
        sequence, note = tree.root.sequence, self._engine.note
        for node, taken in zip(
            path, sequence.tokens[sequence.computed - len(path) + 1 :], strict=False
        ):
            tree.acceptance.add(node.guesses, taken)
        for node in tree.nodes[1:]:
            assert node.parent is not None
            claims = {name: own.get(node.token, 0) for name, own in node.parent.guesses.items()}
            counts = note.setdefault("drafters", {}).setdefault(
                max(claims, key=claims.__getitem__), {"drafted": 0, "accepted": 0}
            )
            counts["drafted"] += 1
            counts["accepted"] += node in path
