"""The moving averages in which the tuner keeps its measurements."""

_MAX_OUTLIER = 3.0  # times the average


class MovingAverage:
    """A plain mean of the first values, which becomes an exponential moving average. It starts from a guess."""

    def __init__(self, value: float, rate: float = 0.05) -> None:
        self.value = value
        self._rate = rate
        self._count = 1.0

    def add(self, value: float, weight: float = 1) -> None:
        self._count += weight
        self.value += (value - self.value) * min(1, weight * max(self._rate, 1 / self._count))


class LinearCost:
    """Predicts the time for some work, as proportional to `fixed_units` plus the number of its items."""

    def __init__(self, unit_seconds: float, fixed_units: int = 0) -> None:
        self._unit = MovingAverage(unit_seconds)
        self._fixed_units = fixed_units

    @property
    def item_seconds(self) -> float:
        return self._unit.value

    def seconds(self, num_items: float) -> float:
        return self._unit.value * (self._fixed_units + num_items)

    def observe(self, num_items: float, seconds: float) -> None:
        """Takes a timing. A pause, as for garbage collection or between requests, is cut short."""
        self._unit.add(min(seconds / (self._fixed_units + num_items), _MAX_OUTLIER * self._unit.value))
