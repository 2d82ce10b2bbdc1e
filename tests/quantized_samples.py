"""Layers of 32 by 96 as each format's makers store them. checkpoints/make_samples.py wrote them."""

import json
from pathlib import Path

from safetensors import safe_open

with safe_open(Path(__file__).parent / "samples/quantized.safetensors", "pt") as file:
    _CONFIGS = file.metadata()
    _TENSORS = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def sample(name, module="layer", factor=1):
    """The stored tensors, the values that their makers decode, and the `quantization_config`.

    `factor` multiplies float scales, and so the values. A power of two does that exactly.
    """
    parts = {
        key.split("/")[1]: x.clone() for key, x in _TENSORS.items() if key.split("/")[0] == name
    }
    values = parts.pop("").float() * factor
    if factor != 1:
        (scales,) = parts.keys() & {"scales", "weight_scale", "weight_scale_inv"}
        parts[scales] *= factor
    return {f"{module}.{key}": x for key, x in parts.items()}, values, json.loads(_CONFIGS[name])
