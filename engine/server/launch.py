"""Loads the model and serves it."""

import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.server.app import make_app
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.http_server import SHUTTING_DOWN, run_app
from surefoot.engine.startup.build import start_engine
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import MAX_COMPILE_SECONDS, Constraint


def serve(
    model: str, engine: EngineConfig, defaults: Mapping[str, Any], config: ServerConfig, listener: socket.socket
) -> None:
    engine_thread = EngineThread(partial(start_engine, model, engine), config.stream_interval_seconds)
    try:
        warm_up(engine_thread, defaults)
        app = make_app(engine_thread, config.served_model_name or model, defaults, config)
        run_app(app, config, listener, engine_thread.stop)
    finally:
        engine_thread.close(SHUTTING_DOWN)


def warm_up(engine_thread: EngineThread, defaults: Mapping[str, Any]) -> None:
    """Starts the grammar compiler, and refuses now the defaults that would fail every request."""
    processor = engine_thread.engine.processor
    processor.compiler.submit(Constraint(json_object=True).job, MAX_COMPILE_SECONDS).result()
    if grammar := processor.process(EncodedPrompt(None, [0]), SamplingParams(**defaults)).grammar:
        grammar.result()
