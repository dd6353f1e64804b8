"""Decides which web pages may use the server, and sends CORS headers to those of other sites that may.

A page can have its own name resolve to 127.0.0.1, which is DNS rebinding. The browser then lets it call the server,
but still names the page's site in `Host` and `Origin`. Programs send no `Origin`, and are never refused here.
"""

import contextlib
import logging
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.engine.server.config import ANY_HOST, ServerConfig, host_name
from surefoot.engine.server.errors import ApiError
from surefoot.errors import one_line


class OriginMiddleware:
    """Answers 403 to a request with an `Origin`, unless that is allowed, or it and `Host` name allowed hosts.

    This machine's own names are always allowed.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._allowed = {config.host.lower(), *config.allowed_hosts}
        self._allowed_origins = config.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope))
        app = self._app if error is None else error.response(scope)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is None or origin in self._allowed_origins:
            return None
        addresses = [headers.get("host", "")]
        if not _is_application(origin):
            addresses.append(origin)
        for address in addresses:
            name = host_name(address)
            if name not in self._allowed and not _is_local(name):
                message = (
                    f"a page at {one_line(origin, 255)!r} may not use this server; "
                    f"to allow it, start the server with {_flag_to_allow(address, origin, addresses[0])}"
                )
                return ApiError(403, message, code="host_not_allowed")
        return None


def with_origin_check(app: ASGIApp, config: ServerConfig, listening_address: str) -> ASGIApp:
    """Adds CORS headers if origins are listed, and the check if hosts are or if only loopback protects the server."""
    relies_on_loopback = config.api_key is None and ip_address(listening_address).is_loopback
    if config.allowed_origins:  # outside the check of the key, which a preflight request does not carry
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    if ANY_HOST in config.allowed_origins:
        if config.api_key is None:
            logging.getLogger("surefoot").warning("a page of any site can use the model; set --api-key")
        return app
    if ANY_HOST in config.allowed_hosts or not (relies_on_loopback or config.allowed_hosts):
        return app
    return OriginMiddleware(app, config)


def _flag_to_allow(refused: str, origin: str, host: str) -> str:
    """The flag that would admit a request whose `Host` or `Origin` is `refused`."""
    name = host_name(refused)
    if not name or refused == "null":
        return f"--allowed-hosts '{ANY_HOST}'"
    if refused == host:
        return f"--allowed-hosts {one_line(name, 255)}"
    return f"--allowed-origins {one_line(origin, 255)}"


def _is_application(origin: str) -> bool:
    """Whether the origin is a browser extension's or a desktop app's, which the user has installed."""
    with contextlib.suppress(ValueError):
        return urlsplit(origin).scheme not in ("http", "https", "")
    return False


def _is_local(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
