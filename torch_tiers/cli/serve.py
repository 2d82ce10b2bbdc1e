"""`torch-tiers serve`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import re
import signal
import socket
from typing import TYPE_CHECKING, Any

from torch_tiers import hardware
from torch_tiers._base.units import MiB
from torch_tiers.cli import loading, options
from torch_tiers.cli.messages import complain
from torch_tiers.cli.parser import API_KEY_VARIABLE
from torch_tiers.cli.terminal import deferred_interrupt
from torch_tiers.errors import TiersError

if TYPE_CHECKING:  # They import transformers, which is set up first.
    from torch_tiers.serving.guard import Limits
    from torch_tiers.serving.service import Service

# What a request may have besides a prompt's text. Base64 makes 11 MiB of the largest picture.
_TEXTS_BYTES, _PICTURES_BYTES = 2 * MiB, 11 * MiB


def run(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "transformers"))):
        raise TiersError('serve needs its extra. Run: pip install "torch-tiers[serve]"')
    keys, origins = _api_keys(arguments), [*map(_origin, arguments.cors)]
    keywords = options.model_options(arguments)
    loading.ram_budget_bytes(keywords)  # A bad size is refused before the imports.
    options.start_transformers(arguments)
    from torch_tiers.serving.guard import Access
    from torch_tiers.serving.listener import is_local, serve, url_of

    with _listen(arguments) as listener:
        url = url_of(listener)
        if not keys and not is_local(listener):
            complain("warning", f"Anyone who can reach {url} can use it. Set --api-key.")
        loaded, service = _load(arguments, keywords | {"batch": arguments.batch})
        name, context, memory = service.name, service.worker.context, loaded.memory()
        with deferred_interrupt(signal.SIGTERM) as stop:
            _say(
                f"Serving {name} at {url}, {arguments.batch} at a time in {context} tokens each; "
                f"{memory}. Ctrl-C stops.",
                {"url": url, "model": name, "batch": arguments.batch, "context": context}
                | vars(memory),
                arguments,
            )
            serve(service, listener, _limits(arguments, service), Access(keys, origins), stop)
    memory = loaded.memory()
    _say(f"Stopped; {memory}", vars(memory), arguments)


def _load(
    arguments: argparse.Namespace, keywords: dict[str, Any]
) -> tuple[loading.Loaded, Service]:
    from torch_tiers.cli.encoders import plan_encoders
    from torch_tiers.serving.service import Service, vocabulary_of
    from torch_tiers.serving.worker import Worker

    traits = options.traits_of(arguments)
    template = loading.chat_template(traits)
    # Like the tokenizers, this is no part of a model's budget.
    vocabulary = vocabulary_of(template.tokenizer, traits.end_tokens)
    ram_bytes = loading.ram_budget_bytes(keywords)
    planned, keywords = plan_encoders(arguments, keywords, ram_bytes)
    context = loading.context_of(arguments, keywords)
    # They go first, so that a budget of "what is free" is what they leave.
    before_bytes = hardware.restart_peak()
    encoders = {role: each.load(arguments) for role, each in planned.items()}
    taken_bytes = hardware.restart_peak() - before_bytes
    loaded = loading.load(arguments, traits, keywords | {"context": context})
    loaded = loading.Loaded(loaded.model, loaded.before_bytes - taken_bytes, ram_bytes)
    if loaded.model.config.is_encoder_decoder:
        name = type(loaded.model).__name__
        raise TiersError(f"{name} is an encoder-decoder, which is not served.")
    service = Service(
        arguments.name or arguments.model,
        Worker(loaded.scheduler(arguments.batch), context),
        template,
        vocabulary,
        loaded.sampling(arguments),
        random.Random(arguments.seed),
        arguments.max_new_tokens,
        arguments.system,
        arguments.reasoning_effort,
        **encoders,
    )
    return loaded, service


def _limits(arguments: argparse.Namespace, service: Service) -> Limits:
    from torch_tiers.serving.guard import Limits

    extra_bytes = _TEXTS_BYTES if service.embedder or service.reranker else 0
    return Limits.of(
        context=service.worker.context,
        batch=arguments.batch,
        queue=arguments.queue,
        extra_bytes=_PICTURES_BYTES if service.template.takes_pictures else extra_bytes,
    )


def _api_keys(arguments: argparse.Namespace) -> list[str]:
    keys, source = arguments.api_key, "--api-key"
    if not keys and API_KEY_VARIABLE in os.environ:
        keys, source = os.environ[API_KEY_VARIABLE].split() or [""], API_KEY_VARIABLE
    # An empty one is more likely an unset variable of the shell than a wish for no key.
    if not all(key and all("!" <= letter <= "~" for letter in key) for key in keys or ()):
        raise TiersError(f"{source} must be ASCII without spaces, and not empty.")
    return keys or []


def _origin(given: str) -> str:
    """As a browser sends it, since the two are compared letter by letter."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/*?#@\s]+)/?", given.lower())
    if found is None:
        raise TiersError(
            f"--cors {given} is no origin. Give a scheme and one host, such as "
            "https://chat.example.org, and repeat the flag for each."
        )
    usual_port = {"http": ":80", "https": ":443"}.get(found[1], "")
    return f"{found[1]}://{found[2].removesuffix(usual_port)}"


def _listen(arguments: argparse.Namespace) -> socket.socket:
    from torch_tiers.serving.listener import listen

    if not arguments.host:
        raise TiersError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        return listen(arguments.host, arguments.port)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise TiersError(
            f"Cannot listen on port {arguments.port} of {arguments.host}: {error}. "
            "Choose another --port or --host."
        ) from error


def _say(line: str, fields: dict[str, object], arguments: argparse.Namespace) -> None:
    if arguments.json or not arguments.quiet:
        print(json.dumps(fields) if arguments.json else line, flush=True)
