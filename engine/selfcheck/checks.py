"""Runs named checks, and prints a line for each."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from surefoot.errors import one_line


class Check(NamedTuple):
    name: str
    run: Callable[[], str | None]  # raises if it fails, and may return what it measured


class Skipped(Exception):
    """The machine lacks what a check needs."""


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise AssertionError(f"expected {claim}")


def skipping(checks: Iterable[Check], reason: str) -> list[Check]:
    def skip() -> None:
        raise Skipped(reason)

    return [Check(check.name, skip) for check in checks]


def run_all(checks: Iterable[Check]) -> Counter[str]:
    """How many had each outcome."""
    outcomes: Counter[str] = Counter()
    for check in checks:
        started = time.perf_counter()
        try:
            outcome, remark = "ok", check.run()
        except Skipped as reason:
            outcome, remark = "skipped", str(reason)
        except Exception as error:  # the other checks may say more about the cause
            outcome, remark = "FAILED", f"{type(error).__name__}: {one_line(error, 1000)}"
        outcomes[outcome] += 1
        line = f"{outcome:8}{time.perf_counter() - started:6.1f} s  {check.name}"
        print(f"{line}: {remark}" if remark else line, flush=True)
    return outcomes
