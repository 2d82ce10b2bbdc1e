"""Constrained output: a grammar says which tokens may come next. llguidance does the parsing."""
