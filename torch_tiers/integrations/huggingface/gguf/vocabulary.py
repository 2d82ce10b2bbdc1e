"""The tokenizer in a GGUF file, built so that it gives the ids that llama.cpp gives."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.errors import FormatError
from torch_tiers.storage.failures import damaged, quoted

SPACE = "\u2581"
"""How SentencePiece spells a space."""
SPECIAL_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
SPECIAL_TOKENS |= {"padding": "pad_token"}
STRIPPING_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
"""No key says that special tokens swallow the spaces after them: llama.cpp goes by this name."""
NEVER_STRIPPING = "<unk>", "<s>", "<|endoftext|>"
TEMPLATE_NAME = r"[A-Za-z0-9_-]{1,64}"
"""A saved tokenizer has a file for each of its chat templates, under this name."""
METASPACE = "domyn-small"
"""llama.cpp's name for BPE over characters, with spaces spelled as SentencePiece does."""

# The patterns are those of each family's published tokenizer.
_ENDING, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _or_spaces(*choices: str) -> str:
    return "|".join([*choices, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_LLAMA_3 = _or_spaces(_ENDING, _LEAD + r"\p{L}+", _DIGITS, _SIGNS)
_QWEN_2 = _or_spaces(_ENDING, _LEAD + r"\p{L}+", _DIGIT, _SIGNS)
_QWEN_3_5 = _or_spaces(_ENDING, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _or_spaces(*_CASED, _DIGIT, _SIGNS_AND_SLASHES)
_GPT_4O = _or_spaces(*(f"{word}{_ENDING}?" for word in _CASED), _DIGITS, _SIGNS_AND_SLASHES)
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    # Letters that have a case, but for Georgian's small ones and the mathematical alphabets.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _or_spaces(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)
# As llama.cpp has it, which does not cut a word where a capital follows a small letter.
_KIMI = _or_spaces(r"\p{Han}+", _LEAD + r"[\p{L}&&\P{Han}]+" + f"{_ENDING}?", _DIGITS, _SIGNS)
_WHOLE = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
_LONGEST_MERGED = 256


@dataclass(frozen=True)
class Splitting:
    """How byte-level BPE cuts a text before it merges. A file gives only a name for this."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    """Whether a piece that is a token skips the merges."""
    starts_with_bos: bool = False
    """Unless a key says otherwise."""

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


def splittings() -> dict[str, Splitting]:
    """By `tokenizer.ggml.pre`. Of names that mean the same, the first is the best known."""
    groups = {
        "gpt-2 phi-2 olmo mpt granite-docling": Splitting((_WORDS,)),
        "smollm starcoder refact command-r": Splitting((r"\p{N}", _WORDS)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": Splitting((_LLAMA_3,), True, True),
        "glm4 glm5": Splitting((_LLAMA_3,), True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA_3,)),
        "tekken pixtral": Splitting((_TEKKEN,), True, True),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_QWEN_2,)),
        "qwen35": Splitting((_QWEN_3_5,)),
        "gpt-4o llama4 minimax-m2": Splitting((_GPT_4O,)),
        "inkling2": Splitting((_GPT_4O,), True),
        "deepseek-v3": Splitting(_DEEPSEEK_V3),
        "deepseek-llm": Splitting(_DEEPSEEK_V2),
        "kimi-k2": Splitting((_KIMI,)),
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _WORDS, r"\p{N}+", "[0-9]{3}")),
    }
    return {name: splitting for names, splitting in groups.items() for name in names.split()}


def read_tokenizer(metadata: Metadata, vocab_size: int | None = None) -> Any:
    """None without a vocabulary. Chat templates stay text, for transformers' sandbox to render.

    Tokens past `vocab_size`, which the model has no row for, are left out.
    """
    keys = metadata.under("tokenizer.ggml")
    if "tokens" not in keys:
        return None
    if (kind := keys.text("model", "none")) not in ("gpt2", "llama", "gemma4"):
        raise FormatError(
            f"{metadata.path} has a tokenizer of the kind {quoted(kind)}, and torch_tiers reads "
            "only gpt2, llama and gemma4. Use the tokenizer of the model that it was made from."
        )
    tokens = list(itertools.islice(keys.texts("tokens"), vocab_size))
    types = keys.numbers("token_type", len(tokens), [TokenType.NORMAL] * len(tokens))
    vocab = {token: index for index, token in enumerate(tokens)}
    if len(vocab) < len(tokens):
        raise damaged(metadata.path, "its vocabulary has a token twice")
    if kind == "gemma4" or (kind == "gpt2" and keys.text("pre", "") in (METASPACE, "gemma4")):
        backend, starts_with_bos = _metaspace(keys, vocab), kind == "gemma4"
    elif kind == "gpt2":
        backend, starts_with_bos = _byte_level(keys, vocab)
    else:
        backend, starts_with_bos = _sentencepiece(keys, vocab, types), True
    name = metadata.text("general.name", "")
    whole = zip(tokens, types, strict=True)
    backend.add_tokens([_added(text, type, name) for text, type in whole if type in _WHOLE])
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {role: _token_id(keys, role, usual.get(role, -1)) for role in SPECIAL_TOKENS}
    special = {role: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)}
    wanted = {"bos": starts_with_bos, "eos": False}
    ends = [x for x in wanted if keys.flag(f"add_{x}_token", wanted[x]) and x in special]
    backend.post_processor = _adding({role: (special[role], ids[role]) for role in ends})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(metadata),
        **{SPECIAL_TOKENS[role]: text for role, text in special.items()},
    )


def _token_id(keys: Metadata, role: str, default: int = -1) -> int:
    return int(keys.count(f"{role}_token_id", default, least=-1, most=2**32))


def _byte_level(keys: Metadata, vocab: dict[str, int]) -> tuple[Any, bool]:
    if (splitting := splittings().get(name := keys.text("pre", "default"))) is None:
        raise FormatError(
            f"{keys.path} splits text in the way of {quoted(name)}, which torch_tiers does not "
            "know. Use the tokenizer of the model that it was made from."
        )
    model = tokenizers.models.BPE(
        vocab, _merges(keys, vocab), ignore_merges=splitting.takes_whole_words
    )
    backend = tokenizers.Tokenizer(model)
    if keys.flag("normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return backend, splitting.starts_with_bos


def _merges(keys: Metadata, vocab: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in keys.texts("merges"))
    return _of_tokens(pairs, vocab)


def _of_tokens(pairs: Iterable[tuple[str, str]], vocab: dict[str, int]) -> list[tuple[str, str]]:
    """A merge that names no token could never give one. The rest share the vocabulary's strings."""
    tokens = list(vocab)
    known = ((a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab)
    return [(tokens[vocab[a]], tokens[vocab[b]]) for a, b in known]


def _metaspace(keys: Metadata, vocab: dict[str, int]) -> Any:
    if (scheme := keys.text("metaspace.prepend_scheme", "never")) not in ("first", "never"):
        raise keys.wrong("metaspace.prepend_scheme", "first or never")
    # llama.cpp merges nothing across the edge of a run of line breaks.
    merges = [(a, b) for a, b in _merges(keys, vocab) if "\n" not in a + b or {*a, *b} == {"\n"}]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = _spaces_decoder(has_prefix=scheme == "first")
    return backend


def _spaces_decoder(has_prefix: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)


def _sentencepiece(keys: Metadata, vocab: dict[str, int], types: list[int]) -> Any:
    """SentencePiece joins the two neighbours that make the token of the highest score."""
    scores = keys.numbers("scores", len(vocab), [0.0] * len(vocab))
    made = (
        t for t, i in vocab.items() if types[i] == TokenType.NORMAL and len(t) <= _LONGEST_MERGED
    )
    best_first = sorted(made, key=lambda token: -scores[vocab[token]])
    cuts = ((t[:cut], t[cut:]) for t in best_first for cut in range(len(t) - 1, 0, -1))
    merges = _of_tokens(cuts, vocab)
    unknown = next((text for text, i in vocab.items() if types[i] == TokenType.UNKNOWN), None)
    model = tokenizers.models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    spelling: list[Any] = [normalizers.Replace(" ", SPACE)]
    if has_prefix := keys.flag("add_space_prefix", True):
        spelling.append(normalizers.Prepend(SPACE))
    backend.normalizer = normalizers.Sequence(spelling)
    backend.decoder = _spaces_decoder(has_prefix)
    return backend


def _added(text: str, type: int, model_name: str) -> AddedToken:
    strips = STRIPPING_NAME.search(model_name) is not None and text not in NEVER_STRIPPING
    return AddedToken(text, normalized=False, special=type != TokenType.USER_DEFINED, rstrip=strips)


def _adding(ends: dict[str, tuple[str, int]]) -> Any:
    first, last = (["bos"] * ("bos" in ends), ["eos"] * ("eos" in ends))
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[{"id": k, "tokens": [text], "ids": [i]} for k, (text, i) in ends.items()],
    )


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    keys = metadata.under("tokenizer.chat_template")
    named = {name: keys.text(name) for name in keys if re.fullmatch(TEMPLATE_NAME, name)}
    default: str | None = metadata.text("tokenizer.chat_template", None)
    return named | ({"default": default} if default else {}) if named else default
