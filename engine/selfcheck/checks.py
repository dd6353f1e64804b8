"""Runs named checks, and prints a line for each."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from surefoot.errors import one_line

_MAX_ERROR_LENGTH = 1000


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None]  # raises if the check fails, and may return a measurement to print


class Skipped(Exception):
    """Raised by a check when the machine lacks something that it needs. The message says what."""


def expect(condition: object, expectation: str) -> None:
    """An `assert` that still runs under `python -O`."""
    if not condition:
        raise AssertionError(f"expected {expectation}")


def skip_all(names: Iterable[str], reason: str) -> list[Check]:
    """Checks with these names that only report that they were skipped, and why."""

    def skip() -> None:
        raise Skipped(reason)

    return [Check(name, skip) for name in names]


def run_all(checks: Iterable[Check]) -> Counter[str]:
    """Runs every check, and returns how many had each outcome: "ok", "skipped" or "FAILED"."""
    outcomes: Counter[str] = Counter()
    for check in checks:
        started = time.perf_counter()
        outcome, detail = _run(check)
        outcomes[outcome] += 1
        line = f"{outcome:8}{time.perf_counter() - started:6.1f} s  {check.name}"
        print(f"{line}: {detail}" if detail else line, flush=True)
    return outcomes


def _run(check: Check) -> tuple[str, str | None]:
    try:
        return "ok", check.run()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:  # carry on, as the other checks may say more about the cause
        return "FAILED", f"{type(error).__name__}: {one_line(error, _MAX_ERROR_LENGTH)}"
