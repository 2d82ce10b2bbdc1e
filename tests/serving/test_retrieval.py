"""Embeddings and reranking, beside a language model."""

import json

import openai
import pytest
import torch
import transformers
from servers import byte_tokenizer, exchange, save_tiny, server_process, with_command

from torch_tiers.cli import main

TEXTS = ["Bees make honey.", "The train is late again, and it rains.", "Où est la gare?"]
QUERY = "What do bees make?"


def save_encoder(folder, kind, modules=(), pooling=None):
    tokenizer = byte_tokenizer(None)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 64, "num_labels": 1}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    kind(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if modules:
        listed = [{"path": f"1_{name}", "type": f"models.{name}"} for name in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def save_encoders(folder):
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    return (
        save_encoder(
            folder / "embedder", transformers.BertModel, ["Pooling", "Normalize"], pooling
        ),
        save_encoder(folder / "reranker", transformers.BertForSequenceClassification),
    )


@torch.no_grad()
def test_the_command_pools_and_ranks_as_the_models_files_say(tmp_path):
    embedder, reranker = save_encoders(tmp_path)
    tokenizer, name = byte_tokenizer(None), str(embedder)

    def ask(client):
        packed = client.embeddings.create(model=name, input=TEXTS)
        short = client.embeddings.create(
            model=name, input=TEXTS[0], dimensions=8, encoding_format="float"
        )
        for wrong, words in (["a", "b" * 65], "input.1: .* 64 tokens"), ([[5, 6]], "send text"):
            with pytest.raises(openai.BadRequestError, match=words):
                client.embeddings.create(model=name, input=wrong)
        documents = [*TEXTS[1:], {"text": "long " * 1000}]
        ranked = exchange(client, {"query": QUERY, "documents": documents}, "/v1/rerank")[1]
        return packed, short.data[0].embedding, ranked["results"], client.models.list().data

    flags = ["--embedding", embedder, "--reranker", reranker, "--format", "none"]
    packed, short, ranked, cards = with_command(save_tiny(tmp_path / "llm"), ask, *flags)
    plain = transformers.BertModel.from_pretrained(embedder)
    for text, found in zip(TEXTS, packed.data, strict=True):
        states = plain(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        vector = torch.cat([states[0], states.mean(0)])
        torch.testing.assert_close(torch.tensor(found.embedding), vector / vector.norm())
    start = torch.tensor(packed.data[0].embedding[:8])
    torch.testing.assert_close(torch.tensor(short), start / start.norm())
    assert packed.usage.prompt_tokens == sum(map(len, tokenizer(TEXTS)["input_ids"]))
    plain = transformers.BertForSequenceClassification.from_pretrained(reranker)
    options = {"return_tensors": "pt", "truncation": True, "max_length": 64}
    scores = [
        float(plain(**tokenizer(QUERY, text, **options)).logits.sigmoid())
        for text in (*TEXTS[1:], "long " * 1000)
    ]
    assert [x["relevance_score"] for x in ranked] == pytest.approx(sorted(scores)[::-1], abs=1e-5)
    assert [scores[x["index"]] for x in ranked] == sorted(scores)[::-1] and len(cards) == 3


def test_a_model_that_would_give_other_values_is_refused(tmp_path, capsys):
    kind, llm = transformers.BertModel, save_tiny(tmp_path / "llm")
    dense = save_encoder(tmp_path / "dense", kind, ["Pooling", "Dense"], {"pooling_mode": "cls"})
    bare = save_encoder(tmp_path / "bare", kind)
    for flags, words in (
        (["--embedding", dense], "has the module Dense"),
        (["--embedding", bare], "does not say how it pools"),
        (["--reranker", bare], "is no reranker"),
        (["--embedding", save_encoders(tmp_path)[0], "--ram", "45MiB"], "Raise --ram"),
    ):
        assert main(list(map(str, ["serve", llm, "--port", 0, *flags]))) == 1
        assert words in capsys.readouterr().err


@pytest.mark.slow
def test_real_models_give_the_values_of_sentence_transformers_within_one_budget():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder, reranker = (
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    )
    texts = [*TEXTS, "", "Honey is sweet. " * 50]
    documents = [*texts, "Bees dance to tell of flowers. " * 200]
    flags = ["--embedding", embedder, "--reranker", reranker, "--format", "q4", "--ram", "256MiB"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with server_process(name, *flags, "--context", 512, "--batch", 2) as (client, _, summary):
        chat = client.completions.create(model=name, prompt="1, 2, 3,", max_tokens=64, stream=True)
        found = client.embeddings.create(model=embedder, input=texts).data
        ranked = exchange(client, {"query": QUERY, "documents": documents}, "/v1/rerank")[1]
        assert list(chat)[-1].choices[0].finish_reason
    vectors = torch.tensor([each.embedding for each in found])
    expected = SentenceTransformer(embedder, device="cpu").encode(texts, convert_to_tensor=True)
    cosines = (vectors * expected).sum(1)
    scores = CrossEncoder(reranker, device="cpu").predict([(QUERY, text) for text in documents])
    errors = [abs(each["relevance_score"] - scores[each["index"]]) for each in ranked["results"]]
    print("Least cosine, largest error of a logit:", cosines.min(), max(errors), scores, summary)
    # int8 rounds weights and activations to 1 part in 254 of a block. The logits span about 20.
    assert cosines.min() > 0.998 and max(errors) < 0.2 and ranked["results"][0]["index"] == 0
    assert summary["peak_bytes"] <= summary["ram_budget_bytes"]
