"""How long a model may be asked to think. The parser of the command needs it without torch."""

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
