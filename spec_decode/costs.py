"""A running model of how long a network's pass takes on this device."""

import math

import numpy as np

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
        self._logs = np.log(np.array([knee, 1, 0.15, 0.15]) * 1e-3)
        self._covariance = np.eye(4) * _DOUBT**2
        self._numbers: list[float] = np.exp(self._logs).tolist()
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
        self._logs, self._has_scale = other._logs + math.log(ratio), True
        self._numbers = np.exp(self._logs).tolist()

    def observe(self, load: Load, seconds: float) -> None:
        floor, row, sequence, draft = self._numbers
        expected, roof = self.seconds(*load), math.hypot(floor, row * load.rows)
        surprise = math.log(max(seconds, 1e-9) / expected)
        self.timings += 1
        if self._has_scale:
            terms = [floor**2 / roof, (row * load.rows) ** 2 / roof, sequence * load.sequences, draft * load.drafts]
            slopes = np.array(terms) / expected
            self._covariance += _SHARED_DRIFT**2 + np.diag(_OWN_DRIFT**2 * (self._covariance.diagonal() < _DOUBT**2))
            pull = self._covariance @ slopes
            variance = float(slopes @ pull) + _NOISE**2
            most = _OUTLIER * math.sqrt(variance)
            self._logs += pull * (max(-most, min(surprise, most)) / variance)
            self._covariance -= np.outer(pull, pull) / variance
        else:  # the first pass is often a slow one, so it sets the scale and leaves the doubt
            self._logs += surprise
            self._covariance += _DOUBT**2
            self._has_scale = True
        self._numbers = np.exp(self._logs).tolist()
