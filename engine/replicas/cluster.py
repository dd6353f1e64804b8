"""Starts a local Ray cluster that listens only on loopback, or joins a given cluster."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from unittest import mock

from surefoot.errors import OptionError, one_line

_OBJECT_STORE_BYTES = 256 << 20  # only requests' bodies pass through it


def prepare_environment(address: str | None) -> None:
    """Sets the variables that Ray and its processes read. Call it before importing Ray, which reads them once."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this makes loopback the node's address
        # Whoever can reach Ray can run code as this user, and other users can reach loopback.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def ray_connection(address: str | None, local_cpus: int) -> Iterator[None]:
    """Joins the cluster at `address` for the length of the block, or with None starts a local one."""
    import ray

    try:
        if address is None:
            # Even with reporting and the dashboard off, Ray's API server would query cloud metadata services.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    num_cpus=local_cpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                )
        else:
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds
        if address is None:
            raise OptionError(f"cannot start Ray ({one_line(error)}); fix that, or leave out --replicas") from error
        raise OptionError(f"cannot join Ray at {address!r} ({one_line(error)}); check --ray-address") from error
    try:
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Patches Ray Serve to bind this replica's gRPC port, which Surefoot does not use, to loopback.

    Once a replica's constructor has run, Serve opens that port on every interface, and has no setting to prevent it.
    """
    from ray.serve._private import replica

    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")
