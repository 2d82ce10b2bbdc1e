"""Speed for inference: decoder blocks that run as native calls, and `optimize`."""
