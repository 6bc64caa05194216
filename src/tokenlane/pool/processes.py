"""Workers that are processes on this machine."""

import asyncio
import os
import tempfile
from contextlib import ExitStack
from typing import Any

from tokenlane.pool.children import Channel, Hangup, how_it_ended, join_parent, kill, spawn
from tokenlane.pool.remote_worker import JobRunner, RemoteWorker, check_versions, versions
from tokenlane.pool.threads import Threads
from tokenlane.pool.worker import LANES, WorkerLost

_LOG_TAIL_BYTES = 1000


class ProcessWorker(RemoteWorker):
    def __init__(self, setup: bytes) -> None:
        super().__init__(setup)
        self._cleanup = ExitStack()

    async def start(self) -> None:
        try:
            self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process, end = spawn(main, stderr=self._log)
        except OSError as error:
            raise WorkerLost(f"cannot be spawned ({error}).") from error
        self._cleanup.callback(kill, self._process)
        self._channel = await Channel.over(end)
        self._cleanup.callback(self._channel.close)
        self._cleanup.callback(asyncio.create_task(self._listen()).cancel)
        check_versions(versions(), await self.ask("versions"))
        await self.load()

    async def ask(self, method: str, *args: object) -> Any:
        try:
            return await self._channel.ask((method, args))
        except Hangup:
            raise WorkerLost(await asyncio.shield(self.lost)) from None

    def stop(self) -> None:
        self._cleanup.close()

    async def _listen(self) -> None:
        await self._channel.listen()
        ending = await how_it_ended(self._process)
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.lose(f"{ending}. Its last words: {lines[-1]}" if lines else f"{ending}.")


def main() -> None:
    """What the child process runs."""
    end = join_parent()
    runner = JobRunner()
    threads = Threads(LANES)
    ours = versions()

    async def answer(question: tuple[str, tuple[object, ...]]) -> object:
        method, args = question
        if method == "versions":
            return ours
        return await threads.submit(lambda: getattr(runner, method)(*args))

    async def serve() -> None:
        await (await Channel.over(end)).listen(answer)

    asyncio.run(serve())
