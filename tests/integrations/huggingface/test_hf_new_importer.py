import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_tiers as tt
from torch_tiers.checkpoints import importers
from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor


def read_scaled(files, quantization):
    def scaled(stored):
        def rows(start, stop):
            return stored.rows(start, stop) * quantization["scale"]

        return LazyTensor.from_rows(stored.shape, stored.dtype, rows)

    return {name.removesuffix(".codes"): scaled(x) for name, x in read_tensors(files).items()}


def test_a_new_kind_of_checkpoint_takes_one_row_in_the_table(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    original = transformers.LlamaForCausalLM(config)
    original.save_pretrained(tmp_path)
    weights, settings = tmp_path / "model.safetensors", tmp_path / "config.json"
    save_file({f"{name}.codes": x / 4 for name, x in load_file(weights).items()}, weights)
    mark = {"quantization_config": {"quant_method": "scaled", "scale": 4}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | mark))
    with pytest.raises(tt.FormatError, match="already quantized, by scaled"):
        tt.from_pretrained(tmp_path)

    row = importers.Importer("scaled", lambda q: q["quant_method"] == "scaled", read_scaled)
    monkeypatch.setattr(importers, "IMPORTERS", [*importers.IMPORTERS, row])
    model = tt.materialize(tt.from_pretrained(tmp_path))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
