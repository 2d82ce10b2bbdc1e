"""Checks guesses in the same pass as the next token. The answer is the one without them."""
