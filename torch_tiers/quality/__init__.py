"""What rounding costs, and how to make it cost less: calibration, mixing formats, and metrics."""
