"""Predicts how long a network's forward pass takes on this device, from the passes that have been timed."""

import math
from operator import mul

from surefoot.spec_decode.types import PassSize

# Standard deviations, of logarithms:
_TIMING_NOISE = 0.12
_INITIAL_DOUBT = 0.8  # of each coefficient's first guess
_SHARED_DRIFT = 0.03  # of all coefficients together in one step, as when the machine gets busy or contexts grow
_OWN_DRIFT = 0.004  # of each coefficient by itself

_EXPERTS_SHARE_OF_FLOOR = 0.6  # a first guess: of the weights that one row reads, the experts' share
_MAX_DEVIATIONS = 2.0  # a timing further than this from its prediction is clipped


class PassCost:
    """Models a pass's seconds as hypot(floor + per_wake * wakes, per_row * rows) + per_seq * seqs + per_draft * drafts.

    The first term is a roofline with a soft knee: reading the weights or doing the arithmetic, whichever takes longer.
    In a mixture of experts, each further row wakes experts that no other row uses, and their weights must be read too.
    The other two terms are for sampling and verifying.

    An extended Kalman filter tracks the logarithms of the coefficients, so no trial runs are needed. A change in
    the machine's speed moves them all together, which keeps the predictions right for sizes that are not being run.
    """

    def __init__(self, knee: float) -> None:
        """`knee` is a first guess at the number of rows whose arithmetic takes as long as reading the weights."""
        # Plain lists: this runs in every step, just after the weights have emptied the processor's caches, and numpy
        # then takes several times as long.
        floor = knee * 1e-3
        # floor, per_row, per_seq, per_draft, per_wake
        self._coefficients = [floor, 1e-3, 0.15e-3, 0.15e-3, _EXPERTS_SHARE_OF_FLOOR * floor]
        self._covariance = [[_INITIAL_DOUBT**2 if i == j else 0.0 for j in range(5)] for i in range(5)]
        self.active_share = 1.0
        """The share of the network's experts that one row uses, which is 1 for a dense network."""
        self.num_timings = 0
        self._has_scale = False

    def seconds(self, num_rows: float, num_seqs: float, num_draft_tokens: float = 0) -> float:
        floor, per_row, per_seq, per_draft, per_wake = self._coefficients
        reading = floor + per_wake * self._wakes(num_rows)
        return math.hypot(reading, per_row * num_rows) + per_seq * num_seqs + per_draft * num_draft_tokens

    def _wakes(self, num_rows: float) -> float:
        """The experts that these rows use beyond the first row's, in units of one row's, if each chooses at random."""
        share = self.active_share
        return 0.0 if share == 1 or num_rows <= 1 else (1 - math.pow(1 - share, num_rows)) / share - 1

    @property
    def row_seconds(self) -> float:
        """The cost of one more row in a large pass."""
        return self._coefficients[1]

    def scale_like(self, other: "PassCost", ratio: float) -> None:
        """Takes its first guess from a network that has been timed."""
        self._coefficients = [coefficient * ratio for coefficient in other._coefficients]
        self._has_scale = True

    def observe(self, size: PassSize, seconds: float) -> None:
        """Updates the coefficients with one timing."""
        expected = self.seconds(*size)
        ratio = max(seconds, 1e-9) / expected
        self.num_timings += 1
        if not self._has_scale:  # the first pass is often a slow one, so it sets the scale but leaves it in doubt
            self.scale_like(self, ratio)
            self._add_drift(_INITIAL_DOUBT)
            return
        self._add_drift(_SHARED_DRIFT)

        gradient = [term / expected for term in self._log_derivatives(size)]  # of log(seconds)
        cross_covariance = [sum(map(mul, row, gradient)) for row in self._covariance]
        variance = sum(map(mul, gradient, cross_covariance)) + _TIMING_NOISE**2
        max_error = _MAX_DEVIATIONS * math.sqrt(variance)
        error = max(-max_error, min(math.log(ratio), max_error))
        for i, cross in enumerate(cross_covariance):
            self._coefficients[i] *= math.exp(cross * error / variance)
            pairs = zip(self._covariance[i], cross_covariance, strict=True)
            self._covariance[i] = [old - cross * other / variance for old, other in pairs]

    def _log_derivatives(self, size: PassSize) -> list[float]:
        """The derivative of `seconds` by the logarithm of each coefficient."""
        floor, per_row, per_seq, per_draft, per_wake = self._coefficients
        waking = per_wake * self._wakes(size.num_rows)
        reading = floor + waking
        arithmetic = per_row * size.num_rows
        roofline = math.hypot(reading, arithmetic)
        return [
            floor * reading / roofline,
            arithmetic**2 / roofline,
            per_seq * size.num_seqs,
            per_draft * size.num_draft_tokens,
            waking * reading / roofline,
        ]

    def _add_drift(self, shared: float) -> None:
        for i, row in enumerate(self._covariance):
            row[:] = [entry + shared**2 for entry in row]
            if row[i] < _INITIAL_DOUBT**2:
                row[i] += _OWN_DRIFT**2
