"""The socket, and the thread that speaks HTTP on it."""

from __future__ import annotations

import ipaddress
import socket
import threading

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from torch_tiers.serving.app import make_app
from torch_tiers.serving.guard import Access, Guard, Limits
from torch_tiers.serving.service import Service

_SHUTDOWN_S = 2


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any that is free. Clients wait from now until `serve` answers them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    # Connections inherit it. asyncio would not set it, and a token would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(
    service: Service,
    listener: socket.socket,
    limits: Limits,
    access: Access,
    stop: threading.Event,
) -> None:
    """Until `stop` is set. The model runs on this thread, which torch's own threads are tied to."""
    app: ASGIApp = Guard(make_app(service), limits, access, is_local(listener))
    if access.origins:  # It is outside the guard, since a browser's first question has no key.
        app = CORSMiddleware(
            app, access.origins, ("GET", "POST"), ["*"], allow_private_network=True
        )
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_S,
    )
    server = uvicorn.Server(config)

    def speak() -> None:
        try:
            server.run([listener])
        finally:
            stop.set()

    thread = threading.Thread(target=speak, name="torch-tiers http", daemon=True)
    thread.start()
    try:
        service.worker.run(stop)
    finally:
        server.should_exit = True
        thread.join()
