"""Cross entropy without the logits ever existing whole."""
