"""Which web pages may use the server."""

import asyncio

import pytest
from fastapi import Response

from surefoot import OptionError
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.origins import with_origin_check
from tests.helpers.serving import CHAT, HELLO

FOREIGN = {"Host": "pages.example:8000", "Origin": "http://pages.example:8000"}


def status_of(headers, address="127.0.0.1", **options):
    """Calls the check directly, as if the server listened on this address."""
    app = with_origin_check(Response(), ServerConfig(**options), address)
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": raw_headers}
    sent = asyncio.Queue()
    asyncio.run(app(scope, None, sent.put))
    return sent.get_nowait()["status"]


def test_a_foreign_page_is_refused_and_a_program_is_served(server, monkeypatch):
    body = HELLO | {"max_tokens": 1}
    monkeypatch.setitem(server.headers, "Host", FOREIGN["Host"])
    assert server.call(CHAT, body)[0] == 200
    monkeypatch.setitem(server.headers, "Origin", FOREIGN["Origin"])
    status, message = server.refusal(CHAT, body)
    assert status == 403
    assert message.endswith("--allowed-hosts pages.example")
    monkeypatch.delitem(server.headers, "Host")
    assert server.refusal(CHAT, body)[1].endswith("--allowed-origins http://pages.example:8000")


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", "http://localhost:8000", 200),
        ("127.0.0.1:8000", "http://localhost:3000", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("App.localhost", "https://app.localhost", 200),
        ("localhost:8000", "chrome-extension://abc", 200),
        ("localhost:8000", "https://pages.example", 403),
        ("localhost:8000", "null", 403),
        ("pages.example", "null", 403),
        ("pages.example", "http://localhost", 403),
        ("localhost.pages.example", "http://localhost.pages.example", 403),
        ("127.0.0.1.pages.example", "http://127.0.0.1.pages.example", 403),
        ("[", "http://[", 403),
    ],
)
def test_only_local_pages_are_served_by_default(host, origin, status):
    assert status_of({"Host": host, "Origin": origin}) == status


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"allowed_hosts": ["pages.example"]}, 200),
        ({"allowed_hosts": ["https://Pages.example:8443/"]}, 200),
        ({"allowed_hosts": ["*"]}, 200),
        ({"allowed_hosts": ["other.example"]}, 403),
        ({"api_key": "sesame"}, 200),
        ({"api_key": "sesame", "allowed_hosts": ["other.example"]}, 403),
        ({"allowed_origins": ["http://pages.example:8000"]}, 200),
        ({"allowed_origins": ["https://pages.example:8000"]}, 403),
        ({"allowed_origins": ["*"]}, 200),
        ({"address": "0.0.0.0"}, 200),
        ({"address": "::1"}, 403),
    ],
)
def test_the_options_decide_on_a_foreign_page(options, status):
    assert status_of(FOREIGN, **options) == status


@pytest.mark.parametrize("host", ["", "*.example", '["a"]', "a,b"])
def test_an_allowed_host_that_could_never_match_is_refused(host):
    with pytest.raises(OptionError, match="allowed_hosts"):
        ServerConfig(allowed_hosts=[host])


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        (["HTTPS://App.example:443/", "http://[::1]:3000"], ["https://app.example", "http://[::1]:3000"]),
        (['["*", "tauri://localhost"]'], ["*", "tauri://localhost"]),
    ],
)
def test_allowed_origins_are_spelt_as_browsers_send_them(given, origins):
    assert ServerConfig(allowed_origins=given).allowed_origins == origins


@pytest.mark.parametrize("origin", ["", "null", "app.example", "https://*.example", "https://app.example/chat", "[1"])
def test_an_allowed_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(OptionError, match="allowed_origins"):
        ServerConfig(allowed_origins=[origin])
