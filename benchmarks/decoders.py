"""Decoding in each family of blocks, and in small models beside llama.cpp.

    python benchmarks/decoders.py [--rows families small] [--rounds 5] [--json]

The families have random weights in q4, 1,024 wide and 12 deep, and are compared in bytes of weights
a second with a Llama of that shape. The row `small` needs what llama.py needs.
"""

import argparse
import sys

import torch
import transformers
from harness import PROMPT_TOKENS, Row, decode, serve_side, show, take_turns, token_ids
from llama import SMALL, describe_peer, fastest, our_decode, peer_decode
from transformers.initialization import no_init_weights

import torch_tiers as tt
from torch_tiers.quant.parameters import stored_bytes

GPT2 = "openai-community/gpt2"
NEW_TOKENS, VOCAB = 64, 40_960
SHAPE = {
    **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128},
    **{"vocab_size": VOCAB, "tie_word_embeddings": True, "pad_token_id": 0},
    **{"bos_token_id": 1, "eos_token_id": 2},
}
# By model type: its own settings, and its target.
FAMILIES = {
    "gemma3_text": ({}, 0.85),
    "gemma4_text": ({"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 64}, 0.85),
    "phi3": ({}, 0.85),
    "glm4": ({}, 0.85),
    "olmo2": ({}, 0.85),
    "gpt2": ({}, 0.85),
    "qwen3_5_text": ({"linear_num_key_heads": 16, "linear_num_value_heads": 16}, 0.7),
}


def bytes_a_token(model):
    """A table that is only looked up in is not read."""
    layers = (part for part in model.modules() if not isinstance(part, torch.nn.Embedding))
    return sum(map(stored_bytes, {p for part in layers for p in part.parameters(recurse=False)}))


def family(model_type, settings):
    """Drawing every weight anew would take longer than the benchmark."""
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    with torch.inference_mode(False), torch.no_grad():
        with no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config)
        model.tie_weights()
        numbers = torch.randn(1 << 20) / 50
        for part in (part for p in model.parameters() for part in p.view(-1).split(len(numbers))):
            part.copy_(numbers[: len(part)])
        tt.optimize(tt.quantize(model, "q4"))
    while True:
        speed = decode(model, token_ids(PROMPT_TOKENS), NEW_TOKENS)
        yield {"rate": speed * bytes_a_token(model) / 1e9}


def families(rounds):
    kinds = {"llama": {}} | {name: settings for name, (settings, _) in FAMILIES.items()}
    sides = [(family, {"model_type": name, "settings": own}) for name, own in kinds.items()]
    llama, *others = take_turns(sides, rounds)
    return [
        Row(f"{name}, GB/s", ours["rate"], "llama", llama["rate"], target)
        for (name, (_, target)), ours in zip(FAMILIES.items(), others, strict=True)
    ]


def small(rounds):
    from llama_peer import gguf_file, kept_file

    from torch_tiers.integrations.huggingface.convert import convert

    print(describe_peer(), file=sys.stderr)
    # The peer's own writer knows only Llamas. llama.cpp still does the rounding.
    if not (path := kept_file(GPT2, "F16.gguf")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(GPT2, path, format="fp16", progress=False)
    rows = []
    for name, label, target in (GPT2, "GPT-2", 1.0), (SMALL, "135M", 1.2):
        sides = [
            (our_decode, {"name": name, "format": "q4", "past": PROMPT_TOKENS}),
            (peer_decode, {"path": str(gguf_file(name, "Q4_0")), "past": PROMPT_TOKENS}),
        ]
        ours, theirs = take_turns(sides, rounds)
        rows.append(
            Row(f"{label} q4 decode", ours["speed"], "llama.cpp Q4_0", fastest(theirs), target)
        )
    return rows


ROWS = {"families": families, "small": small}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    rounds = max(arguments.rounds, 1)
    show([row for name in arguments.rows for row in ROWS[name](rounds)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
