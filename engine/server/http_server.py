"""Runs an ASGI app on uvicorn until a signal comes, and then drains: lets open requests finish for a while."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.origins import with_origin_check

SHUTTING_DOWN = "the server is shutting down; try again"
_KEEP_ALIVE_SECONDS = 75  # above clients' and proxies' own, or one may send on a connection as it is closed
_ERROR_DELIVERY_SECONDS = 5  # after the drain, for the errors to reach their clients


class _DrainingServer(uvicorn.Server):
    """Calls `stop` when the drain's time is up, or at a second signal."""

    def __init__(self, config: uvicorn.Config, stop: Callable[[str], None], drain_seconds: float) -> None:
        super().__init__(config)
        self._stop = stop
        self._drain_seconds = drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts or ends the drain. Unlike uvicorn's handler, it does not give the process the signal's exit status."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._stop, SHUTTING_DOWN)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._stop, SHUTTING_DOWN)
        await super().shutdown(sockets)


def run_app(app: ASGIApp, config: ServerConfig, listener: socket.socket, stop: Callable[[str], None]) -> None:
    """Serves on `listener`. `stop` must fail the requests that are still open when the drain ends."""
    host, port = listener.getsockname()[:2]
    settings = uvicorn.Config(
        with_origin_check(app, config, host),
        log_config=None,
        access_log=False,
        lifespan="off",
        # The limits are tested on these. Ray brings uvloop and httptools, which uvicorn would otherwise take up.
        loop="asyncio",
        http="h11",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(config.drain_seconds) + _ERROR_DELIVERY_SECONDS,
    )
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    gc.freeze()  # or each full collection, which stops every stream, would walk all that has been imported
    url_host = f"[{host}]" if ":" in host else host
    print(f"surefoot: serving at http://{url_host}:{port}", file=sys.stderr, flush=True)
    _DrainingServer(settings, stop, config.drain_seconds).run([listener])
