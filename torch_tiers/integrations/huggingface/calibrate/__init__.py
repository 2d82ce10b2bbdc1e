"""Calibration of a transformers model: while it is loaded, or when it is in memory."""
