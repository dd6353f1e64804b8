"""The HTTP client and the table layout that the benchmarks share."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from surefoot import GenerationError
from surefoot.bench.common.http_client import HttpClient, parse_stream
from surefoot.bench.common.tables import text_table


class EchoHandler(BaseHTTPRequestHandler):
    """Redirects /moved, and otherwise answers with the request's target and its key."""

    def do_GET(self):
        self.send_response({"/moved": 302, "/absent": 404}.get(self.path, 200))
        self.send_header("Location", "/new")
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Authorization']}".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_error_status_is_returned_with_its_body(url):
    assert HttpClient(url, use_proxies=False).call("/absent") == (404, "/absent None")


def test_a_redirect_is_followed_without_the_key(url):
    client = HttpClient(url, use_proxies=False)
    client.headers["Authorization"] = "key"
    assert client.call("/new") == (200, "/new key")
    assert client.call("/moved") == (200, "/new None")


def test_the_environments_proxy_is_used_unless_turned_off(url, monkeypatch):
    monkeypatch.setenv("http_proxy", url)  # the server is its own proxy, and a proxy is sent the whole URL
    monkeypatch.setenv("no_proxy", "")
    assert HttpClient(url).call("/new") == (200, f"{url}/new None")
    assert HttpClient(url, use_proxies=False).call("/new") == (200, "/new None")


def test_a_whole_stream_must_end_with_done():
    stream = 'data: {"text": "a\u2028b"}\n\n'
    assert parse_stream(stream + "data: [DONE]\n\n") == [{"text": "a\u2028b"}]
    with pytest.raises(GenerationError, match="broke off"):
        parse_stream(stream)


def test_columns_line_up_by_display_width_and_cells_stay_text():
    assert text_table([["猫猫", "1"], ["e\u0301", "22"], ["[b]\n", "3"]]) == [
        "猫猫    1",
        "e\u0301      22",
        "[b]\\n   3",
    ]
