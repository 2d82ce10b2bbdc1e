"""Activation checkpointing: blocks give up what they saved, and run again in backward."""
