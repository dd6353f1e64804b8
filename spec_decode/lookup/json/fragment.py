"""The unit of a JSON forecast."""

from collections.abc import Hashable
from typing import NamedTuple


class Fragment(NamedTuple):
    """A short text that may come next, such as a key, a comma or a word of a value.

    The last three fields are those of a `LookupToken`. A prior is only a first estimate, so it may be rough.
    """

    text: bytes
    evidence: Hashable = None  # None if the text is certain, given what comes before it
    prior: float = 1.0
    source: str = "grammar"
