"""Keep `fork` away from compilers and late imports."""

# These two take locks of their own before a fork, which a compiler may need. The hook that is registered last runs
# first, so they are imported before ours is.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(**hooks)


# A child has only the thread that forked. Were another in the middle of compiling or importing, the child would wait
# for that thread's locks for ever. So `fork` waits for this lock, and such work holds it.
no_fork = threading.RLock()
register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
