"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading

import huggingface_hub

COMMIT = "c" * 40


def entry(folder, name):
    return {"type": "file", "path": name, "size": (folder / name).stat().st_size, "oid": COMMIT}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the server's `folder` as us/model and, behind a gate, as us/gated."""

    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        self.server.requests.append(path)
        if self.server.is_silent:
            self.server.is_over.wait()
        elif "us/model" not in path and "us/gated" not in path:
            self.reply(404, code="RepoNotFound")
        elif path.endswith("/revision/nowhere"):
            self.reply(404, code="RevisionNotFound")
        elif path.startswith("/api/") and (status := next(self.server.api_faults, None)):
            self.reply(status)
        elif path.startswith("/api/"):
            paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
            files = [{"rfilename": str(name)} for name in paths]
            info = {"id": "us/model", "sha": COMMIT, "siblings": files}
            tree = [entry(folder, file["rfilename"]) for file in files]
            self.reply(200, json.dumps(tree if "/tree/" in path else info).encode())
        elif "gated" in path:
            self.reply(403, code="GatedRepo")
        elif not (file := folder / path.partition("/resolve/")[2].partition("/")[2]).is_file():
            self.reply(404, code="EntryNotFound")
        elif self.headers["Range"] and self.server.takes_ranges:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.reply(206, file.read_bytes()[first : last + 1])
        else:
            self.reply(200, file.read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(self.path.encode() + body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A client may want only the start.
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.api_faults = [], iter(())
    server.folder, server.takes_ranges = folder, True
    server.is_silent, server.is_over = False, threading.Event()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    # transformers makes its client at first use, which would keep this address for later tests.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.is_over.set()
        server.shutdown()
        server.server_close()
