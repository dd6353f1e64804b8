"""A decoder layer is a token mixer followed by a feed-forward part. Each of the two is a few kernel ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from surefoot.engine.models.layers.cache import CacheSpec
from surefoot.kernels.types import Op

Cache = TypeVar("Cache")


class TokenMixer(Protocol[Cache]):
    """The part of a layer that reads earlier tokens, such as attention."""

    @property
    def cache_spec(self) -> CacheSpec[Cache]:
        """What it keeps of those tokens."""

    def ops(self, cache: Cache) -> Sequence[Op]:
        """Its ops, on the cache that `cache_spec` has allocated. The last op adds to the residual stream."""


class FeedForward(Protocol):
    """The part of a layer that treats each token by itself."""

    def ops(self) -> Sequence[Op]:
        """The last op adds to the residual stream."""


class DecoderLayer(NamedTuple):
    mixer: TokenMixer[Any]
    feed_forward: FeedForward
