"""The architectures that are read and written. Each file has the keys and tensors of a family."""

from torch_tiers.integrations.huggingface.gguf.families import (
    deepseek,
    deepseek4,
    gemma,
    glm,
    glm5,
    gpt,
    granite,
    inkling,
    lfm2,
    llama,
    minimax,
    nemotron,
    qwen,
    qwen4,
)

_FAMILIES = (
    llama,
    granite,
    qwen,
    qwen4,
    gemma,
    gpt,
    deepseek,
    deepseek4,
    glm,
    glm5,
    minimax,
    nemotron,
    lfm2,
    inkling,
)
ARCHITECTURES = tuple(row for family in _FAMILIES for row in family.ROWS)
