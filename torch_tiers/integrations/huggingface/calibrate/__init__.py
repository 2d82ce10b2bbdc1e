"""Calibration of a transformers model: its data, and the job that rounds the weights."""
