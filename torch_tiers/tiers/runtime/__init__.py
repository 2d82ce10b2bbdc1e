"""Carries a plan out: holds chunks, moves them between tiers, and keeps the budget."""
