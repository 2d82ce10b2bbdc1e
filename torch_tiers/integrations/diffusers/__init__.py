"""Pipelines and models of diffusers, which is imported only to open one by its name."""
