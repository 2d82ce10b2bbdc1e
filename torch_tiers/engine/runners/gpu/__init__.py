"""Runs the programs of a whole model on a GPU, through Triton and CUDA graphs."""
