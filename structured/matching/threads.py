"""The threads in which masks are computed when a step must be able to go on without them.

Work that is known to be slow runs at a low priority, or it would take a core from the forward pass. Only Linux has
priorities for threads. A thread cannot raise its own again, so there are two pools.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 256  # each is started only when all others are busy
_LOW_PRIORITY = 12  # a nice value, which gives about 6% of a core that another thread wants


def _lower_priority(native_id: int) -> None:
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, native_id, max(_LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, native_id)))


class MaskThreads:
    def __init__(self) -> None:
        self.quick = ThreadPoolExecutor(_MAX_THREADS, "surefoot-masks")
        self.slow = ThreadPoolExecutor(
            _MAX_THREADS, "surefoot-slow-masks", lambda: _lower_priority(threading.get_native_id())
        )

    def demote(self, native_id: int) -> None:
        """Lowers the priority of a quick thread whose work has turned out to be slow, and retires its pool."""
        _lower_priority(native_id)
        self.quick = ThreadPoolExecutor(_MAX_THREADS, "surefoot-masks")  # the old pool's threads end when it is freed


THREADS = MaskThreads()
