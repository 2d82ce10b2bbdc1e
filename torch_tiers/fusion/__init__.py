"""Runs the decoder blocks that most open models share as a few native calls each.

An optional layer: `optimizing` imports it for a model that has transformers modules, and nothing
depends on it. docs/fusion.md says what it covers.
"""

from torch_tiers.fusion.block import fuse

__all__ = ["fuse"]
