"""Grows the trees of one pass, likeliest node first, to the width that pays best."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from torch_tiers.engine.drafters import Drafter, Guesses, Node
from torch_tiers.engine.speculation.acceptance import Acceptance
from torch_tiers.engine.speculation.costs import WIDTHS

# A small model takes so many rows in about the time of one.
_NODES_AT_ONCE = 4
# A node that the others have guessed well still stands before all that follow it.
_LEAST_OPEN_CHANCE = 0.15
# An answer is expected to go on for as long as it has, and for so many tokens more.
_TOKENS_TO_COME = 128

_Times = Callable[[list[int]], np.ndarray]


@dataclass
class Tree:
    root: Node
    drafters: list[Drafter]
    acceptance: Acceptance
    most_depth: int
    is_chain: bool
    can_guess: Callable[[int], bool]
    coming_times: Iterator[_Times] | None = None
    """Those of a sampler's races, which make a small model's guesses about as sure as greedy."""
    nodes: list[Node] = field(default_factory=list)
    """Those that are checked, each after its parent."""
    _times: list[_Times] = field(default_factory=list)
    _children: dict[tuple[Node, int], Node] = field(default_factory=dict)

    def child(self, node: Node, token: int) -> Node:
        if (found := self._children.get((node, token))) is None:
            found = self._children[node, token] = Node(node.sequence, token, node, node.depth + 1)
        return found

    def ask(self, node: Node) -> None:
        for drafter in self.drafters:
            if not drafter.seconds and drafter.name not in node.guesses:
                node.guesses[drafter.name] = drafter.guess(node)

    def ranked(self, node: Node) -> list[tuple[float, int]]:
        if node.ranked is None:
            self.ask(node)
            chances = self.acceptance.chances(node.guesses)
            node.ranked = sorted(
                ((chance, token) for token, chance in chances.items() if self.can_guess(token)),
                reverse=True,
            )
        return node.ranked[:1] if self.is_chain else node.ranked

    def raced(self, chances: Guesses, depth: int) -> Guesses:
        """The winner has the greatest chance for its time. All other tokens run as one.

        That needs chances near the model's own. A table's are means over many texts, and guess
        worse with the times than without.
        """
        if self.coming_times is None or not chances:
            return chances
        self._times += itertools.islice(self.coming_times, max(depth + 1 - len(self._times), 0))
        if depth >= len(self._times):
            return chances
        own = np.array([*chances.values()]) + 1e-9
        speeds = own / (self._times[depth]([*chances]) + 1e-9)
        raced = speeds**2 / (speeds**2).sum() * np.exp(-(1 - own.sum()) / speeds)
        return dict(zip(chances, raced.tolist(), strict=True))


def grow(trees: list[Tree], times: list[float], seconds: float, most_rows: int) -> float:
    """`times` are those of a pass of each width, in units of `seconds`.

    Gives the tokens that are expected in that unit.
    """
    slow = {id(each): each for tree in trees for each in tree.drafters if each.seconds}
    rate = _choose(trees, times, most_rows)
    for drafter in slow.values():
        while nodes := _worth_looking_past(trees, drafter, rate / seconds):
            drafter.look_past([*nodes])
            for node, tree in nodes.items():
                node.guesses[drafter.name] = tree.raced(node.guesses[drafter.name], node.depth)
                node.ranked = None
            rate = _choose(trees, times, most_rows)
    return rate


def _choose(trees: list[Tree], times: list[float], most_rows: int) -> float:
    """Sets each tree's nodes, and gives the tokens that they are expected to make in unit time.

    Every sequence waits for a wider pass, so they count by the harmonic mean of their tokens.
    """
    count, order = len(trees), itertools.count()
    widths = [(rows, time) for rows, time in zip(WIDTHS, times, strict=True) if rows <= most_rows]
    best_rows, best_rate = count, count / times[bisect.bisect_left(WIDTHS, count)]
    waiting = [(-1.0, next(order), tree, tree.root) for tree in trees]
    taken: list[tuple[Tree, Node]] = []
    expected, own_tokens = 0.0, dict.fromkeys(map(id, trees), 1.0)
    while waiting:
        minus_chance, _, tree, node = heapq.heappop(waiting)
        chance, rows = -minus_chance, len(taken)
        # No later node is likelier than this one.
        hopes = (
            (expected + chance * (width - rows)) / time for width, time in widths if width > rows
        )
        if rows >= count and max(hopes, default=0) <= best_rate:
            break
        node.chance, expected = chance, expected + chance
        taken.append((tree, node))
        own_tokens[id(tree)] += chance * (node is not tree.root)
        # Every root is run, even if the measured times say that fewer would pay better.
        if rows >= count:
            tokens = count**2 / sum(1 / each for each in own_tokens.values())
            if (rate := tokens / times[bisect.bisect_left(WIDTHS, rows + 1)]) > best_rate:
                best_rows, best_rate = rows + 1, rate
        for own, token in tree.ranked(node) if node.depth < tree.most_depth else ():
            heapq.heappush(waiting, (-chance * own, next(order), tree, tree.child(node, token)))
    for tree in trees:
        tree.nodes = [node for owner, node in taken[:best_rows] if owner is tree]
    return best_rate


def _worth_looking_past(
    trees: list[Tree], drafter: Drafter, tokens_per_s: float
) -> dict[Node, Tree]:
    gains = [
        (gain, node, tree)
        for tree in trees
        for node in tree.nodes
        if drafter in tree.drafters
        and drafter.name not in node.guesses
        and node.depth < tree.most_depth
        if node.parent is None or drafter.name in node.parent.guesses
        if drafter.can_look_past(node)
        if (gain := _gain_of_looking(tree, node, drafter, tokens_per_s)) > 0
    ]
    best = heapq.nlargest(_NODES_AT_ONCE, gains, key=lambda each: each[0])
    best = [each for each in best if each[1].parent is None] or best
    pays = sum(gain for gain, _, _ in best) > tokens_per_s * drafter.seconds
    return {node: tree for _, node, tree in best} if pays else {}


def _gain_of_looking(tree: Tree, node: Node, drafter: Drafter, tokens_per_s: float) -> float:
    """In tokens. Catching up on a prompt is paid for by all the tokens that are still to come."""
    left_open = max(1 - max(tree.ranked(node), default=(0.0,))[0], _LEAST_OPEN_CHANCE)
    gain = node.chance * left_open * tree.acceptance.record(drafter.name)
    if node.parent is not None:
        return gain
    written = len(node.sequence.tokens) - node.sequence.prompt_tokens
    to_come = min(tree.most_depth, written + _TOKENS_TO_COME)
    return gain - tokens_per_s * drafter.seconds_behind(node.sequence) / to_come
