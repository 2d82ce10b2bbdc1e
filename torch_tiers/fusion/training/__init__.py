"""A block that trains: its norms, gate, attention and adapters run natively, and backward too."""
