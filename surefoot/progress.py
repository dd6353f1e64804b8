"""Shows the progress of a long job on standard error."""

import sys
import time
from typing import Self

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class ProgressBar:
    """Draws a bar on a terminal. Elsewhere, as in a log file, it prints a line now and then, and one at the end."""

    def __init__(self, title: str, fraction_done: float = 0) -> None:
        self._title = title
        self._pending_line = ""
        self._printed_at = time.monotonic()
        # With disable=None, tqdm turns itself off unless standard error is a terminal.
        self._bar = tqdm(desc=title, total=1, initial=fraction_done, disable=None, bar_format=_BAR_FORMAT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._print_pending_line()
        self._bar.close()

    def show(self, fraction_done: float, detail: str) -> None:
        fraction_done = min(fraction_done, 1)
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(fraction_done - self._bar.n)
            return
        self._pending_line = f"{self._title}: {fraction_done:.0%}, {detail}"
        if time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LOG_LINES:
            self._print_pending_line()

    def _print_pending_line(self) -> None:
        if self._pending_line:
            print(self._pending_line, file=sys.stderr, flush=True)
        self._pending_line = ""
        self._printed_at = time.monotonic()
