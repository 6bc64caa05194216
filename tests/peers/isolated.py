"""A real engine, in a network namespace that has only loopback.

vLLM and SGLang try an outside address to learn their own, so they are given no network. The engine
is reached through a Unix socket, which crosses namespaces, and a relay offers that on 127.0.0.1.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.serving import NO_REUSE

ENVS = Path(__file__).parents[2] / ".venvs"
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
_FOR_ENGINES = re.compile(r"(1_Pooling/)?\w*(config|token|vocab|merges|modules|template)\w*\.\w+")
# Inside its namespace, an engine that has no flag for a Unix socket listens here.
INNER_PORT = 30000


class Peer(httpx.Client):
    """A client of the server, whose model is named "m"."""

    process: subprocess.Popen
    log: Path


def with_weights(hub_id):
    """A folder for an engine, which cannot download."""
    from huggingface_hub import hf_hub_download, model_info

    for name in (file.rfilename for file in model_info(hub_id).siblings):
        if _FOR_ENGINES.fullmatch(name) and name != "data_config.json":
            hf_hub_download(hub_id, name)
    return Path(hf_hub_download(hub_id, "model.safetensors")).parent


def bridged(path, *command):
    """A command that runs another, and joins the Unix socket to its INNER_PORT."""
    return [sys.executable, "-m", __name__, path, *command]


@contextmanager
def isolated(command_for, settings, wait=900):
    """`command_for(path)` gives a command that listens on that Unix socket."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "wb") as log:
        path = f"{scratch}/socket"
        process = subprocess.Popen(
            [*LOOPBACK_ONLY, *map(str, command_for(path))],
            env=os.environ | _SETTINGS | settings,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with (
                relay(path) as url,
                Peer(base_url=url, timeout=600, trust_env=False, headers=NO_REUSE) as server,
            ):
                server.process, server.log = process, Path(log.name)
                _wait_until_healthy(server, wait)
                yield server
        finally:
            # vLLM's Rust front end gives its engine a process group of its own.
            descendants = []
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


def _wait_until_healthy(server, wait):
    deadline = time.monotonic() + wait
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if server.get("/health", timeout=5).is_success:
                return
        time.sleep(0.5)
    raise AssertionError(f"The engine did not start:\n{server.log.read_text()[-8000:]}")


@contextmanager
def relay(path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_thread(_accept, listener, socket.AF_UNIX, path)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener, family, address):
    with suppress(OSError):
        while True:
            _in_thread(_join, listener.accept()[0], family, address)


def _join(client, family, address):
    with client, socket.socket(family) as server, suppress(OSError):
        over_tcp = server if family == socket.AF_INET else client
        over_tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(address)
        replies = _in_thread(_copy, server, client)
        _copy(client, server)
        replies.join()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    _, socket_path, *engine = sys.argv
    inside = socket.create_server(socket_path, family=socket.AF_UNIX)
    _in_thread(_accept, inside, socket.AF_INET, ("127.0.0.1", INNER_PORT))
    sys.exit(subprocess.call(engine))
