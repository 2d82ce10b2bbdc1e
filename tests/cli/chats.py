"""What a chat should answer, from transformers' own template and `generate`."""

import transformers

import torch_tiers as tt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TELLING, ASKING = "My name is Zelda.", "What is my name?"


def answer_from_memory():
    """The 16 tokens of `int8` that answer ASKING after TELLING."""
    model = tt.from_pretrained(MODEL, format="int8", progress=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def answer(*texts):
        chat = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)
        return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    expected = answer(TELLING, answer(TELLING), ASKING)
    assert expected not in answer(ASKING)
    return expected
