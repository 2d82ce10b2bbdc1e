"""Speed for inference: decoder blocks that run as native programs, and `optimize`."""
