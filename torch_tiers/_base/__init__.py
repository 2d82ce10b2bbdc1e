"""Small parts that every layer shares. They know nothing of weights or tiers."""
