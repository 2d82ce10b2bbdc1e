"""A model's blocks as native ops: matchers, the probe, and the programs that they write."""
