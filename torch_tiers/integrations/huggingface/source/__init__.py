"""A model's name or folder, opened as its config and a model without weights."""
