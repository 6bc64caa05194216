"""Both ends of a worker in another process. Each job is pickled alone, so it fails alone."""

import itertools
import pickle
from abc import abstractmethod
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.worker import Outcome, Worker, WorkerLost, attempt, describe
from tokenlane.tokenizer.backends import has_tokenizers_1

# A worker's reply to a batch: its serial number, the worker's cache counts, and pickled outcomes.
BatchResult = tuple[int, dict[str, int], list[bytes]]


class Setup(NamedTuple):
    """A worker calls `prepare(state)` once, and sends `report(state)` with each reply."""

    state: Any
    prepare: Callable[[Any], None]
    report: Callable[[Any], dict[str, int]]


def versions() -> dict[str, str]:
    """What must be the same on both ends, for them to give the same ids."""
    line = "1.x" if has_tokenizers_1() else "0.x"
    return {"tokenlane": version_of("tokenlane") or "unknown", "tokenizers": line}


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_versions(ours: dict[str, str], theirs: dict[str, str]) -> None:
    for name, version in ours.items():
        if theirs.get(name) != version:
            raise WorkerLost(
                f"has {name} {theirs.get(name)}, but this process has {version}. Install the same "
                "version for both."
            )


def pack(job: Callable[..., Any], args: tuple[object, ...]) -> bytes:
    try:
        return pickle.dumps((job, args), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        raise _not_plain(error) from None


def _not_plain(error: Exception) -> InvalidInput:
    return InvalidInput(
        f"The call cannot be sent to a worker ({describe(error):.200}). Pass plain strings, "
        "numbers, lists and dicts."
    )


def unpack(sent: bytes) -> Outcome:
    try:
        return Outcome(*pickle.loads(sent))
    except Exception as error:
        return Outcome(None, PoolError(f"A worker's answer cannot be read ({describe(error)})."))


class JobRunner:
    """The end that lives in the worker. Several threads call it at once."""

    def __init__(self) -> None:
        self._replies = itertools.count(1)

    def load(self, setup: bytes) -> str | None:
        """What went wrong, if anything."""
        error = attempt(self._load, setup).error
        return None if error is None else describe(error)

    def run(self, batch: list[bytes]) -> BatchResult:
        outcomes = list(map(self._run_one, batch))
        return next(self._replies), self._setup.report(self._setup.state), outcomes

    def _load(self, setup: bytes) -> None:
        self._setup: Setup = pickle.loads(setup)
        self._setup.prepare(self._setup.state)

    def _run_one(self, packed: bytes) -> bytes:
        try:
            job, args = pickle.loads(packed)
        except Exception as error:
            outcome = Outcome(None, _not_plain(error))
        else:
            outcome = attempt(job, self._setup.state, *args)
        try:
            return pickle.dumps(tuple(outcome), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            cause = describe(outcome.error or error)
            return pickle.dumps((None, PoolError(f"A worker's answer cannot be sent ({cause}).")))


class RemoteWorker(Worker):
    """The end that lives beside the scheduler."""

    def __init__(self, setup: bytes) -> None:
        super().__init__()
        self._setup = setup
        self._newest = 0

    @abstractmethod
    async def ask(self, method: str, *args: object) -> Any:
        """Call a method of the worker's `JobRunner`."""

    async def load(self) -> None:
        if cause := await self.ask("load", self._setup):
            raise WorkerLost(f"cannot load the tokenizer ({cause}).")

    async def call(self, batch: list[bytes]) -> list[bytes]:
        reply: BatchResult = await self.ask("run", batch)
        number, counts, outcomes = reply
        if number > self._newest:  # A late reply must not replace newer counts.
            self._newest = number
            self.counts = counts
        return outcomes
