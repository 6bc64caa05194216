"""A real vLLM, in a network namespace that has only loopback.

vLLM tries an outside address to learn its own, so it is given no network. It listens on a Unix
socket, which crosses namespaces, and a relay offers that socket on 127.0.0.1.
"""

import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.serving import NO_REUSE

ENVS = Path(__file__).parents[2] / ".venvs"
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


class Vllm(httpx.Client):
    """A client of the server, whose model is named "m"."""

    process: subprocess.Popen
    log: Path


def with_weights(hub_id):
    """A folder for `generating`, which cannot download."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    return snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["onnx/*", "runs/*"])


def rendering(model, *flags):
    """`vllm launch render`, which needs no weights."""
    return _start("vllm", "launch", "render", model, *flags)


def generating(model, *flags):
    """`vllm serve` on the CPU. It takes minutes to start."""
    return _start("vllm-cpu", "serve", model, "--enforce-eager", "--dtype", "float32", *flags)


@contextmanager
def _start(env, *arguments, wait=900):
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "wb") as log:
        path = f"{scratch}/socket"
        command = [ENVS / env / "bin/vllm", *arguments, "--served-model-name", "m", "--uds", path]
        process = subprocess.Popen(
            [*LOOPBACK_ONLY, *map(str, command)],
            env=os.environ | _SETTINGS,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with (
                _relay(path) as url,
                Vllm(base_url=url, timeout=600, trust_env=False, headers=NO_REUSE) as server,
            ):
                server.process, server.log = process, Path(log.name)
                _wait_until_healthy(server, wait)
                yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _wait_until_healthy(server, wait):
    deadline = time.monotonic() + wait
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if server.get("/health", timeout=5).is_success:
                return
        time.sleep(0.5)
    raise AssertionError(f"vLLM did not start:\n{server.log.read_text()[-8000:]}")


@contextmanager
def _relay(path):
    def accept():
        with suppress(OSError):
            while True:
                _in_thread(_join, listener.accept()[0], path)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_thread(accept)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _join(client, path):
    with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(path)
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
