"""Loads the model, serves it until a signal comes, and drains."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Mapping
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from surefoot.engine.background import Background
from surefoot.engine.config import EngineConfig
from surefoot.engine.prompts import Encoded
from surefoot.engine.server.app import make_app
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.startup import start_engine
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import MAX_COMPILE_SECONDS, Constraint

_KEEP_ALIVE_SECONDS = 75  # above clients' and proxies' own, or one may send on a connection as it is closed
_LAST_WORDS_SECONDS = 5  # after the drain, for the errors to reach their clients
_SHUTTING_DOWN = "the server is shutting down; try again"


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, background: Background, drain_seconds: float) -> None:
        super().__init__(config)
        self._background, self._drain_seconds = background, drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. Unlike uvicorn's, this does not end the process with the signal's status."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._background.stop, _SHUTTING_DOWN)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._background.stop, _SHUTTING_DOWN)
        await super().shutdown(sockets)


def serve(
    model: str, engine: EngineConfig, defaults: Mapping[str, Any], config: ServerConfig, listener: socket.socket
) -> None:
    background = Background(partial(start_engine, model, engine), config.stream_interval_seconds)
    try:
        _warm_up(background, defaults)
        settings = uvicorn.Config(
            make_app(background, config.served_model_name or model, defaults, config),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(config.drain_seconds) + _LAST_WORDS_SECONDS,
        )
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        gc.freeze()  # or each full collection, which stops every stream, would walk all that has been imported
        host, port = listener.getsockname()[:2]
        print(f"surefoot: serving at http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
        _Server(settings, background, config.drain_seconds).run([listener])
    finally:
        background.close(_SHUTTING_DOWN)


def _warm_up(background: Background, defaults: Mapping[str, Any]) -> None:
    """Starts the grammar compiler, and refuses now the defaults that would fail every request."""
    intake = background.engine.intake
    intake.compiler.submit(Constraint(json_object=True).job, MAX_COMPILE_SECONDS).result()
    if grammar := intake.arrival(Encoded(None, [0]), SamplingParams(**defaults)).grammar:
        grammar.result()
