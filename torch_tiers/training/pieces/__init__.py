"""Takes a long sequence through the parts of a block in pieces, forward and backward."""
