"""A conversation as tokens, and tokens as text, thoughts and calls."""
