"""Scores extracted values against expected ones, in memory that does not grow with the rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_STEPS = 10_000  # of the threshold, from 0 to 1
_ALL_FIELDS = "all fields"


class Threshold(NamedTuple):
    """A `min_confidence`, and what the values that reach it are worth."""

    min_confidence: float
    precision: float
    recall: float


@dataclass
class Score:
    """The counts for one field. A value is a leaf of the JSON that is not null."""

    num_compared: int = 0
    num_agreed: int = 0  # nulls included
    num_expected: int = 0  # values
    written: Counter[int] = field(default_factory=Counter)  # values, by the highest threshold that keeps them
    right: Counter[int] = field(default_factory=Counter)

    def add(self, value: Any, expected: Any, confidence: float, has_failed: bool) -> None:
        agrees = not has_failed and value == expected and isinstance(value, bool) == isinstance(expected, bool)
        self.num_compared += 1
        self.num_agreed += agrees
        self.num_expected += expected is not None
        if value is not None:
            step = round(confidence * _STEPS)
            step -= step / _STEPS > confidence
            self.written[step] += 1
            self.right[step] += agrees

    def threshold_for(self, precision: float) -> Threshold | None:
        """The lowest threshold at which the values that are kept have this precision. None if there is none."""
        num_kept = self.written.total()
        num_right = self.right.total()
        lowest = 0
        for step in sorted(self.written):
            if num_right / num_kept >= precision:
                return Threshold(lowest / _STEPS, num_right / num_kept, num_right / max(1, self.num_expected))
            num_kept -= self.written[step]
            num_right -= self.right[step]
            lowest = step + 1
        return None


class Accuracy:
    """A `Score` for each field, and one for them all. The items of an array are compared by position, as one field."""

    def __init__(self) -> None:
        self.by_field: defaultdict[str, Score] = defaultdict(Score)
        self.overall = Score()
        self.num_rows = 0
        self.num_unreadable = 0

    def add(self, expected: Any, result: Mapping[str, Any]) -> None:
        """Scores one row of the output. A key that the expected object leaves out is not scored."""
        if not isinstance(expected, dict | list):
            self.num_unreadable += expected is not None
            return
        self.num_rows += 1
        value = result.get("value")
        if isinstance(expected, dict) and isinstance(value, dict):
            value = {key: value.get(key) for key in expected}
        reports = result.get("fields") or {}
        for pointer, name, leaf, expected_leaf in _paired_leaves(value, expected, "", ""):
            confidence = reports.get(pointer, {}).get("confidence", 1.0)  # a type's default is never dropped
            for score in (self.by_field[name], self.overall):
                score.add(leaf, expected_leaf, confidence, has_failed=result.get("error") is not None)

    def report(self, precision: float) -> str:
        """A table of the fields, and the threshold that reaches `precision`. Empty if no row has an expected value."""
        lines = []
        if self.overall.num_compared:
            table = [["field", "compared", "accuracy", "precision", "recall", f"threshold for {precision:g}"]]
            scores = [*self.by_field.items(), (_ALL_FIELDS, self.overall)]
            table += [_table_row(name, score, precision) for name, score in scores]
            lines = [
                f"Against the expected values of {self.num_rows:,} rows:",
                *_aligned(table),
                self._advice(precision),
            ]
        if self.num_unreadable:
            lines.append(f"{self.num_unreadable:,} rows were not scored, as their expected value is not a JSON object.")
        return "\n".join(lines)

    def _advice(self, precision: float) -> str:
        threshold = self.overall.threshold_for(precision)
        if threshold is None:
            return f"No threshold reaches a precision of {precision:g}."
        return (
            f"--min-confidence {threshold.min_confidence:g} gives a precision of {threshold.precision:.3f} "
            f"and a recall of {threshold.recall:.3f} on these rows."
        )


def _paired_leaves(value: Any, expected: Any, pointer: str, name: str) -> Iterator[tuple[str, str, Any, Any]]:
    """Yields the pointer, the field's name and both values, for each leaf of either. What is absent is null."""
    children = _children(value)
    expected_children = _children(expected)
    leaf = None if isinstance(value, dict | list) else value
    expected_leaf = None if isinstance(expected, dict | list) else expected
    if leaf is not None or expected_leaf is not None or not (children or expected_children):
        is_array = isinstance(value, list) or isinstance(expected, list)
        yield pointer, f"{name}/*" if is_array else name, leaf, expected_leaf
    for key in expected_children | children:
        step = str(key).replace("~", "~0").replace("/", "~1")
        child_name = f"{name}/{'*' if isinstance(key, int) else step}"
        yield from _paired_leaves(children.get(key), expected_children.get(key), f"{pointer}/{step}", child_name)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _table_row(name: str, score: Score, precision: float) -> list[str]:
    threshold = score.threshold_for(precision)
    return [
        name if name.isprintable() else ascii(name),
        f"{score.num_compared:,}",
        _share(score.num_agreed, score.num_compared),
        _share(score.right.total(), score.written.total()),
        _share(score.right.total(), score.num_expected),
        "none" if threshold is None else f"{threshold.min_confidence:g}",
    ]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.3f}" if whole else "-"


def _aligned(table: list[list[str]]) -> list[str]:
    name_width, *widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([name.ljust(name_width), *map(str.rjust, figures, widths)]) for name, *figures in table]
