"""Keeps other sites' pages from using a server that only this machine can reach.

A page can have its own name resolve to 127.0.0.1, which is DNS rebinding. The browser then lets it call the server,
but still names the page's site in `Host` and `Origin`. Programs send no `Origin`, and are never refused here.
"""

import contextlib
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from surefoot.engine.server.config import ANY_HOST, ServerConfig, host_name
from surefoot.engine.server.errors import ApiError
from surefoot.errors import one_line


class OriginMiddleware:
    """Answers 403 to a request with an `Origin`, unless that and `Host` name this machine or an allowed host."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._allowed = {config.host.lower(), *config.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope))
        app = self._app if error is None else error.response()
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is None:
            return None
        addresses = [headers.get("host", "")]
        if not _is_application(origin):
            addresses.append(origin)
        for address in addresses:
            name = host_name(address)
            if name not in self._allowed and not _is_local(name):
                flag_value = one_line(name, 255) if name and address != "null" else f"'{ANY_HOST}'"
                message = (
                    f"a page at {one_line(origin, 255)!r} may not use this server; "
                    f"to allow it, start the server with --allowed-hosts {flag_value}"
                )
                return ApiError(403, message, code="host_not_allowed")
        return None


def with_origin_check(app: ASGIApp, config: ServerConfig, listening_address: str) -> ASGIApp:
    """Adds the check if hosts are listed, or if all that protects the server is that it listens on loopback."""
    relies_on_loopback = config.api_key is None and ip_address(listening_address).is_loopback
    if ANY_HOST in config.allowed_hosts or not (relies_on_loopback or config.allowed_hosts):
        return app
    return OriginMiddleware(app, config)


def _is_application(origin: str) -> bool:
    """Whether the origin is a browser extension's or a desktop app's, which the user has installed."""
    with contextlib.suppress(ValueError):
        return urlsplit(origin).scheme not in ("http", "https", "")
    return False


def _is_local(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
