"""Tokens become the text that their tokenizer gives for all of them, a character at a time."""

import pytest
import transformers
from servers import byte_tokenizer
from tokenizers import Tokenizer, decoders, models

from torch_tiers.chat.detokenizer import Detokenizer


def with_byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def pieces(tokenizer, tokens, after=()):
    text = Detokenizer(tokenizer, after)
    return [piece for piece in [*map(text.add, tokens), text.rest()] if piece]


@pytest.mark.parametrize("make", [byte_tokenizer, with_byte_fallback, transformers.ByT5Tokenizer])
def test_a_character_of_several_tokens_comes_whole(make):
    tokens = (tokenizer := make()).encode("é東🙂!", add_special_tokens=False)
    assert pieces(tokenizer, tokens) == [*"é東🙂!"]
    assert pieces(tokenizer, tokens[2:], after=tokens[:2]) == [*"東🙂!"]


def test_the_space_after_a_prompt_is_kept():
    assert pieces(with_byte_fallback(), [256], after=[256]) == [" a"]


def test_stray_bytes_spoil_nothing_else():
    tokenizer = with_byte_fallback()
    assert "".join(pieces(tokenizer, [*"é".encode(), 0xC3, 256, 256, 0xC3])) == "é\ufffd a a\ufffd"
    assert "".join(pieces(tokenizer, [256, 256], after=[256, 0xC3])).count("a") == 2
