"""peft's adapters: reading their folders, and merging them into a base."""
