"""This process's one connection to Ray, which its Ray pools share."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from importlib import import_module
from types import ModuleType
from urllib.parse import urlsplit

from tokenlane.errors import PoolError
from tokenlane.pool.worker import describe

_CONNECT_SECONDS = 5
_SHUTDOWN_SECONDS = 30


class Session:
    """`ray.init` and `ray.shutdown`, on a thread that lives from one to the other.

    `ray.init` has no deadline, and the processes that it starts die with the thread that called it.
    """

    def __init__(self, ray: ModuleType, address: str | None) -> None:
        self.ray = ray
        self.address = address
        self.users = 0
        self.ready: Future[None] = Future()
        self.ready.set_running_or_notify_cancel()
        # Whether this session started the cluster, and did not join one.
        self.is_ours = False
        self.done = threading.Event()
        self.thread = threading.Thread(target=self._hold, name="tokenlane-ray", daemon=True)

    def _hold(self) -> None:
        if self.ray.is_initialized():  # The program's own connection is the program's to close.
            return self.ready.set_result(None)
        try:
            self._connect()
            self.ready.set_result(None)
            self.done.wait()
        except Exception as error:
            self.ready.set_exception(error)
        finally:
            self.ray.shutdown()

    def _connect(self) -> None:
        if self.address:
            _check_port(self.address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self.address and "://" in self.address:
            self.ray.init(self.address, **quiet)
            return
        self._check_closed()
        self.ray.init(self.address, include_dashboard=False, **quiet)
        # Ray has no public way to tell whether `init` started a cluster or found a running one.
        self.is_ours = bool(getattr(self.ray._private.worker._global_node, "head", False))

    def _check_closed(self) -> None:
        """A new cluster listens on every interface. Only Ray's token keeps strangers out of it."""
        authentication = import_module("ray._private.authentication.authentication_utils")
        if authentication.is_token_auth_enabled():
            return
        if self.ray._private.services.canonicalize_bootstrap_address(self.address) is None:
            raise PoolError(
                "The pool does not start a local Ray cluster while RAY_AUTH_MODE turns Ray's token "
                "off, since anyone could run code on it. Unset that, or give a cluster's address."
            )


_current: Session | None = None
_lock = threading.Lock()


@asynccontextmanager
async def ray_session(address: str | None, seconds: float) -> AsyncIterator[Session]:
    address = address or os.environ.get("RAY_ADDRESS") or None
    session = _join(await asyncio.to_thread(_import_ray), address)
    try:
        await _connected(session, seconds)
        yield session
    finally:
        with _lock:
            session.users -= 1
            if not session.users:
                session.done.set()
        # Wait for the shutdown, so that a local cluster leaves no processes behind. A remote
        # cluster that never answered is not waited for.
        if session.done.is_set() and (session.ready.done() or address in (None, "local")):
            await asyncio.to_thread(session.thread.join, _SHUTDOWN_SECONDS)


def _import_ray() -> ModuleType:
    try:
        return import_module("ray")
    except Exception as error:
        raise PoolError(
            f"The pool cannot start: Ray cannot be imported ({describe(error)}). Install it with "
            '`pip install "tokenlane[ray]"`, or use a process pool.'
        ) from error


def _join(ray: ModuleType, address: str | None) -> Session:
    global _current
    with _lock:
        if _current is None or not (_current.users or _current.thread.is_alive()):
            _current = Session(ray, address)
            _current.thread.start()
        elif _current.done.is_set():
            raise PoolError("Ray is still busy with an earlier connection. Try again later.")
        elif address and address != _current.address:
            raise PoolError(
                f"This process is connected to another Ray cluster than {address}, and Ray allows "
                "only one. Close the other pool first, or leave the address out."
            )
        _current.users += 1
        return _current


async def _connected(session: Session, seconds: float) -> None:
    where = f"the Ray cluster at {session.address}" if session.address else "Ray"
    ready = asyncio.wrap_future(session.ready)
    try:
        await asyncio.wait([ready], timeout=seconds)
    finally:
        ready.cancel()
    if ready.cancelled():
        raise PoolError(
            f"The pool cannot start: {where} gave no answer in {seconds:g} seconds. Check it with "
            "`ray status`, or raise start_timeout."
        )
    if isinstance(error := ready.exception(), PoolError):
        raise error
    if error:
        cause = " ".join(describe(error).split())
        raise PoolError(
            f"The pool cannot start: {where} cannot be joined ({cause}). Check the address, and "
            "that the cluster runs the same Ray and Python as this process."
        ) from error


def _check_port(address: str) -> None:
    """Ray tries a closed port for many minutes before it says so."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
