"""Real proxies on loopback. A test that needs one which is not installed skips."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.engines.serving import eventually, free_port


class Proxy(NamedTuple):
    port: int
    pid: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def nginx(locations):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        config = Path(folder, "nginx.conf")
        config.write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log stderr;"
            f"events {{ worker_connections 2048; }} http {{ access_log off; {folders}"
            f"server {{ listen 127.0.0.1:{port}; {locations} }} }}"
        )
        with running(port, "nginx", "-e", "stderr", "-c", config) as proxy:
            yield proxy


@contextmanager
def running(port, name, *arguments):
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip(f"needs {name}")
    with subprocess.Popen([program, *arguments]) as process:
        try:
            eventually(lambda: _is_open(port))
            yield Proxy(port, process.pid)
        finally:
            process.terminate()


def _is_open(port):
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) == 0
