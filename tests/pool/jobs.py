"""Jobs that misbehave, and helpers for pool tests. Workers import this module, so it is light."""

import asyncio
import functools
import os
import re
import time
from pathlib import Path

import psutil


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 200))

    return run


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.01)


def descendants():
    return set(psutil.Process().children(recursive=True))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid(renderer):
    return os.getpid()


def hold(renderer, folder):
    """Says that it runs by the file "started", and waits for the file "go"."""
    Path(folder, "started").touch()
    for _ in range(12_000):
        if Path(folder, "go").exists():
            return os.getpid()
        time.sleep(0.01)
    raise AssertionError("never released")


def hang_once(renderer, folder):
    return "second try" if Path(folder, "started").exists() else hold(renderer, folder)


def spin_with_the_gil(renderer, folder):
    Path(folder, "started").touch()
    re.match("(a+)+b", "a" * 32)


def crash(renderer, tally):
    with open(tally, "a") as file:
        file.write("x")
    os._exit(7)


def panic(renderer):
    raise SystemExit("as a Rust panic, this is no Exception")


def unpicklable(renderer):
    return lambda: None


def ray_node(renderer):
    import ray

    return ray.get_runtime_context().get_node_id()
