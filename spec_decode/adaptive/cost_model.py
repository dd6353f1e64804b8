"""A running model of how long a network's pass takes on this device."""

import math
from operator import mul

from surefoot.spec_decode.proposer import Load

# Standard deviations, of logarithms.
_NOISE = 0.12  # of one timing
_DOUBT = 0.8  # of each first guess
_SHARED_DRIFT = 0.03  # of all four numbers together in one step, as when the machine gets busy or contexts grow
_OWN_DRIFT = 0.004
_OUTLIER = 2.0


class PassCost:
    """seconds = hypot(floor, row * rows) + sequence * sequences + draft * drafts

    The first term is a roofline with a soft knee: reading the weights, or the arithmetic, whichever is longer. The
    others are for sampling and verifying. An extended Kalman filter follows the four numbers' logarithms. It needs no
    trial runs, and as a change of the machine's speed moves them together, the prices of lengths that are not being
    used keep up with those that are.
    """

    def __init__(self, knee: float) -> None:
        """`knee` is a first guess at the rows whose arithmetic takes as long as reading the weights."""
        # Plain lists: this runs in every step, just after the weights have emptied the processor's caches, and numpy
        # then takes several times as long.
        self._numbers = [knee * 1e-3, 1e-3, 0.15e-3, 0.15e-3]
        self._covariance = [[_DOUBT**2 * (i == j) for j in range(4)] for i in range(4)]
        self.timings = 0
        self._has_scale = False

    def seconds(self, rows: float, sequences: float, drafts: float = 0) -> float:
        floor, row, sequence, draft = self._numbers
        return math.hypot(floor, row * rows) + sequence * sequences + draft * drafts

    @property
    def row_seconds(self) -> float:
        """For each row of a large pass."""
        return self._numbers[1]

    def scale_like(self, other: "PassCost", ratio: float) -> None:
        """A first guess, from a network that has been timed."""
        self._numbers, self._has_scale = [number * ratio for number in other._numbers], True

    def observe(self, load: Load, seconds: float) -> None:
        floor, row, sequence, draft = self._numbers
        expected, roof = self.seconds(*load), math.hypot(floor, row * load.rows)
        ratio = max(seconds, 1e-9) / expected
        self.timings += 1
        if not self._has_scale:  # the first pass is often a slow one, so it sets the scale and leaves it in doubt
            self.scale_like(self, ratio)
            self._drift(_DOUBT)
            return
        self._drift(_SHARED_DRIFT)
        terms = floor**2 / roof, (row * load.rows) ** 2 / roof, sequence * load.sequences, draft * load.drafts
        slopes = [term / expected for term in terms]
        pulls = [sum(map(mul, line, slopes)) for line in self._covariance]
        variance = sum(map(mul, slopes, pulls)) + _NOISE**2
        most = _OUTLIER * math.sqrt(variance)
        step = max(-most, min(math.log(ratio), most)) / variance
        for i, pull in enumerate(pulls):
            self._numbers[i] *= math.exp(pull * step)
            self._covariance[i] = [
                old - pull * other / variance for old, other in zip(self._covariance[i], pulls, strict=True)
            ]

    def _drift(self, shared: float) -> None:
        for i, line in enumerate(self._covariance):
            line[:] = [entry + shared**2 for entry in line]
            line[i] += _OWN_DRIFT**2 * (line[i] < _DOUBT**2)
