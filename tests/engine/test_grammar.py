"""Constrained output in the engine."""

import pytest
import tokenizers
import torch
import transformers
from servers import byte_tokenizer, save_tiny

import torch_tiers as tt
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.grammar.rules import Rules
from torch_tiers.engine.grammar.schema import GrammarError, check_schema
from torch_tiers.engine.grammar.vocabulary import Vocabulary
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.engine.speculation.speculation import Speculation

KEYS = "whether_it_will_rain_tomorrow", "how_sure_the_forecast_is"
SCHEMA = {"type": "object", "properties": {key: {"type": "boolean"} for key in KEYS}}
SCHEMA |= {"required": list(KEYS), "additionalProperties": False}


class UntilEnd:
    def add(self, token):
        return token == 2

    def end(self, error):
        assert error is None


def test_forced_tokens_save_passes_and_change_no_answer(tmp_path):
    model = tt.from_pretrained(save_tiny(tmp_path), format="int8", dtype=torch.float32)
    rules, engine = Rules(Vocabulary(byte_tokenizer(), [2])), Engine.of(model)
    grammar = rules.compile(rules.json(SCHEMA))

    def answer(speculation):
        seeded, before = torch.Generator().manual_seed(1), engine.note["passes"]
        sampler = engine.sampler([5, 6], Sampling(temperature=1.5), seeded, grammar=grammar)
        scheduler = Scheduler(engine, 1, speculation)
        scheduler.waiting.append(sequence := Sequence([5, 6], 300, sampler, UntilEnd()))
        with scheduler.working():
            while not sequence.is_over:
                scheduler.advance()
        return sequence.tokens, engine.note["passes"] - before

    (plain, passes), (drafted, fewer) = answer(None), answer(Speculation.of(engine))
    assert drafted == plain and plain[-1] == 2 and fewer < passes * 0.6
    # A forced token is lost only below another drafter's wrong guess, or at the end of a tree.
    assert engine.note["drafters"]["grammar"]["accepted"] > 0.9 * sum(map(len, KEYS))


def test_sentencepiece_is_forced_without_its_leading_space():
    names = ["</s>", "\u2581", "\u2581ab", "ab", "a", "b", *(f"<0x{n:02X}>" for n in range(256))]
    vocab, merges = {name: n for n, name in enumerate(names)}, [("a", "b"), ("\u2581", "ab")]
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    own.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    own.decoder = steps.Sequence([steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="</s>")
    forced = Rules(Vocabulary(tokenizer, [0])).compile('"ab abé"').state().forced()
    assert tokenizer.convert_ids_to_tokens(forced) == ["ab", "\u2581ab", "<0xC3>", "<0xA9>"]


def test_a_schema_that_would_take_long_to_compile_is_refused_unseen():
    choice = {"anyOf": [{"minLength": n} for n in range(4)]}
    chain = {f"d{n}": choice | {"$ref": f"#/$defs/d{n + 1}"} for n in range(6)}
    for schema, words in (
        ({"multipleOf": 999983}, "multipleOf"),
        ({"allOf": [{"multipleOf": 0.997}, {"multipleOf": 991}]}, "multipleOf"),
        ({"allOf": [{"properties": {"a": choice}}] * 6}, "1024 ways"),
        ({"$defs": chain, "$ref": "#/$defs/d0"}, "1024 ways"),
    ):
        with pytest.raises(GrammarError, match=words):
            check_schema(schema)
    check_schema({"properties": {str(n): choice for n in range(99)}, "items": {"$ref": "#"}})
