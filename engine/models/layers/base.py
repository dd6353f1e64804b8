"""A decoder layer is a token mixer followed by a feed-forward part. Each of the two is a few kernel ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from surefoot.engine.models.layers.cache import CacheSpec, SharedKVCacheSpec
from surefoot.kernels.op_types import ExpertsOp, LinearOp, NormOp, Op
from surefoot.kernels.types import Norm

Cache = TypeVar("Cache")


class TokenMixer(Protocol[Cache]):
    """The part of a layer that reads earlier tokens, such as attention."""

    @property
    def cache_spec(self) -> CacheSpec[Cache] | SharedKVCacheSpec:
        """What it keeps of those tokens."""

    def ops(self, cache: Cache) -> Sequence[Op]:
        """Its ops, on the cache that `cache_spec` has allocated. The last op adds to the residual stream."""


FeedForward = list[Op]
"""The part of a layer that treats each token by itself. The last op adds to the residual stream."""


class DecoderLayer(NamedTuple):
    mixer: TokenMixer[Any]
    feed_forward: FeedForward


def with_output_norm(ops: Sequence[Op], norm: Norm, adds_residual: bool = True) -> list[Op]:
    """Norms what some ops would add to the residual stream. Without `adds_residual`, it is then left for a later op."""
    *earlier, last = ops
    assert isinstance(last, LinearOp | ExpertsOp)
    return [*earlier, last._replace(adds_residual=False), NormOp(norm, adds_residual)]
