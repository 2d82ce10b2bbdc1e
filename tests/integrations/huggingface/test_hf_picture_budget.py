"""A real vision-language model, with a picture that its processor cuts into 13 tiles."""

import json

import pytest
from twins import run_python

import torch_tiers as tt

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"format": "q4", "context": 1024, "dtype": "float32"}


def test_a_budget_that_a_picture_would_break_is_refused_with_the_way_out():
    plan = tt.plan(NAME, ram="450MiB", **OPTIONS)
    assert not plan.fits
    assert "tiles" in plan.problem
    assert "pass an example" in plan.problem


@pytest.mark.slow
def test_the_budget_that_the_plan_accepts_for_a_picture_is_kept():
    script = f"""
        import json, transformers, torch_tiers as tt
        from forked_peaks import in_child
        from PIL import Image
        from torch_tiers.integrations.huggingface import loader

        processor = transformers.AutoProcessor.from_pretrained({NAME!r})
        content = [{{"type": "image"}}, {{"type": "text", "text": "What colour is this?"}}]
        turns = [{{"role": "user", "content": content}}]
        text = processor.apply_chat_template(turns, add_generation_prompt=True)
        picture = Image.new("RGB", (640, 480), "red")
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        options = {OPTIONS} | {{"example": inputs}}
        plan = in_child(lambda: {{"ram": tt.plan({NAME!r}, **options).least_ram_bytes}})

        def answer():
            model = tt.from_pretrained({NAME!r}, ram=plan["ram"], **options)
            tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]
            return {{"text": processor.decode(tokens), "reported": tt.report(model).peak_bytes}}

        print(json.dumps(plan | in_child(answer)))
    """
    result = json.loads(run_python(script, timeout=900))
    print(result)
    assert "red" in result["text"].lower()
    assert result["peak"] <= result["ram"] <= 1.3 * result["peak"] + (32 << 20)
    assert result["reported"] == pytest.approx(result["peak"], rel=0.1)
