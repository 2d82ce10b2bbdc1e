"""`AdamW`, with gradients and moments that live on the tiers."""
