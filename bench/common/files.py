"""The files that `surefoot bench` reads and writes."""

import argparse
import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from surefoot import OptionError
from surefoot.workloads import Row

BUILT_IN_WORKLOAD = Path(__file__).with_name("workload.jsonl")

FORMAT_VERSION = 1
"""The version of the JSON that both modes write. Fields may be added. To rename or remove a field, or to change its
meaning, raise the version."""

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class WorkloadInfo:
    """How the JSON identifies a workload."""

    name: str
    rows: int
    sha256: str  # of the messages and schemas, so a copy in another encoding or format has the same digest


class Workload(NamedTuple):
    """A file of prompts, and the rows of it that will run."""

    path: Path
    rows: list[Row]

    def info(self) -> WorkloadInfo:
        name = "built-in" if self.path == BUILT_IN_WORKLOAD else self.path.name
        requests = json.dumps([[row.messages, row.schema] for row in self.rows])
        return WorkloadInfo(name, len(self.rows), hashlib.sha256(requests.encode()).hexdigest())


def output_paths(args: argparse.Namespace, workloads: Sequence[Workload]) -> tuple[Path | None, Path | None]:
    """Returns where to save the JSON and the plot, having checked that both can be written and overwrite no input."""
    json_path = check_writable(args.output) if args.output else None
    plot_path: Path | None = args.plot
    if plot_path is None and json_path and not args.url:
        plot_path = json_path.with_suffix(".png")
    if plot_path:
        if plot_path.suffix.lower() not in _PLOT_SUFFIXES:
            suffixes = ", ".join(_PLOT_SUFFIXES)
            raise OptionError(f"cannot tell the format of the plot {str(plot_path)!r}; end it in {suffixes}")
        plot_path = check_writable(plot_path)

    inputs = [workload.path for workload in workloads]
    if args.config:
        inputs.append(args.config)
    taken = {path.expanduser().resolve() for path in inputs}
    for path in filter(None, (json_path, plot_path)):
        if path.resolve() in taken:
            raise OptionError(f"{str(path)!r} would overwrite another file of this run; choose another name")
        taken.add(path.resolve())
    return json_path, plot_path


def check_writable(given: Path) -> Path:
    """Returns the path with `~` expanded. The check leaves no new file, and does not change an existing file."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _write_error(path, error) from None
    return path


def _write_error(path: Path, error: OSError) -> OptionError:
    return OptionError(f"cannot write {str(path)!r} ({error.strerror}); choose another path")


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """Wraps code that writes `path`: logs a success, and turns a failure into a one-line error."""
    try:
        yield
    except OSError as error:
        raise _write_error(path, error) from None
    logging.getLogger("surefoot").warning("saved %s", path)


def save_json(path: Path, report: dict[str, Any]) -> None:
    text = json.dumps(report, indent=1, allow_nan=False) + "\n"
    with saving(path):
        path.write_text(text)
