"""One file for each protocol. It reads a request into an `Ask`, and writes the answer back."""
