"""Asks Ray Serve for the replicas, and serves the API in front of them."""

import logging
import re
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from surefoot import errors
from surefoot.cgroups import num_usable_cores
from surefoot.engine.config import EngineConfig
from surefoot.engine.models.weights.names import absolute_name
from surefoot.engine.replicas.cluster import ray_connection
from surefoot.engine.replicas.metrics_aggregator import MetricsAggregator
from surefoot.engine.replicas.proxy import Proxy
from surefoot.engine.replicas.replica import Replica, ReplicaConfig
from surefoot.engine.server.config import PUBLIC_PATHS, ServerConfig
from surefoot.engine.server.http_server import run_app
from surefoot.engine.server.request_limits import RequestLimitsMiddleware
from surefoot.errors import GenerationError, OptionError, SurefootError, one_line

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_QUIET_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_HEALTH_CHECK_SECONDS = 2


def serve_replicas(
    model: str, engine_config: EngineConfig, defaults: Mapping[str, Any], config: ServerConfig, listener: socket.socket
) -> None:
    """Serves until a signal comes, as `server.launch.serve` does, but from `config.replicas` engines."""
    if ":" in engine_config.device:
        raise OptionError(
            f"Ray chooses each replica's GPUs, so device cannot be {engine_config.device!r}; give cuda or auto"
        )
    num_replicas = config.replicas or 1
    is_local = config.ray_address is None
    num_cpus = _cpus_per_replica(engine_config, num_replicas, is_local)
    replica_config = ReplicaConfig(
        # Paths are made absolute, as a replica may have another working directory.
        model=absolute_name(model),
        engine=_with_absolute_paths(engine_config).model_copy(update={"num_threads": num_cpus}),
        defaults=defaults,
        # The proxy checks the API key, so it never goes to the cluster.
        server=config.model_copy(update={"api_key": None, "served_model_name": config.served_model_name or model}),
        num_local_replicas=num_replicas if is_local else 0,
    )
    # Named by host and port, so that a restarted server takes over any replicas that a killed one left on a cluster.
    app_name = f"surefoot-{socket.gethostname()}-{listener.getsockname()[1]}"
    with ray_connection(config.ray_address, num_replicas * num_cpus):
        num_gpus = _gpus_per_replica(engine_config, num_replicas, is_local)
        serve.start(proxy_location="Disabled", logging_config=_QUIET_LOGGING)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            aggregator = ray.remote(num_cpus=0, max_restarts=-1)(MetricsAggregator).remote()
            handle = _deploy(app_name, replica_config, aggregator, num_replicas, num_cpus, num_gpus)
            capacity = num_replicas * engine_config.max_num_seqs + config.max_queued_requests
            proxy = Proxy(handle, aggregator, partial(_count_running_replicas, app_name), capacity)
            run_app(RequestLimitsMiddleware(proxy, config, PUBLIC_PATHS), config, listener, proxy.stop)
        finally:
            if not is_local:
                serve.delete(app_name)


def _with_absolute_paths(config: EngineConfig) -> EngineConfig:
    changes: dict[str, object] = {}
    if config.tokenizer is not None:
        changes["tokenizer"] = absolute_name(config.tokenizer)
    speculative = config.speculative_config
    if speculative is not None and speculative.model is not None:
        changes["speculative_config"] = speculative.model_copy(update={"model": absolute_name(speculative.model)})
    return config.model_copy(update=changes)


def _cpus_per_replica(config: EngineConfig, num_replicas: int, is_local: bool) -> int:
    """`num_threads` if it is set. Otherwise local replicas share the cores, and each rank gets at least one."""
    if config.num_threads:
        return config.num_threads
    if not is_local:
        return config.tensor_parallel_size
    return max(config.tensor_parallel_size, num_usable_cores() // num_replicas)


def _gpus_per_replica(config: EngineConfig, num_replicas: int, is_local: bool) -> int:
    """One for each rank, if the engine is to run on GPUs.

    Too few GPUs are an error only on a local cluster. A joined one may yet grow, so there a replica waits for them.
    """
    num_present = int(ray.cluster_resources().get("GPU", 0))
    may_use_gpus = config.device == "auto" and config.kernels in ("auto", "triton", "reference")
    uses_gpus = config.device == "cuda" or (may_use_gpus and num_present > 0)
    per_replica = config.tensor_parallel_size if uses_gpus else 0
    num_needed = num_replicas * per_replica
    if is_local and num_needed > num_present:
        raise OptionError(
            f"{num_replicas} replicas need {num_needed} GPUs and Ray finds {num_present}; lower --replicas"
        )
    return per_replica


def _deploy(
    app_name: str, config: ReplicaConfig, aggregator: Any, num_replicas: int, num_cpus: int, num_gpus: int
) -> DeploymentHandle[Any]:
    """Starts the replicas, each with these CPUs and GPUs, and waits until they have loaded."""
    routing: dict[str, Any] = {
        "request_router_class": _ROUTER,
        "request_router_kwargs": {"num_fallback_replicas": num_replicas},
    }
    deployment: Any = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": num_cpus, "num_gpus": num_gpus},
        # Further requests wait at the router, where they survive a replica's death.
        max_ongoing_requests=config.engine.max_num_seqs,
        request_router_config=RequestRouterConfig(**routing),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=1,
        logging_config=_QUIET_LOGGING,
    )
    try:
        return serve.run(deployment.bind(config, aggregator), name=app_name, route_prefix=None)
    except RuntimeError as error:
        messages = [str(error), *(status.message for status in _deployment_statuses(app_name))]
        raise _startup_error("\n".join(messages)) from error


def _startup_error(report: str) -> SurefootError:
    """Recovers the error of a replica's constructor from Ray's report, which has it as the text of a traceback."""
    surefoot_errors = re.findall(r"^surefoot\.errors\.(\w+): (.*)$", report, re.MULTILINE)
    if surefoot_errors:
        class_name, message = surefoot_errors[-1]
        error: SurefootError = getattr(errors, class_name)(message)
        return error
    last_line = report.strip().splitlines()[-1]
    return GenerationError(f"a replica did not start ({one_line(last_line)}); see Ray's logs")


def _count_running_replicas(app_name: str) -> int:
    return sum(
        count
        for status in _deployment_statuses(app_name)
        for state, count in status.replica_states.items()
        if state == "RUNNING"
    )


def _deployment_statuses(app_name: str) -> list[Any]:
    application = serve.status().applications.get(app_name)
    return list(application.deployments.values()) if application else []
