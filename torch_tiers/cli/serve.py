"""`torch-tiers serve`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import signal
import socket

from torch_tiers._base.units import format_size
from torch_tiers.cli import loading, options
from torch_tiers.cli.messages import complain
from torch_tiers.cli.parser import API_KEY_VARIABLE
from torch_tiers.cli.terminal import deferred_interrupt
from torch_tiers.errors import TiersError


def run(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "transformers"))):
        raise TiersError('serve needs its extra. Run: pip install "torch-tiers[serve]"')
    api_key = _api_key(arguments)
    keywords = options.model_options(arguments)
    ram_bytes = loading.ram_budget_bytes(keywords)
    options.start_transformers(arguments)
    from torch_tiers.engine.engine import longest_context
    from torch_tiers.engine.sampling import Sampling
    from torch_tiers.serving.answers import Service
    from torch_tiers.serving.guard import Limits
    from torch_tiers.serving.listener import is_local, serve, url_of
    from torch_tiers.serving.worker import Worker

    with _listen(arguments) as listener:
        url, name = url_of(listener), arguments.name or arguments.model
        if api_key is None and not is_local(listener):
            complain("warning", f"Anyone who can reach {url} can use it. Set --api-key.")
        traits = options.traits_of(arguments)
        tokenizer = traits.tokenizer()
        keywords |= {"batch": arguments.batch, "context": arguments.context}
        loaded = loading.load(arguments, traits, keywords)
        if loaded.model.config.is_encoder_decoder:
            name = type(loaded.model).__name__
            raise TiersError(f"{name} is an encoder-decoder, which is not served.")
        context = min(arguments.context, longest_context(loaded.model) or arguments.context)
        service = Service(
            name,
            Worker(loaded.scheduler(arguments.batch), context),
            tokenizer,
            Sampling().updated(arguments),
            random.Random(arguments.seed),
            arguments.max_new_tokens,
            arguments.system,
        )
        limits = Limits.of(context=context, batch=arguments.batch, queue=arguments.queue)
        with deferred_interrupt(signal.SIGTERM) as stop:
            _say(
                f"Serving {name} at {url}, {arguments.batch} at a time in {context} tokens each. "
                "Ctrl-C stops.",
                {"url": url, "model": name, "batch": arguments.batch, "context": context},
                arguments,
            )
            serve(service, listener, limits, api_key, stop)
    peak_bytes = loaded.peak_bytes()
    _say(
        f"Stopped; peak memory {format_size(peak_bytes)} of {format_size(ram_bytes)}",
        {"peak_bytes": peak_bytes, "ram_budget_bytes": ram_bytes},
        arguments,
    )


def _api_key(arguments: argparse.Namespace) -> str | None:
    key = os.environ.get(API_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    # An empty one is more likely an unset variable of the shell than a wish for no key.
    if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
        source = API_KEY_VARIABLE if arguments.api_key is None else "--api-key"
        raise TiersError(f"{source} must be ASCII without spaces, and not empty.")
    return key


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
