"""Staying usable after a fork, which copies only the thread that calls it.

In the child, the thread pools of Rust libraries are dead, and whatever another thread was setting
up stays half done.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LIBRARIES = ("tokenizers", "fastokens")
# The flag by which Linux records that a process was forked and has not called exec since.
_PF_FORKNOEXEC = 0x40
_WAIT_SECONDS = 30
_setting_up = threading.RLock()


@contextmanager
def held_off() -> Iterator[None]:
    """A fork waits for this block. Its child would wait forever on a half-done import."""
    with _setting_up:
        yield


def _imported() -> set[str]:
    return {name for name in _LIBRARIES if name in sys.modules}


def _began_as_a_fork() -> bool:
    """Whether this process was forked before it imported this module. Only Linux can tell."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


# The libraries that a parent process may have used, so that their threads are dead here.
inherited = _imported() if _began_as_a_fork() else set()


def _before() -> None:
    _setting_up.acquire(timeout=_WAIT_SECONDS)


def _in_parent() -> None:
    with suppress(RuntimeError):  # The wait ran out.
        _setting_up.release()


def _in_child() -> None:
    global _setting_up
    _setting_up = threading.RLock()
    inherited.update(_imported())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
