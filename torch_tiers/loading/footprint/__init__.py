"""The memory that a module takes beside its weights, counted while its own code runs."""
