"""Progress of a long job, on standard error."""

import sys
import time
from typing import Self

from tqdm import tqdm

_LINE_SECONDS = 30


class Meter:
    """A bar on a terminal. A log gets a line now and then, and a last one."""

    def __init__(self, title: str) -> None:
        self._title, self._line, self._shown_at = title, "", time.monotonic()
        self._bar = tqdm(desc=title, total=1, disable=None, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        self._bar.close()

    def show(self, share: float, detail: str) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(min(share, 1) - self._bar.n)
            return
        self._line = f"{self._title}: {min(share, 1):.0%}, {detail}"
        if time.monotonic() - self._shown_at > _LINE_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if self._line:
            print(self._line, file=sys.stderr, flush=True)
        self._line, self._shown_at = "", time.monotonic()
