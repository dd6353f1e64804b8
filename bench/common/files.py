"""The files that `surefoot bench` reads and writes."""

import argparse
import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from surefoot import OptionError
from surefoot.bench.offline.results import Workload
from surefoot.workloads import Row

BUILT_IN_WORKLOAD = Path(__file__).with_name("workload.jsonl")
_PLOT_ENDINGS = (".png", ".svg", ".pdf")

Workloads = Sequence[tuple[Path, list[Row]]]


def output_paths(args: argparse.Namespace, files: Workloads) -> tuple[Path | None, Path | None]:
    output: Path | None = args.output and _writable(args.output)
    plot = args.plot or (output.with_suffix(".png") if output and not args.url else None)
    if plot and plot.suffix.lower() not in _PLOT_ENDINGS:
        raise OptionError(f"cannot tell the format of the plot {str(plot)!r}; end it in {', '.join(_PLOT_ENDINGS)}")
    plot = plot and _writable(plot)
    taken = {path.expanduser().resolve() for path in filter(None, [*(path for path, _ in files), args.config])}
    for path in filter(None, (output, plot)):
        if path.resolve() in taken:
            raise OptionError(f"{str(path)!r} would overwrite another file of this run; choose another name")
        taken.add(path.resolve())
    return output, plot


def _writable(given: Path) -> Path:
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _cannot_write(path, error) from None
    return path


def _cannot_write(path: Path, error: OSError) -> OptionError:
    return OptionError(f"cannot write {str(path)!r} ({error.strerror}); choose another path")


def describe_workload(path: Path, rows: list[Row]) -> Workload:
    """The digest is of the requests, so it is the same for a copy in another encoding or format."""
    requests = json.dumps([[row.messages, row.schema] for row in rows])
    name = "built-in" if path == BUILT_IN_WORKLOAD else path.name
    return Workload(name, len(rows), hashlib.sha256(requests.encode()).hexdigest())


def save(path: Path, write: Callable[[], object]) -> None:
    try:
        write()
    except OSError as error:
        raise _cannot_write(path, error) from None
    logging.getLogger("surefoot").warning("saved %s", path)


def save_json(path: Path | None, report: dict[str, Any]) -> None:
    if path:
        text = json.dumps(report, indent=1, allow_nan=False) + "\n"
        save(path, lambda: path.write_text(text))
