"""Keeps a call of a model's own `forward` within the budget, in chunks if need be."""
