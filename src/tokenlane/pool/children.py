"""Child processes that end with their parent, and a channel to talk to each.

They are spawned as plain subprocesses. `multiprocessing` would run the program's main module
again in each, and leave a resource tracker behind. `tests/pool/test_children.py` has more.
"""

import asyncio
import ctypes
import itertools
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO, Any

_HEADER = struct.Struct("!qQ")
_BUFFER_BYTES = 2**20
_EXIT_SECONDS = 5
_PR_SET_PDEATHSIG = 1

# It gives the reply to a question.
_Responder = Callable[[Any], Awaitable[Any]]


class Hangup(Exception):
    """The other end of a channel is gone."""


class Channel:
    """Questions and replies over a socket. Either end may ask, and many questions may be open.

    Each message is a number, a length and a pickle. A reply has its question's number, negated.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[bytes | None]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_BUFFER_BYTES))

    async def ask(self, question: object) -> Any:
        if self._writer.is_closing():
            raise Hangup
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, question)
            if (data := await reply) is None:
                raise Hangup
        finally:
            del self._waiting[number]
        return pickle.loads(data)

    async def listen(self, answer: _Responder | None = None) -> None:
        """Returns when the other end is gone. Replies arrive only while this runs."""
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                    self._take(number, await self._reader.readexactly(size), answer)
        finally:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)

    def _take(self, number: int, data: bytes, answer: _Responder | None) -> None:
        if number > 0 and answer:
            task = asyncio.create_task(self._reply(number, data, answer))
            self._answering.add(task)
            task.add_done_callback(self._answering.remove)
        elif (reply := self._waiting.get(-number)) and not reply.done():
            reply.set_result(data)

    async def _reply(self, number: int, data: bytes, answer: _Responder) -> None:
        self._send(-number, await answer(pickle.loads(data)))

    def _send(self, number: int, value: object) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(number, len(data)) + data)


def spawn(
    main: Callable[[], None], *, share: tuple[int, ...] = (), stderr: IO[bytes] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run a module-level function, which gets its end of the socket from `join_parent`."""
    code = f"from {main.__module__} import {main.__name__} as main; main()"
    paths = [os.environ.get("PYTHONPATH"), *map(os.path.abspath, sys.path)]
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                pass_fds=(theirs.fileno(), *share),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                # Ctrl-C is for the parent, which may still have requests to finish.
                start_new_session=True,
            )
        except BaseException:
            ours.close()
            raise
    return process, ours


def kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)


async def how_it_ended(process: subprocess.Popen[bytes], seconds: float = _EXIT_SECONDS) -> str:
    deadline = time.monotonic() + seconds
    while (code := process.poll()) is None:
        if time.monotonic() > deadline:
            return "stopped answering"
        await asyncio.sleep(0.005)
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


def join_parent() -> socket.socket:
    """The child's first step. From here on it cannot outlive its parent."""
    descriptor, parent = map(int, sys.argv[1:])
    if sys.platform == "linux":  # The kernel can end even a child that never frees the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _exit_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
