"""`surefoot serve`: checks the options, opens the port, and starts one engine or several replicas."""

import argparse
import importlib.util
import logging
import os
import socket
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

from surefoot.engine.cli.flags import (
    add_flags,
    add_model_argument,
    add_option_flags,
    build_options,
    merge_options,
    parse_options,
)
from surefoot.engine.replicas.cluster import prepare_environment
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import OptionError, one_line

PER_REQUEST_OPTIONS = ("n", "logprobs", "prompt_logprobs", "prediction")


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, required=False)  # a config file may name it
    add_flags(parser, "server options", ServerConfig.model_fields)
    add_option_flags(parser, without=PER_REQUEST_OPTIONS)
    parser.epilog = "Sampling options are the defaults for requests that leave them out."


def run(args: argparse.Namespace) -> None:
    api_key = os.environ.get("SUREFOOT_API_KEY")
    defaults = {} if api_key is None else {"api_key": api_key}
    options = merge_options(args, defaults, extra_names=["model", *ServerConfig.model_fields])
    model = required_model(options)
    refuse_per_request_options(options)
    config = ServerConfig(**parse_options(options, ServerConfig.model_fields))
    engine_config, params = build_options(options)
    if config.ray_address and not config.replicas:
        raise OptionError("ray_address is where replicas run; give --replicas too")
    if config.replicas and importlib.util.find_spec("ray") is None:
        raise OptionError("--replicas needs Ray; install Surefoot with its extra, as in `pip install '.[ray]'`")
    with _listen(config) as listener:  # first, so that a port in use is reported without waiting for the model
        if config.api_key is None and not ip_address(listener.getsockname()[0]).is_loopback:
            logging.getLogger("surefoot").warning("anyone who can reach this port can use the model; set --api-key")

        with collector_paused():
            if config.replicas:
                prepare_environment(config.ray_address)
                from surefoot.engine.replicas.deployment import serve_replicas as serve
            else:
                from surefoot.engine.server.launch import serve

        serve(model, engine_config, params.model_dump(exclude_unset=True), config, listener)


def required_model(options: Mapping[str, Any]) -> str:
    model = options.get("model")
    if not isinstance(model, str):
        raise OptionError("the argument MODEL is required; give it, or name it as model in the config file")
    return model


def refuse_per_request_options(options: Mapping[str, Any]) -> None:
    for name in PER_REQUEST_OPTIONS:
        if name in options:
            raise OptionError(f"{name} is for each request to choose; take it out of the config file")


def _listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family)
    except (OSError, TypeError) as error:
        address = f"{config.host!r}, port {config.port}"
        raise OptionError(f"cannot listen on {address} ({one_line(error)}); change --host or --port") from None
    # Connections inherit these. Without the timeout, a connection whose client never reads could not be closed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(config.client_timeout_seconds * 1000))
    return listener
