"""Workers that are Ray actors."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.pool.ray_session import Session
from tokenlane.pool.remote_worker import BatchResult, RemoteWorker, check_versions, versions
from tokenlane.pool.worker import LANES, WorkerLost, describe

# The pool names, restarts and ends its own actors.
_OURS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists")
# Ray places an actor that reserves nothing at random, whatever its strategy.
_DEFAULTS = {"num_cpus": 0, "memory": 2**20, "scheduling_strategy": "SPREAD"}
_LOOK_SECONDS = 5


def check_actor_options(options: object) -> None:
    if not isinstance(options, Mapping):
        raise InvalidInput(
            'The actor options must be a mapping, such as {"num_cpus": 1}.', param="actor_options"
        )
    if refused := [name for name in _OURS if name in options]:
        raise InvalidInput(
            f"The actor options cannot set {refused[0]}, which the pool manages. Leave it out.",
            param="actor_options",
        )


def actor_class() -> type:
    """The actor's class, defined in a function so that Ray sends its code and not its name.

    It can then start on a node where tokenlane cannot be imported, and report that.
    """

    class TokenlaneWorker:
        def hello(self) -> dict[str, str] | str:
            try:
                import ray

                from tokenlane.pool import remote_worker

                self.runner = remote_worker.JobRunner()
                return remote_worker.versions() | {"Ray": ray.__version__}
            except Exception as error:
                return f"{type(error).__name__}: {error}"

        def load(self, setup: bytes) -> str | None:
            return self.runner.load(setup)

        def run(self, batch: list[bytes]) -> "BatchResult":
            return self.runner.run(batch)

    return TokenlaneWorker


class RayWorker(RemoteWorker):
    def __init__(
        self, setup: bytes, session: Session, actors: Any, options: Mapping[str, Any]
    ) -> None:
        """`actors` is `ray.remote(actor_class())`."""
        super().__init__(setup)
        self._session = session
        self._ray = session.ray
        self._actors = actors
        self._options = {**_DEFAULTS, **options}
        self._actor: Any = None
        self._is_placed = False

    async def start(self) -> None:
        self._actor = await asyncio.to_thread(self._create)
        if isinstance(theirs := await self.ask("hello"), str):
            raise WorkerLost(
                f"cannot import tokenlane ({theirs}). Install the same tokenlane on every node, "
                "or name it in the actor options' runtime_env."
            )
        self._is_placed = True
        check_versions(versions() | {"Ray": self._ray.__version__}, theirs)
        await self.load()

    async def ask(self, method: str, *args: object) -> Any:
        try:
            return await getattr(self._actor, method).remote(*args)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"was lost by Ray ({_gist(error)}).") from error

    def stop(self) -> None:
        # Ray would start a new cluster for this call, if the program has shut down its own.
        if self._actor is not None and self._ray.is_initialized():
            with suppress(Exception):  # The cluster may be gone, and the actor with it.
                self._ray.kill(self._actor)
        self._actor = None

    async def why_late(self) -> str:
        if not self._is_placed:
            with suppress(Exception):
                free = asyncio.to_thread(self._ray.available_resources)
                if lack := self._lack(await asyncio.wait_for(free, _LOOK_SECONDS), "free"):
                    return f"The Ray cluster {lack}"
        return "Check `ray status` and the runtime_env, or raise start_timeout."

    def _create(self) -> Any:
        try:
            actors = self._actors.options(**self._options, max_restarts=0, max_concurrency=LANES)
            # A cluster that we started cannot grow, so waiting for room would be in vain.
            if self._session.is_ours:
                lack = self._lack(self._ray.cluster_resources(), "in all")
                if lack:
                    raise WorkerLost(f"cannot be placed: the local Ray cluster {lack}")
            return actors.remote()
        except (TypeError, ValueError) as error:
            raise WorkerLost(f"cannot have these actor options ({_gist(error)}).") from error

    def _lack(self, resources: Mapping[str, float], which: str) -> str | None:
        """The rest of a sentence about the first resource that is too scarce for a worker."""
        names = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        wanted = {name: self._options.get(option) or 0 for option, name in names.items()}
        for name, amount in (wanted | (self._options.get("resources") or {})).items():
            if amount > (there := resources.get(name, 0)):
                return (
                    f"has no room. A worker needs {amount:g} {name}, and it has {there:g} {which}. "
                    "Add nodes, or ask for less in the actor options."
                )
        return None


def _gist(error: Exception) -> str:
    """Ray's messages hold whole tracebacks, whose lines are indented."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", describe(error)).splitlines()
    kept = [line for line in lines if line[:1].strip() and not line.startswith("Traceback")]
    text = " ".join(kept).replace("Traceback (most recent call last):", "")
    return text if len(text) <= 700 else f"{text[:300]} ... {text[-400:]}"
