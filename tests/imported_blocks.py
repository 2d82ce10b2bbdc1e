"""Random weights in the formats that have no quantizer, with values that owe nothing to us."""

import gguf
import torch

GGML_FORMATS = (
    *("q1_0", "q2_0", "tq1_0", "tq2_0", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"),
    *("iq3_xxs", "iq3_s", "nvfp4"),
)
# gguf 0.19 does not decode these. A block is an fp16 scale and 16 bytes of codes, lowest first.
_PLAIN_LEVELS = {"q1_0": (-1.0, 1.0), "q2_0": (-1.0, 0.0, 1.0, 2.0)}


def ggml_blocks(format, rows, cols, scale=1.0):
    """Blocks with any bits at all but in their scales, and their values."""
    if format in _PLAIN_LEVELS:
        return _plain_blocks(torch.tensor(_PLAIN_LEVELS[format]), rows, cols, scale)
    kind = gguf.GGMLQuantizationType[format.upper()]
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows, cols // size, nbytes), dtype=torch.uint8)
    halves = (scale * torch.randn(*blocks.shape[:2], 1)).half().view(torch.uint8)
    if format == "tq1_0":  # Several bytes have the same trits, and only one of them is written.
        trits = torch.randint(-1, 2, (rows, cols)).float().numpy()
        blocks = torch.from_numpy(gguf.quantize(trits, kind)).view(blocks.shape)
    if format == "iq1_m":
        nibbles = torch.stack([halves << 4, halves & 0xF0], -1).flatten(-2)
        blocks[..., -7::2] = blocks[..., -7::2] & 15 | nibbles
    elif format.startswith("tq"):
        blocks[..., -2:] = halves
    elif format != "nvfp4":
        blocks[..., :2] = halves
    elif scale < 1:
        blocks[..., :4] &= 15
    blocks = blocks.flatten(1)
    return blocks, torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))


def source_rows(format, rows, cols):
    """What the format's `from_source` takes, and the values."""
    if format == "fp8":
        codes = (torch.randn(rows, cols) * 50).to(torch.float8_e4m3fn)
        scales = torch.randn(rows, -(-cols // 128))
        values = codes.float() * scales.repeat_interleave(128, 1)[:, :cols]
        return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 1), values
    if format == "nvfp4_scaled":
        # With so few bits no product rounds, in whichever order it is taken.
        (blocks, values), scales = ggml_blocks("nvfp4", rows, cols), torch.randn(rows, 1).half()
        return torch.cat([scales.float().view(torch.uint8), blocks], 1), values * scales
    return ggml_blocks(format, rows, cols)


def _plain_blocks(levels, rows, cols, scale):
    bits = len(levels) // 2
    codes = torch.randint(len(levels), (rows, cols * bits // 128, 16, 8 // bits))
    scales = (scale * torch.randn(*codes.shape[:2], 1)).half()
    packed = (codes << torch.arange(0, 8, bits)).sum(-1).to(torch.uint8)
    blocks = torch.cat([scales.view(torch.uint8), packed], -1).flatten(1)
    return blocks, (levels[codes].flatten(2) * scales).flatten(1)
