"""Pretrained models against their float selves. They are downloaded on first use.

The photograph is matplotlib's sample of Grace Hopper. The speech was made with espeak-ng.
"""

import threading
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from matplotlib import cbook
from PIL import Image
from twins import relative_error

import torch_tiers as tt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_DISK = {"policy": tt.OffloadToDisk(0), "context": 64}


def text(sentence, **more):
    return lambda name: {
        **transformers.AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt"),
        **more,
    }


def photograph(name):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = np.array(Image.open(file).resize((224, 224)))
    return {"pixel_values": torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1}


def speech(name):
    with wave.open(str(Path(__file__).parents[2] / "samples" / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    transcribe_english = torch.tensor([[50258, 50259, 50359, 50363]])
    features = extractor(samples, sampling_rate=16000, return_tensors="pt")
    return {**features, "decoder_input_ids": transcribe_english}


# By name: how to make the input, and the position whose prediction matters.
MODELS = {
    "distilbert/distilgpt2": (text("The president of the United"), -1),
    "google-t5/t5-small": (
        text(
            "translate English to German: The house is small.",
            decoder_input_ids=torch.tensor([[0, 644]]),
        ),
        -1,
    ),
    "google-bert/bert-base-uncased": (text("The capital of France is [MASK]."), 6),
    "google/vit-base-patch16-224": (photograph, slice(None)),
    "microsoft/resnet-50": (photograph, slice(None)),
    "openai/whisper-tiny": (speech, -1),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
@pytest.mark.slow
def test_a_real_model_matches_its_float_self(name):
    make_inputs, position = MODELS[name]
    inputs = make_inputs(name)
    offloaded = tt.from_pretrained(name, format=None, **ON_DISK)
    plain = type(offloaded).from_pretrained(name)
    expected = plain(**inputs).logits
    assert relative_error(offloaded(**inputs).logits, expected) < 1e-5
    for model in (tt.from_pretrained(name, format="int8", **ON_DISK), tt.quantize(plain, "int8")):
        actual, report = model(**inputs).logits, tt.report(model)
        assert F.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) >= 0.99
        assert actual[0, position].argmax() == expected[0, position].argmax()
        assert report.weight_bytes < 0.3 * report.original_bytes
        assert set(report.fallbacks) <= {"convolution", "add"}


def test_pipelines_work():
    name = "google-bert/bert-base-uncased"
    fill = transformers.pipeline("fill-mask", tt.from_pretrained(name, format="q4"), tokenizer=name)
    assert fill("The capital of France is [MASK].")[0]["token_str"] == "paris"
    model = tt.from_pretrained(SMOL, format="int8", **ON_DISK)
    write = transformers.pipeline("text-generation", model, tokenizer=SMOL)
    (answer,) = write("The capital of France is the city of", max_new_tokens=3, do_sample=False)
    assert "Paris" in answer["generated_text"]


def test_an_encoder_decoder_generates():
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    ids = tt.from_pretrained(name, format="int8").generate(**inputs, max_new_tokens=9, num_beams=2)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "Das Haus ist klein."


def test_streamed_generation_has_the_bits_of_resident_and_feeds_a_streamer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = ["The capital of France is the city of", "Two plus"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 5, "do_sample": False}
    resident = tt.from_pretrained(SMOL, format="q4")
    streamed = tt.from_pretrained(SMOL, format="q4", ram="112MiB", context=32, batch=2)
    first, second = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        for model in (resident, streamed)
    )
    assert all(map(torch.equal, first.logits, second.logits))
    assert tt.report(resident).bytes_read == 0 < tt.report(streamed).bytes_read
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    options |= {"input_ids": inputs.input_ids[:1], "streamer": streamer}
    threading.Thread(target=streamed.generate, kwargs=options).start()
    text = "".join(streamer)
    assert "Paris" in text and text == tokenizer.decode(first.sequences[0, -5:])
