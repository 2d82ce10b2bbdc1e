"""Checkpoints, read lazily: `importers.py` has the table of kinds. None imports transformers."""
