"""Gives each pass to the native runner where that is proved right, and else to the module's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_tiers.engine.engine import Engine
from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.runners import Runner
from torch_tiers.engine.runners.gpu.runner import GpuRunner
from torch_tiers.engine.runners.gpu.trial import tried_runner
from torch_tiers.engine.runners.module import ModuleRunner
from torch_tiers.engine.runners.native import NativeRunner
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.fusion.gpu_model import GpuModel
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.kv.snapshot import can_cut


class Runners:
    """Both work on the same caches, so a sequence may change over between any two passes."""

    def __init__(self, engine: Engine, room: Room) -> None:
        self._engine, self._room = engine, room
        self.rotation = Rotation.of(engine.model)
        self.module = ModuleRunner(engine.model, room, self.rotation.usual_length)
        self.native: NativeRunner | GpuRunner | None = None
        """It runs the model's programs, on the device that the model computes on."""
        self.last: Runner = self.module
        self.reason = ""
        """Why there is no native runner."""
        self.look_again()

    def has_changed(self) -> bool:
        """Whether something has been written to the model since the native runner was made."""
        return self.native is not None and not self.native.is_current()

    def look_again(self) -> None:
        if self.native is not None:
            self.native.settle_all()
        try:
            self.native = self._new_native()
        except NotFusable as reason:
            self.native, self.reason = None, str(reason)

    def _new_native(self) -> NativeRunner | GpuRunner:
        engine, whole = self._engine, self._engine.whole_model()
        if not isinstance(whole, GpuModel):
            return NativeRunner(whole, self._room, self.rotation)
        runner = tried_runner(engine.model, whole, self._room, self.rotation, self.module)
        engine.note["no_graphs"] = whole.why_no_graphs or None
        return runner

    def why_uncut(self) -> str | None:
        """None if a sequence may go on from any part of itself."""
        return None if isinstance(self.native, NativeRunner) else self.module.why_uncut()

    def takes_chains(self, sequence: Sequence) -> bool:
        """Whether the module runner can take back a guess."""
        layers = [None] if self.why_uncut() else sequence.cache.layers
        return all(
            layer is not None and can_cut(layer, sequence.most_tokens + 1) for layer in layers
        )

    def can_guess(self, token: int) -> bool:
        """Whether a pass with this token stays with the runner that its tree is grown for."""
        return self.native is None or token not in self.native.placeholders

    def why_unfit(self, cache: Any) -> str:
        """Why the native runner cannot take a caller's cache, if it cannot."""
        return "" if self.native is None else self.native.why_unfit(cache)

    def prompt_rows(self, wanted: int, past: int) -> int:
        is_native = self.native is not None and not self.native.why_slower(wanted)
        runner: Runner = self.native if self.native and is_native else self.module
        return runner.prompt_rows(wanted, past)

    def chunk_rows(self, rows: int) -> int:
        """How many of a pass's rows go through a block at once."""
        return rows if self.native is None else self.native.plan(rows)[1]

    def run(self, parts: list[Rows]) -> Tensor:
        reason = self.reason
        if (native := self.native) is not None:
            try:
                if not (reason := native.why_not(parts)):
                    self.last, logits = native, native.run(parts)
                    name = "triton" if type(native) is GpuRunner else "native"
                    self._engine.note.update(runner=name, reason=None)
                    return logits
            except NotFusable as error:  # The cache has counted no row of this pass.
                self.native, reason = None, str(error)
                self.reason = reason
            native.settle_all()
            for part in parts:
                part.drop_guesses()  # The module runner would take a tree for a chain.
        self.last = self.module
        self._engine.ran_on("module", reason)
        return self.module.run(parts)

    def settle(self, sequence: Sequence) -> None:
        """Brings the sequence's cache up to date, and lets go of it."""
        if self.native is not None:
            self.native.settle(sequence)
