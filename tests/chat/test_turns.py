"""Conversations on tiny models: an agent's second turn, pictures, and what `run` does unasked."""

import io
import json
from unittest import mock

import pytest
import torch
import transformers
from answers_read import QUESTION, TOOLS, assistant, chatml, template_of
from PIL import Image
from servers import byte_tokenizer, generated, save_tiny
from tiny_models import build_tiny

import torch_tiers as tt
from torch_tiers.chat import pictures
from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.reply import Reply
from torch_tiers.chat.template import Chat, ChatTemplate
from torch_tiers.cli import main
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler


def answered(model, prompt, count, fails=False):
    """The sequence, and its new tokens."""
    engine, events = Engine.of(model), []
    engine.keep_prefixes()
    scheduler, reply = Scheduler(engine, 1), Reply(engine, prompt, count, events.append)
    sequence = prompt.sequence(count, engine.sampler(prompt.tokens, Sampling()), reply)
    with torch.inference_mode(), scheduler.working():
        scheduler.waiting.append(sequence)
        while scheduler.waiting or scheduler.running:
            scheduler.advance()
    assert (events[-1].error is not None) == fails
    return sequence, reply.tokens


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2"])
def test_an_agents_second_turn_computes_only_what_is_new_though_the_thought_is_dropped(
    name, tmp_path
):
    folder = save_tiny(tmp_path, name, max_position_embeddings=8192)
    model = tt.from_pretrained(folder, format="int8", context=8192)
    template = template_of(chatml("{# <tool_call> #}{{ m.content }}", opening="<think>"))
    first = template.prompt(Chat([QUESTION], TOOLS * 4))
    assert len(first.tokens) > 4000 and first.thinking == "open"
    answered(model, first, 12)
    turns = [QUESTION, assistant([("get-time", {})]), {"role": "tool", "content": "Noon"}]
    second = template.prompt(Chat(turns, TOOLS * 4))
    sequence, tokens = answered(model, second, 4)
    assert sequence.reused >= len(first.tokens) - len("<think>") - 1
    assert tokens == generated(tt.from_pretrained(folder, format="int8"), second.tokens, 4)


def picture_file(colour, size=(40, 30), kind="PNG", mode="RGB"):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_pictures_reach_the_model_as_in_transformers_and_share_no_cache(tmp_path):
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    source = chatml(parts).replace("{{ m.content }}", parts)
    tokenizer = byte_tokenizer(None, ["<image>"])
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    how = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sizes), tokenizer, 8, chat_template=source, **how
    )
    config = build_tiny("llava")[0].config
    config.vision_config.image_size, config.vision_config.patch_size = 32, 8
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    config.text_config.vocab_size, config.text_config.initializer_range = len(tokenizer), 0.2
    torch.manual_seed(0)
    (plain := transformers.LlavaForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    model, answers = tt.from_pretrained(tmp_path, format="fp32"), set()
    template = ChatTemplate(tokenizer, processor=processor)
    for colour in "white", "blue":
        data = picture_file(colour)
        prompt = template.prompt(Chat([{"role": "user", "content": [data, "What?"]}]))
        content = [
            {"type": "image", "image": Image.open(io.BytesIO(data))},
            {"type": "text", "text": "What?"},
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}], return_tensors="pt", **options
        )
        assert prompt.tokens == inputs["input_ids"][0].tolist()
        sequence, tokens = answered(model, prompt, 6)
        assert tokens == generated(plain, prompt.tokens, 6, pixel_values=inputs["pixel_values"])
        assert sequence.reused == 0
        answers.add(tuple(tokens))
    assert len(answers) == 2
    forged = template.prompt(Chat([{"role": "user", "content": [data, "<image>"]}]))
    assert forged.tokens.count(config.image_token_id) == prompt.tokens.count(config.image_token_id)
    processor.patch_size = 16  # The model now fails, which must not end the scheduler's work.
    answered(
        model, template.prompt(Chat([{"role": "user", "content": [data, "?"]}])), 1, fails=True
    )
    with pytest.raises(ChatError, match="9 pictures"):
        template.prompt(Chat([{"role": "user", "content": [data] * 9}]))
    with pytest.raises(ChatError, match="takes no pictures"):
        template_of(source).prompt(Chat([{"role": "user", "content": [data]}]))


def test_a_picture_past_a_limit_or_damaged_is_refused():
    for data, words in (
        (bytes(pictures.MOST_BYTES + 1), "more than 8.00 MiB"),
        (picture_file(0, (4097, 4096), mode="1"), "4097 by 4096"),
        (picture_file(0, (510, 10)), "50 times"),
        (picture_file(0, kind="BMP"), "no PNG"),
        (picture_file("red")[:60], "damaged"),
    ):
        with pytest.raises(ChatError, match=words):
            pictures.opened(data)
    assert pictures.opened(picture_file(0, mode="RGBA")).getpixel((0, 0)) == (255, 255, 255)


def test_pictures_share_the_limit_on_pixels(monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PIXELS", 2400)
    processor = mock.Mock(chat_template="", return_value={"input_ids": torch.tensor([[1]])})
    for count, size in (2, (40, 30)), (8, (20, 15)):
        pictures.Pictures(processor).prompt("", files := [picture_file("red")] * count)
        assert [each.size for each in processor.call_args.kwargs["images"][0]] == [size] * count
        assert pictures.work_bytes(files) == 4 * 2400


def run(capsys, folder, *flags):
    assert main(["run", str(folder), "--format", "fp32", "--json", "-p", "Hi", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_run_samples_as_the_models_config_says_until_the_models_own_limit(tmp_path, capsys):
    folder = save_tiny(tmp_path, max_position_embeddings=400)
    settings = {"do_sample": True, "temperature": 0.8, "suppress_tokens": [2], "eos_token_id": 2}
    transformers.GenerationConfig(**settings).save_pretrained(folder)
    model, tokenizer = tt.from_pretrained(folder, format="fp32"), tt.load_tokenizer(folder)
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for flags, is_random in ([], True), (["--temperature", "0"], False):
        answer = run(capsys, folder, *flags)
        assert (answer["tokens"], answer["stopped_by"]) == (400 - len(ids), "context")
        torch.manual_seed(0)
        start = tokenizer.decode(
            generated(model, ids, 12, do_sample=is_random), skip_special_tokens=True
        )
        assert answer["text"].startswith(start.rstrip("\ufffd"))


def test_run_keeps_a_thought_apart_and_obeys_a_schema(tmp_path, capsys):
    folder = save_tiny(tmp_path)
    byte_tokenizer(chatml("{{ m.content }}", opening="<think>")).save_pretrained(folder)
    answer = run(capsys, folder, "--max-new-tokens", "8")
    assert answer["reasoning_content"] and not answer["text"]
    (schema := tmp_path / "schema.json").write_text('{"enum": [{"wet": true}, {"wet": false}]}')
    answer = run(capsys, folder, "--json-schema", str(schema), "--reasoning-effort", "none")
    assert list(json.loads(answer["text"])) == ["wet"] and not answer["reasoning_content"]


def test_auto_gives_up_no_bits_for_a_cache_that_is_seldom_full():
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"ram": "512MiB", "context": 8192}
    plan = tt.plan(name, batch=2, **options)
    assert plan.kv_cache_bytes > 256 * 2**20 and plan.format == "int8"
