"""What the model made of one position of a reply, before masks, temperature and penalties."""

from collections.abc import Sequence
from typing import NamedTuple


class TokenEvidence(NamedTuple):
    """The raw probabilities of a generated token and of its likeliest rivals."""

    token: int
    probability: float
    rivals: Sequence[tuple[int, float]]  # other tokens with their probabilities, the likeliest first
    forbidden: int | None  # the model's likeliest token, if the mask did not allow it
