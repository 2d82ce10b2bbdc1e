"""Between llama.cpp's names and transformers'. Imported on use, so other loads need no `gguf`."""

import importlib.util

from torch_tiers.errors import TiersError

if importlib.util.find_spec("gguf") is None:
    raise TiersError('GGUF files need the gguf package. Run: pip install "torch-tiers[hf]"')
