"""A KV cache in pages: their shape, one layer's list of them, and attention over a span of them."""
