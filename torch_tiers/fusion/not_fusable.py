"""The one way in which the fused path declines."""


class NotFusable(Exception):
    """Says why the ordinary path has to run."""
