"""A model hub on loopback that serves one folder, and can be made to fail."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers.utils import hub as transformers_hub

NAME = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.state
        _, is_file, rest = self.path.partition("/resolve/")
        filename = unquote(rest.partition("/")[2])
        hub.asked.append(filename)
        body = b""
        headers = {}
        if hub.lists_files and "/tree/" in self.path and "*" not in hub.failing:
            status = 200
            names = [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*") if path.is_file()]
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]).encode()
        elif hub.gguf and "expand=gguf" in self.path:
            status = 200
            body = json.dumps({"id": NAME, "gguf": hub.gguf}).encode()
        elif hub.is_gated and is_file:
            status = 401
            headers = {"X-Error-Code": "GatedRepo"}
        elif not is_file or filename in hub.failing or "*" in hub.failing:  # only GGUF needs a listing
            status = 503
        elif (hub.folder / filename).is_file():
            status = 200
            body = (hub.folder / filename).read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        else:
            status = 404
            headers = {} if hub.is_mirror else {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(monkeypatch, folder, cache):
    """Points the hub's client at the mock. Files in `failing` get a 503, and a mirror's 404 has none of the headers."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.state = SimpleNamespace(folder=Path(folder), failing=set(), asked=[], is_mirror=False, lists_files=False)
    server.state.is_gated = False
    server.state.gguf = None  # what the hub has read from one of the GGUF files
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(transformers_hub.hf_api(), "endpoint", url)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**{**vars(_http.time), "sleep": lambda _: None}))  # retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.state
    finally:
        server.shutdown()
        server.server_close()
