"""Asks Ray Serve for the replicas, and serves the API in front of them."""

import logging
import os
import re
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from surefoot import errors
from surefoot.engine.config import EngineConfig
from surefoot.engine.replicas.cluster import connected
from surefoot.engine.replicas.metrics_aggregator import MetricsAggregator
from surefoot.engine.replicas.proxy import Proxy
from surefoot.engine.replicas.replica import Replica, ReplicaConfig
from surefoot.engine.server.config import OPEN_PATHS, ServerConfig
from surefoot.engine.server.http_server import run_app
from surefoot.engine.server.request_limits import RequestLimitsMiddleware
from surefoot.errors import GenerationError, OptionError, SurefootError, one_line

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_HEALTH_SECONDS = 2


def serve_replicas(
    model: str, engine: EngineConfig, defaults: Mapping[str, Any], config: ServerConfig, listener: socket.socket
) -> None:
    count, is_local = config.replicas or 1, config.ray_address is None
    if ":" in engine.device:
        raise OptionError(f"Ray chooses each replica's GPUs, so device cannot be {engine.device!r}; give cuda or auto")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = engine.num_threads or max(engine.tensor_parallel_size, cores // count if is_local else 1)
    # The key stays here, and a folder is named so that another working directory finds it.
    own = config.model_copy(update={"api_key": None, "served_model_name": config.served_model_name or model})
    source = str(Path(model).resolve()) if model and Path(model).is_dir() else model
    order = ReplicaConfig(source, engine.model_copy(update={"num_threads": threads}), defaults, own, count * is_local)
    # A server that is started again takes over any replicas that a killed one has left on a cluster.
    name = f"surefoot-{socket.gethostname()}-{listener.getsockname()[1]}"
    with connected(config.ray_address, count * threads):
        gpus = _gpus_each(engine, count, is_local)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            aggregator = ray.remote(num_cpus=0, max_restarts=-1)(MetricsAggregator).remote()
            handle = _deploy(name, order, aggregator, count, threads, gpus)
            capacity = count * order.engine.max_num_seqs + config.max_queued_requests
            front = Proxy(handle, aggregator, partial(_running_replicas, name), capacity)
            run_app(RequestLimitsMiddleware(front, config, OPEN_PATHS), config, listener, front.stop)
        finally:
            if not is_local:
                serve.delete(name)


def _gpus_each(engine: EngineConfig, count: int, is_local: bool) -> int:
    """A given cluster may yet grow, so there a replica waits for its GPUs."""
    present = int(ray.cluster_resources().get("GPU", 0))
    suits_gpus = engine.device == "auto" and engine.kernels in ("auto", "triton", "reference")
    each = engine.tensor_parallel_size if engine.device == "cuda" or (suits_gpus and present) else 0
    if is_local and count * each > present:
        raise OptionError(f"{count} replicas need {count * each} GPUs and Ray finds {present}; lower --replicas")
    return each


def _deploy(
    name: str, order: ReplicaConfig, aggregator: Any, count: int, cpus: int, gpus: int
) -> DeploymentHandle[Any]:
    routing: dict[str, Any] = {
        "request_router_class": _ROUTER,
        "request_router_kwargs": {"num_fallback_replicas": count},
    }
    deployment: Any = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        # The rest wait at the router, where they outlive a replica.
        max_ongoing_requests=order.engine.max_num_seqs,
        request_router_config=RequestRouterConfig(**routing),
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=1,
        logging_config=_QUIET,
    )
    try:
        return serve.run(deployment.bind(order, aggregator), name=name, route_prefix=None)
    except RuntimeError as error:
        raise _cause("\n".join([str(error), *(each.message for each in _deployments(name))])) from error


def _cause(report: str) -> SurefootError:
    """Ray gives a constructor's failure as the text of a traceback."""
    if ours := re.findall(r"^surefoot\.errors\.(\w+): (.*)$", report, re.MULTILINE):
        error: SurefootError = getattr(errors, ours[-1][0])(ours[-1][1])
        return error
    return GenerationError(f"a replica did not start ({one_line(report.strip().splitlines()[-1])}); see Ray's logs")


def _running_replicas(name: str) -> int:
    states = (state for each in _deployments(name) for state in each.replica_states.items())
    return sum(count for state, count in states if state == "RUNNING")


def _deployments(name: str) -> list[Any]:
    application = serve.status().applications.get(name)
    return list(application.deployments.values()) if application else []
