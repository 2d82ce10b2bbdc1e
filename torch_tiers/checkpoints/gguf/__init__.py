"""llama.cpp's container: metadata, then tensors in ggml's types. It knows no architecture."""
