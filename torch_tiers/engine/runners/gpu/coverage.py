"""What of a program the GPU's kernels compute. All else is refused, also what is added later."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_tiers.fusion.ends import BlockInputs
from torch_tiers.fusion.matchers.attention import Attention
from torch_tiers.fusion.matchers.delta_net import DeltaNet
from torch_tiers.fusion.matchers.latent import LatentAttention
from torch_tiers.fusion.matchers.short_conv import ShortConv
from torch_tiers.fusion.pattern import require
from torch_tiers.kernels.decoder import (
    NONE,
    Buffer,
    Code,
    Form,
    Function,
    Op,
    Rotation,
    Softmax,
    Span,
)

_FUNCTIONS = {Function[name] for name in "IDENTITY SILU SIGMOID GELU GELU_TANH RELU RELU2".split()}  # noqa: SIM905
_ROTATIONS = {
    Rotation[name] for name in ("HALVES", "HALVES_ONCE", "NEIGHBOURS", "NEIGHBOURS_ONCE", "PARTED")
}
# By op: the fields that may differ from their defaults, and the values of `kind`.
_KNOWN: dict[Code, tuple[str, Any]] = {
    Code.NORM: ("out x weight second scale limit", (0, 1)),
    Code.ACTIVATE: ("out x other", _FUNCTIONS),
    Code.ADD: ("out x other scale", (0,)),
    Code.SCALE: ("out x other weight scale", (0,)),
    Code.ROTATE: ("out count", _ROTATIONS),
    Code.STORE: ("x other", (0,)),
    Code.ROUTE: ("out x weight", (Softmax.OVER_PICKED, Softmax.OVER_ALL)),
    Code.PICK: ("out x other count weight scale limit", (1, 2)),
    Code.ROUND: ("x", (0,)),
    Code.PRODUCT: ("out x weight second", (0,)),
    Code.LOW_RANK: ("out x other weight second scale", (0,)),
    Code.ATTEND: ("out x other count weight scale limit", (0,)),
    Code.ABSORB: ("out x count weight", (0,)),
    Code.EXPAND: ("out x count weight", (0,)),
    Code.CONVOLVE: ("out x count weight second", (0,)),
    Code.DELTA_RULE: ("out x other third weight second scale limit", (0,)),
    Code.EXPERTS: ("out x other count weight second scale limit", _FUNCTIONS),
    Code.GATHER: ("out x", (0,)),
}
_FORMS = {Code.PICK: (Form.SOFTMAX,), Code.CONVOLVE: (Form.LINEAR,)}
_FLAT = Code.ROUTE, Code.ROUND, Code.PRODUCT, Code.LOW_RANK, Code.EXPERTS, Code.GATHER
_SAME_WIDTH = Code.NORM, Code.ACTIVATE, Code.ADD
_BUFFERS = NONE, Buffer.X, Buffer.OUT, Buffer.ROW, Buffer.WIDE


def check_op(op: Op) -> None:
    name = Code(op.code).name
    require(op.code in _KNOWN, f"the GPU has no kernel for the op {name}")
    fields, kinds = _KNOWN[op.code]
    unknown = _changed(op, {"code", "kind", "form", *fields.split()}) + ["kind"] * (
        op.kind not in kinds
    )
    unknown += ["form"] * (op.form not in (Form.USUAL, *_FORMS.get(op.code, ())))
    require(not unknown, f"the GPU has no kernel for {name} with this {' and '.join(unknown)}")
    spans = [each for each in vars(op).values() if isinstance(each, Span) and each.buffer != NONE]
    require(all(each.buffer in _BUFFERS for each in spans), "a block has an input of its own")
    shapes = {(each.groups, each.cols) for each in spans}
    is_usual = op.code not in _FLAT or all(groups == 1 for groups, _ in shapes)
    is_usual &= op.code not in _SAME_WIDTH or len(shapes) == 1
    is_usual &= op.code != Code.ATTEND or op.x[2:4] == op.out[2:4]
    is_usual &= op.code != Code.SCALE or op.other.buffer == NONE or op.other[2:4] == (1, 1)
    require(is_usual, f"the GPU has no kernel for {name} with these sizes")


def check_mixer(mixer: object, inputs: BlockInputs) -> None:
    kind = type(mixer)
    is_known = kind in (Attention, LatentAttention, DeltaNet, ShortConv)
    require(is_known, f"the GPU has no kernel for {kind.__name__}")
    require(getattr(mixer, "shared_as", None) is None, "blocks share their keys")
    unknown = _changed(inputs, {"rotary", "window"})
    require(not unknown, f"the GPU has no kernel for attention with this {' and '.join(unknown)}")


def _changed(value: Any, known: set[str]) -> list[str]:
    fields = (each for each in dataclasses.fields(value) if each.name not in known)
    return [each.name for each in fields if getattr(value, each.name) != each.default]
