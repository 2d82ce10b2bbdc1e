"""The engine's module runner on a GPU: shared steps, and prefixes that give way."""

import pytest
import torch
import transformers
from tiny_models import build_tiny

import torch_tiers as tt


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("is_tight", [False, True])
def test_generate_batch_and_a_second_turn_give_transformers_tokens(rig, name, is_tight, tmp_path):
    sizes = {"num_key_value_heads": 2, "head_dim": 128, "initializer_range": 0.2}
    build_tiny(name, **sizes)[0].save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    options = {"format": None, "context": 400, "batch": 3}
    gpu = tt.plan(tmp_path, gpu="1GiB", **options).least_gpu_bytes if is_tight else "1GiB"
    model = tt.from_pretrained(tmp_path, gpu=gpu, prompt_cache=True, **options)
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 100, (n,), generator=generator).tolist() for n in (9, 80, 300)]
    for _ in range(2):
        results = model.generate_batch(prompts, max_new_tokens=5, eos_token_id=[0]).values()
        for prompt, result in zip(prompts, results, strict=True):
            expected = plain.generate(torch.tensor([prompt]), max_new_tokens=5, eos_token_id=0)
            assert prompt + result.generated_tokens == expected[0].tolist()
        prompts = [[*each.prompt_ids, *each.generated_tokens, 7] for each in results]
    assert tt.report(model).notes["engine"]["reused_tokens"] >= 389
