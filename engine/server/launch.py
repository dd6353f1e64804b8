"""Loads the model and serves it from this process."""

import logging
import os
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.server.app import make_app
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.constraints import with_any_object
from surefoot.engine.server.exit_deadline import kill_after_signal
from surefoot.engine.server.http_server import SHUTTING_DOWN, run_app
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.startup.build import start_engine
from surefoot.sampling.params import SamplingParams
from surefoot.structured.compile.worker import kill_workers
from surefoot.structured.constraint import MAX_COMPILE_SECONDS, Constraint, has_kind

_ENGINE_CLOSE_SECONDS = 10
_EXIT_SECONDS = 20  # after the drain: for errors to reach their clients, the engine to close, and Python to exit


def serve(
    model: str, engine_config: EngineConfig, defaults: Mapping[str, Any], config: ServerConfig, listener: socket.socket
) -> None:
    """Serves until a signal comes. `defaults` are sampling options, for requests that leave them out."""
    engine_thread = EngineThread(partial(start_engine, model, engine_config), config.stream_interval_seconds)
    try:
        warm_up(engine_thread.engine, defaults)
        model_name = config.served_model_name or model
        app = make_app(engine_thread, Metrics(engine_thread.engine, model_name), model_name, defaults, config)
        kill_after_signal(config.drain_seconds, _EXIT_SECONDS)
        run_app(app, config, listener, engine_thread.stop)
    finally:
        has_closed = engine_thread.close(SHUTTING_DOWN, _ENGINE_CLOSE_SECONDS)
        if not has_closed:
            logging.getLogger("surefoot").error("the engine is stuck in a step; exiting without it")
            kill_workers()
            os._exit(1)  # an ordinary exit would wait for any pool of threads that the step is stuck in


def warm_up(engine: Engine, defaults: Mapping[str, Any]) -> None:
    """Starts the grammar compiler, and raises if the defaults would make every request fail."""
    engine.processor.compiler.submit(Constraint(json_object=True).job, MAX_COMPILE_SECONDS).result()
    structured_outputs = defaults.get("structured_outputs")
    if structured_outputs is not None and not has_kind(structured_outputs):
        defaults = {**defaults, "structured_outputs": with_any_object(structured_outputs)}
    trial = engine.processor.process(EncodedPrompt(None, [0]), SamplingParams(**defaults))
    if trial.grammar is not None:
        trial.grammar.result()
