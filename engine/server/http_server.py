"""Serves an app until a signal comes, and drains."""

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

SHUTTING_DOWN = "the server is shutting down; try again"
_KEEP_ALIVE_SECONDS = 75  # above clients' and proxies' own, or one may send on a connection as it is closed
_LAST_WORDS_SECONDS = 5  # after the drain, for the errors to reach their clients


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: Callable[[str], None], drain_seconds: float) -> None:
        super().__init__(config)
        self._stop, self._drain_seconds = stop, drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. Unlike uvicorn's, this does not end the process with the signal's status."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._stop, SHUTTING_DOWN)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._stop, SHUTTING_DOWN)
        await super().shutdown(sockets)


def run_app(app: ASGIApp, config: ServerConfig, listener: socket.socket, stop: Callable[[str], None]) -> None:
    """`stop` fails the requests that are still open when the drain ends."""
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        # The limits are tested on these. Ray brings uvloop and httptools, which uvicorn would otherwise take up.
        loop="asyncio",
        http="h11",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(config.drain_seconds) + _LAST_WORDS_SECONDS,
    )
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    gc.freeze()  # or each full collection, which stops every stream, would walk all that has been imported
    host, port = listener.getsockname()[:2]
    print(f"surefoot: serving at http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
    _Server(settings, stop, config.drain_seconds).run([listener])
