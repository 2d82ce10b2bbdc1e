"""Other people's files, read lazily. Nothing here imports transformers."""
