"""One replica: the whole single server, less its socket."""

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


class ReplicaConfig(NamedTuple):
    model: str
    engine: EngineConfig
    defaults: Mapping[str, Any]
    server: ServerConfig
    local_replicas: int  # 0 on a given cluster


class Replica:
    def __init__(self, order: ReplicaConfig, aggregator: Any) -> None:
        self._board = aggregator
        if order.local_replicas:
            keep_replica_on_loopback()
        with collector_paused():
            # Imported here, as the front and Ray's controller need this class but not torch.
            from surefoot.engine.core.engine_thread import EngineThread
            from surefoot.engine.server.app import make_app
            from surefoot.engine.server.launch import warm_up
            from surefoot.engine.startup.build import start_engine

            start = partial(start_engine, order.model, order.engine, neighbours=max(1, order.local_replicas))
            self._background = EngineThread(start, order.server.stream_interval_seconds)
            warm_up(self._background, order.defaults)
            self._app = make_app(self._background, str(order.server.served_model_name), order.defaults, order.server)
            self._name = serve.get_replica_context().replica_id.unique_id
            gc.freeze()

    def __del__(self) -> None:
        """Serve calls this before it ends a replica. The other ranks' end would otherwise be reported as a death."""
        if hasattr(self, "_background"):
            self._background.close("the replica is shutting down")

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises. Its calls also set the pace of the metrics."""
        if self._background.stopped is not None:
            raise RuntimeError(str(self._background.stopped))
        await asyncio.to_thread(self._post_metrics)

    def _post_metrics(self) -> None:
        self._board.post.remote(self._name, list(self._background.stats_logger.registry.collect()))  # type: ignore[attr-defined]

    async def exchange(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Message]:
        """Yields the response's ASGI messages. Cancelling it is a client's hanging up."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(scope, inbox.get, outbox.put))
        answering.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (message := await outbox.get()) is not None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (REPLICA_HEADER, self._name.encode())]
                yield message
            answering.result()
        finally:
            answering.cancel()
