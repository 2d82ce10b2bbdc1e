"""Runs llama.cpp's converter on folders, in a process of its own since it has its own `gguf`.

    python their_converter.py LLAMA_CPP_SOURCE FOLDER...

Each folder gets `theirs.gguf`, and `joined.gguf` with all joined that the converter can join.
"""

import json
import sys
import traceback
from pathlib import Path


def as_published(folder):
    """The converter knows configs as their makers spell them, not as transformers saves them."""
    config = json.loads((path := folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        older = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [older.get(kind, kind) for kind in config["layer_types"]]
    if config["model_type"] == "nemotron_h":
        signs = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(map(signs.get, config.pop("layers_block_type")))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            for name in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                del config[name]
    if "num_nextn_predict_layers" in config:
        config["num_nextn_predict_layers"] = 0
    path.write_text(json.dumps(config))
    return config


def convert(folder):
    import conversion
    import gguf

    config = as_published(folder)
    kind = conversion.get_model_class(config["architectures"][0])
    is_sentencepiece = json.loads((folder / "tokenizer.json").read_text())["model"]["byte_fallback"]
    # It knows only published tokenizers, by a hash, and some by their special tokens.
    kind.get_vocab_base_pre = lambda *_: "smollm"
    if not config["model_type"].startswith("gemma4"):
        kind.set_vocab = kind._set_vocab_llama_hf if is_sentencepiece else kind._set_vocab_gpt2
    for name, joins in (("theirs", False), ("joined", True)):
        options = {"fuse_qkv": joins, "fuse_gate_up_exps": joins, "eager": True}
        kind(folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf", **options).write()


if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:0] = str(source), str(source / "gguf-py")
    for each in folders:
        try:
            convert(each)
        # The test of that folder fails with this, and the others go on.
        except Exception:
            (each / "failure.txt").write_text(traceback.format_exc())
