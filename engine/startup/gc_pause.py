"""Keeps Python's garbage collector from slowing the engine's start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Disables the garbage collector for a block.

    Importing torch and transformers makes a million long-lived objects, and each collection would walk them all.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
