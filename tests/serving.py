"""A real `tokenlane serve` process on loopback."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

# A server starts here, where it can import the engines that tests write.
ROOT = Path(__file__).parent.parent
# For peers' servers: they close an idle connection after 5 seconds, when httpx may still reuse it.
NO_REUSE = {"Connection": "close"}


class Server(httpx.Client):
    """A client of the server, which also knows its process."""

    process: subprocess.Popen
    log: Path

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if re.match(rf"{name}[ {{]", line))


@contextmanager
def serve(model, *flags, wait=120, under=()):
    """`under` is a command that runs the rest of its line."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "tokenlane", "serve", model, "--port", "0", *flags]
        process = subprocess.Popen([*under, *map(str, command)], stderr=log, cwd=ROOT)
        try:
            url = _url(process, Path(log.name), wait)
            # There is no TLS to verify, and loading the certificates takes time.
            with Server(base_url=url, timeout=120, verify=False) as server:
                server.process, server.log = process, Path(log.name)
                yield server
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


def _url(process, log, wait):
    deadline = time.monotonic() + wait
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"Serving .* on (https?://\S+)", log.read_text()):
            return found[1]
        time.sleep(0.02)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")
