"""A hub on loopback, and a cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

from tests.model.writers import as_bytes


class Hub(ThreadingHTTPServer):
    """Serves `files` as the repository `owner/name`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit = {}, "a" * 40
        self.gated = self.ignores_ranges = self.is_mirror = False
        # Replies for the next requests, of which the list of files takes one, and each file two (a
        # HEAD and a GET): a status, a status with headers, "hang", "drip", "drop" or "garbage".
        # None is a true one.
        self.faults = []
        self.fetched, self.bytes_sent = [], 0
        self.authorizations = []
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.authorizations.append(self.headers["Authorization"])
        fault = hub.faults.pop(0) if hub.faults else None
        if fault is not None:
            self._fail(fault)
        elif "/owner/name/" not in self.path:
            self._send(401)
        elif hub.is_mirror:
            name = self.path.partition("/resolve/main/")[2]
            self._file(name) if name in hub.files else self._send(404)
        elif self.path.startswith("/api/"):
            if self.path.rpartition("/")[2] in ("main", "v1", hub.commit):
                files = [{"rfilename": name} for name in hub.files]
                self._send(200, json.dumps({"sha": hub.commit, "siblings": files}).encode())
            else:
                self._send(404, code="RevisionNotFound")
        elif hub.gated and self.headers["Authorization"] != "Bearer made-up":
            self._send(401, code="GatedRepo")
        else:
            self._file(self.path.partition(f"/resolve/{hub.commit}/")[2])

    do_HEAD = do_GET

    def _file(self, name):
        hub = self.server
        if self.command == "GET":
            hub.fetched.append(name)
        body = as_bytes(hub.files[name])
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not span or hub.ignores_ranges:
            self._send(200, body, headers={"ETag": hashlib.sha1(body).hexdigest()})
        else:
            part = body[int(span[1]) : int(span[2]) + 1]
            self._send(206 if part else 416, part)

    def _fail(self, fault):
        if fault == "hang":
            self.server.closing.wait(60)
        elif fault == "garbage":
            self._send(200, b"<html>Please sign in to this network</html>")
        elif fault == "drop":
            self._send(200, b"{", length=1000)
        elif isinstance(fault, tuple):
            self._send(fault[0], headers=fault[1])
        elif fault == "drip":
            self._send(200, length=10**6)
            with suppress(OSError):
                for _ in range(6000):
                    self.wfile.write(b" ")
                    if self.server.closing.wait(0.01):
                        break
        else:
            self._send(fault)

    def _send(self, status, body=b"", code="", length=None, headers=()):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        usual = {"X-Error-Code": code, "X-Repo-Commit": self.server.commit}
        for name, value in (usual | dict(headers)).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            with suppress(OSError):
                self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "not-accepted")
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            # A download that outlived its deadline fails at its next request.
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            hub.closing.set()
            hub.shutdown()
            thread.join()
            for late in threading.enumerate():
                if late.name == "tokenlane-hub":
                    late.join()
