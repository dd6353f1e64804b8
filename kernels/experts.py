"""A mixture of experts, as the backends take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.kernels.reordered import is_reordered
from surefoot.kernels.types import Activation, Norm
from surefoot.kernels.weights import LinearWeight

SIGMOID_SUM_EPS = 1e-6
"""Is added to the sum that sigmoid scores are divided by."""


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose a row's experts, and weight them."""

    num_experts: int
    top_k: int
    uses_sigmoid: bool = False  # an expert's score is the sigmoid of its logit, and not its share of the softmax
    normalizes: bool = True  # the chosen scores are divided by their sum
    selection_bias: Tensor | None = None  # [experts] float32: added to sigmoid scores to choose, but not to weight
    expert_scales: Tensor | None = None  # [experts] float32: multiplies the weights, last of all
    # Every row also takes a shared expert, after the others. Its id is `num_experts`, and its weight is the sigmoid of
    # the logit of that number.
    has_shared_expert: bool = False

    @property
    def num_logits(self) -> int:
        return self.num_experts + self.has_shared_expert

    @property
    def num_chosen(self) -> int:
        return self.top_k + self.has_shared_expert


class ExpertWeights(NamedTuple):
    """One expert, which is a gated MLP."""

    gate: LinearWeight
    up: LinearWeight
    down: LinearWeight

    @property
    def is_regular(self) -> bool:
        """Whether it takes just two plain GEMMs, as a grouped product needs."""
        return self.gate.format == self.up.format and not any(map(is_reordered, self))


class IrregularExpertsError(Exception):
    """A backend's grouped product cannot take these experts. The backend then runs them one by one."""


@dataclass(frozen=True)
class ExpertsSpec:
    """One layer's router and experts."""

    routing: Routing
    router: LinearWeight  # [routing.num_logits, hidden], dense
    router_norm: Norm  # of the router's input
    norm: Norm  # of the experts' input
    activation: Activation
    held: Sequence[int]  # the ids of the experts that this rank has, in order. The others count as zero.
    read_expert: Callable[[int], ExpertWeights]  # by id; a backend reads one at a time, as all would not fit unpacked


class Experts(Protocol):
    """A mixture of experts, whose weights lie in the backend's own layout."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, hidden] -> [rows, hidden]: residual + the weighted sum of each row's experts.

        They are summed in the order in which `Kernels.route` gives them, so a row does not depend on the batch.
        """
