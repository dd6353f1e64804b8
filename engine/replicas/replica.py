"""One replica: a whole server, which gets its requests from Ray rather than from a socket."""

import asyncio
import gc
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ray import serve
from starlette.types import Message

from surefoot.engine.config import EngineConfig
from surefoot.engine.replicas.cluster import keep_replica_on_loopback
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.startup.gc_pause import collector_paused

REPLICA_HEADER = b"x-surefoot-replica"
_ENGINE_CLOSE_SECONDS = 10


class ReplicaConfig(NamedTuple):
    """What each replica is started with."""

    model: str
    engine: EngineConfig
    defaults: Mapping[str, Any]  # sampling options, for requests that leave them out
    server: ServerConfig
    num_local_replicas: int  # that share this machine; 0 on a cluster that was joined


class Replica:
    """The class that Ray Serve deploys. `aggregator` is a handle to the `MetricsAggregator` actor."""

    def __init__(self, config: ReplicaConfig, aggregator: Any) -> None:
        self._aggregator = aggregator
        self._max_step_seconds = config.server.max_step_seconds
        if config.num_local_replicas:
            keep_replica_on_loopback()
        with collector_paused():
            # Imported here, as the proxy and Ray's controller need this class but not torch.
            from surefoot.engine.core.engine_thread import EngineThread
            from surefoot.engine.server.app import make_app
            from surefoot.engine.server.launch import warm_up
            from surefoot.engine.server.metrics import Metrics
            from surefoot.engine.startup.build import start_engine

            start = partial(
                start_engine, config.model, config.engine, engines_on_host=max(1, config.num_local_replicas)
            )
            self._engine_thread = EngineThread(start, config.server.stream_interval_seconds)
            warm_up(self._engine_thread.engine, config.defaults)
            model_name = str(config.server.served_model_name)
            self._metrics = Metrics(self._engine_thread.engine, model_name)
            self._app = make_app(self._engine_thread, self._metrics, model_name, config.defaults, config.server)
            self._replica_id = serve.get_replica_context().replica_id.unique_id
            gc.freeze()

    def __del__(self) -> None:
        """Closes the engine, or its other ranks' exit would be logged as a crash. Serve calls this on shutdown."""
        if hasattr(self, "_engine_thread"):
            self._engine_thread.close("the replica is shutting down", _ENGINE_CLOSE_SECONDS)

    async def check_health(self) -> None:
        """Raises if the engine has stopped or is stuck, so that Ray replaces the replica. It also reports metrics."""
        self._engine_thread.check_health(self._max_step_seconds)
        await asyncio.to_thread(self._report_metrics)

    def _report_metrics(self) -> None:
        self._aggregator.report.remote(self._replica_id, list(self._metrics.registry.collect()))

    async def handle_http(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Message]:
        """Runs one HTTP request and yields its response's ASGI messages. Cancelling it aborts the request."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()  # None follows the last message
        inbox.put_nowait({"type": "http.request", "body": body})
        responding = asyncio.ensure_future(self._app(scope, inbox.get, outbox.put))
        responding.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (message := await outbox.get()) is not None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (REPLICA_HEADER, self._replica_id.encode())]
                yield message
            responding.result()
        finally:
            responding.cancel()
