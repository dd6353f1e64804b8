"""Saves a race's results as JSON, and reads them back, so that one chart can show several races."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.bench.race.results import ComparisonResult, RowLabel
from surefoot.errors import OptionError

FORMAT_VERSION = 1
"""Fields may be added. To rename or remove a field, or to change its meaning, raise the version."""


class SavedRace(NamedTuple):
    machine: str
    results: list[ComparisonResult]


def save_results(results: Sequence[ComparisonResult], machine: str, path: Path) -> None:
    report = {"race_format_version": FORMAT_VERSION, "machine": machine, "results": list(map(_to_json, results))}
    path.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n")


def load_results(path: Path) -> SavedRace:
    try:
        report = json.loads(path.read_bytes())
        if report["race_format_version"] == FORMAT_VERSION:
            return SavedRace(report["machine"], list(map(_from_json, report["results"])))
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise OptionError(f"{str(path)!r} is not a race's results in format {FORMAT_VERSION}; give a file from --output")


def _to_json(result: ComparisonResult) -> dict[str, Any]:
    """A server whose requests all failed has an infinite time to first token, which is written as null."""
    figures = {server: figure if math.isfinite(figure) else None for server, figure in result.figures.items()}
    return result._asdict() | {"label": result.label._asdict(), "figures": figures}


def _from_json(saved: dict[str, Any]) -> ComparisonResult:
    fields = {name: saved[name] for name in ComparisonResult._fields}
    fields["label"] = RowLabel(**saved["label"])
    fields["figures"] = {server: math.inf if figure is None else figure for server, figure in saved["figures"].items()}
    return ComparisonResult(**fields)
