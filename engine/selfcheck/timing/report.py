"""Collects the figures of `selfcheck --bench`, and gives them as a table and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

FORMAT_VERSION = 1

_COLUMNS = {  # by the figure's name in the JSON: its title, and its format
    "traffic": ("traffic", "s"),
    "batch": ("batch", "d"),
    "config": ("config", "s"),
    "tokens_per_second": ("tok/s", ",.0f"),
    "speedup": ("x off", ".2f"),
    "tokens_per_pass": ("tok/pass", ".2f"),
    "device_idle_share": ("device idle", ".0%"),
    "host_ms_per_step": ("host ms/step", ".1f"),
    "reads_per_step": ("reads/step", ".1f"),
    "graph_hit_rate": ("graph hits", ".0%"),
}
TRAFFIC_TITLES = [title for title, _ in _COLUMNS.values()]


def with_speedups(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Groups rows of traffic figures by their load, and gives each its speed as a multiple of `off`'s, if that ran."""
    by_load: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for row in rows:
        by_load.setdefault((row["traffic"], row["batch"]), []).append(row)
    results = []
    for group in by_load.values():
        off = next((row["tokens_per_second"] for row in group if row["config"] == "off"), None)
        results += [row | {"speedup": off and row["tokens_per_second"] / off} for row in group]
    return results


def traffic_cells(row: dict[str, Any]) -> list[str]:
    return ["" if row[name] is None else format(row[name], spec) for name, (_, spec) in _COLUMNS.items()]


class Report:
    """Each section is a list of rows, and each row says what was timed and how fast it was."""

    def __init__(self, machine: dict[str, Any]) -> None:
        self._machine = machine
        self._sections: dict[str, list[dict[str, Any]]] = {"traffic": []}

    def add(self, section: str, **row: Any) -> None:
        self._sections.setdefault(section, []).append(row)

    def traffic_table(self) -> Iterator[str]:
        rows = [TRAFFIC_TITLES, *map(traffic_cells, with_speedups(self._sections["traffic"]))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))

    def to_json(self) -> str:
        sections = self._sections | {"traffic": with_speedups(self._sections["traffic"])}
        return json.dumps({"format_version": FORMAT_VERSION, "machine": self._machine, **sections})
