"""Tiny models with a tokenizer, and servers for them on loopback."""

import dataclasses
import http.client
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import openai
import tokenizers
import torch
import transformers
from tiny_models import build_tiny

from torch_tiers.chat.template import ChatTemplate
from torch_tiers.cli import main
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.serving.guard import Access, Limits
from torch_tiers.serving.listener import listen, serve, url_of
from torch_tiers.serving.service import Service, vocabulary_of
from torch_tiers.serving.worker import Worker

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call them in <tool_call>.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def byte_tokenizer(template=TEMPLATE, special=()):
    """A token for each byte, so a character may take several."""
    names = ["<pad>", "<|im_start|>", "<|im_end|>", *special]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names + letters)}, [])
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(names)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="<|im_end|>", chat_template=template
    )


def save_tiny(folder, name="llama", **config):
    """Its weights are large enough that each token depends on all before it."""
    tokenizer = byte_tokenizer()
    model, _ = build_tiny(name, **{"vocab_size": len(tokenizer), "initializer_range": 0.2} | config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def generated(model, ids, count, **options):
    """What transformers writes for one prompt alone."""
    ids = torch.tensor([ids])
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids)} | options
    output = type(model).generate(model, ids, max_new_tokens=count, **options)
    return output[0, ids.shape[1] :].tolist()


@contextmanager
def serving(model, tokenizer, *, context=256, batch=4, queue=8, keys=(), body_s=60, **more):
    """Gives OpenAI's own client."""
    engine, stop = Engine.of(model), threading.Event()
    engine.keep_prefixes()
    worker = Worker(Scheduler(engine, batch), context)
    reading = ChatTemplate(tokenizer), vocabulary_of(tokenizer, engine.end_tokens)
    service = Service("tiny", worker, *reading, Sampling(temperature=0), random.Random(0), **more)
    limits = Limits.of(context=context, batch=batch, queue=queue)
    limits = dataclasses.replace(limits, body_s=body_s)
    with listen("127.0.0.1", 0) as listener:
        client = openai.OpenAI(base_url=url_of(listener), api_key=(*keys, "-")[0], max_retries=0)
        thread = threading.Thread(
            target=serve, args=(service, listener, limits, Access(keys), stop)
        )
        thread.start()
        try:
            with client:
                yield client
        finally:
            stop.set()
            thread.join()


def with_command(model, ask, *flags):
    """Runs `torch-tiers serve` in this process, until `ask` has done with OpenAI's client."""

    def run(url, stop):
        try:
            with openai.OpenAI(base_url=url, api_key="-", max_retries=0) as client:
                return ask(client)
        finally:
            stop.set()

    def serve_one(service, listener, limits, access, stop):
        asked.append(pool.submit(run, url_of(listener), stop))
        serve(service, listener, limits, access, stop)

    asked = []
    with ThreadPoolExecutor(1) as pool, mock.patch("torch_tiers.serving.listener.serve", serve_one):
        assert main(list(map(str, ["serve", model, "--port", 0, "--context", 64, *flags]))) == 0
    return asked[0].result()


def reply_of_command(model, chat, *flags):
    def ask(client):
        return client.chat.completions.create(model=str(model), messages=chat)

    return with_command(model, ask, *flags)


@contextmanager
def server_process(model, *flags, **options):
    """Gives a client, the process, and a dictionary that gets the server's last words."""
    command = [sys.executable, "-m", "torch_tiers", "serve", model, "--port", 0, "--json", *flags]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, **options) as process:
        try:
            url, summary = json.loads(process.stdout.readline())["url"], {}
            with openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=3600) as client:
                yield client, process, summary
        finally:
            process.terminate()
        summary |= json.loads(process.stdout.read())
    assert process.returncode == 0


def send(client, body, path="/v1/chat/completions", method="POST", **headers):
    """An open connection whose request has been sent."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=600)
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
    return closing(connection)


def exchange(*arguments, **options):
    with send(*arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def anthropic_client(client, **options):
    """For the same server as one of OpenAI's."""
    import anthropic

    url = f"http://127.0.0.1:{client.base_url.port}"
    return anthropic.Anthropic(base_url=url, max_retries=0, **{"api_key": "-"} | options)
