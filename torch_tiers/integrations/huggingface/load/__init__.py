"""The passes that a transformers model is measured in, and their inputs."""
