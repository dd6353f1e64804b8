"""Starts a Ray that keeps to this machine, or joins a given one."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from unittest import mock

from surefoot.errors import OptionError, one_line

_OBJECT_STORE_BYTES = 256 << 20  # only requests' bodies pass through it


def prepare_environment(address: str | None) -> None:
    """Before Ray is imported, which reads these once. Its processes inherit them."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this makes loopback the node's address
        # Whoever can reach Ray can run code as this user, and other users can reach loopback.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def connected(address: str | None, local_cpus: int) -> Iterator[None]:
    import ray

    try:
        if address is None:
            # Even with reporting and the dashboard off, that process asks the clouds' metadata services where it is.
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
            raise OptionError(f"cannot start Ray ({one_line(error)}); mend that, or leave out --replicas") from error
        raise OptionError(f"cannot join Ray at {address!r} ({one_line(error)}); check --ray-address") from error
    try:
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Once a replica's constructor has run, Serve opens a gRPC port for it on every interface, and has no setting for
    that. Nothing here uses the port."""
    from ray.serve._private import replica

    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")
