"""The architectures that are read and written. Each file has the keys and tensors of a family."""

from torch_tiers.integrations.huggingface.gguf.families import (
    deepseek,
    gemma,
    glm,
    gpt,
    granite,
    lfm2,
    llama,
    minimax,
    nemotron,
    qwen,
)

_FAMILIES = llama, granite, qwen, gemma, gpt, deepseek, glm, minimax, nemotron, lfm2
ARCHITECTURES = tuple(row for family in _FAMILIES for row in family.ROWS)
