"""The parts of a request that the benchmarks derive from a row or a seed."""

import hashlib
from typing import Any

from surefoot.workloads import Row


def schema_constraint(row: Row) -> dict[str, Any] | None:
    """The `structured_outputs` that enforce the row's schema, if it has one."""
    return None if row.schema is None else {"json": row.schema}


def derived_seed(seed: int | None, index: int) -> int:
    """A seed for the request at `index`. With one seed for all, every reply would be drawn with the same noise."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=6).digest())
