"""Puts an `nn.Module` on the tiers, saves it, and reports on it."""
