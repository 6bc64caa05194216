"""Requests to the hub, each with a deadline and a bound on its size.

The hub library's own downloads retry for minutes, ignore a timeout that is passed to them, and
leave threads and a semaphore behind. So only its session, endpoint and credentials are used.
"""

import time
from typing import Any
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tokenlane.errors import LoadError
from tokenlane.model.files import MAX_FILE_BYTES

# Seconds for a list of files when the cache can stand in, and for any other request.
LISTING_DEADLINE = 10.0
DOWNLOAD_DEADLINE = 300.0
_RETRY_PAUSE = 0.5


class HubFailure(LoadError):
    """The hub gave no answer, or refused. A cached copy may stand in."""


class _File(msgspec.Struct):
    rfilename: str


class _Listing(msgspec.Struct):
    sha: str
    siblings: list[_File]


class Repository:
    """One commit of a repository: its `commit` id, the `names` of its files, and their bytes."""

    def __init__(self, name: str, revision: str, *, cached: bool) -> None:
        self._name, self._revision = name, revision
        if constants.HF_HUB_OFFLINE:
            raise HubFailure(
                f"{name!r} is no file or folder, its files are not in the cache, and "
                "HF_HUB_OFFLINE is set. Unset it for one load, or pass a local folder."
            )
        path = f"api/models/{name}/revision/{quote(revision, safe='')}"
        body = self._get(path, LISTING_DEADLINE if cached else DOWNLOAD_DEADLINE)
        try:
            listing = msgspec.json.decode(body, type=_Listing)
        except (ValueError, RecursionError) as error:
            raise self._unreachable("its reply is not a list of files") from error
        if not (listing.sha.isascii() and listing.sha.isalnum()):
            raise self._unreachable("its reply names no commit")
        self.commit = listing.sha
        self.names = {file.rfilename for file in listing.siblings}

    def read(self, file: str, start: int = 0, count: int | None = None) -> bytes:
        """A whole file, or up to `count` of its bytes."""
        path = f"{self._name}/resolve/{self.commit}/{quote(file)}"
        return self._get(path, DOWNLOAD_DEADLINE, start, count)

    def _get(self, path: str, seconds: float, start: int = 0, count: int | None = None) -> bytes:
        deadline = time.monotonic() + seconds
        silence = min(seconds, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        url, extra = f"{constants.ENDPOINT}/{path}", {"Connection": "close"}
        if count is not None:
            extra |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        try:
            headers = build_hf_headers(library_name="tokenlane", headers=extra)
            retries = 1
            while True:
                with get_session().stream("GET", url, headers=headers, timeout=silence) as reply:
                    if reply.status_code in (200, 206):
                        return _body(reply, deadline, start, count)
                    if reply.status_code == 416:  # The range starts past the end of the file.
                        return b""
                    if not retries or (reply.status_code < 500 and reply.status_code != 429):
                        raise self._refusal(reply.status_code, reply.headers.get("X-Error-Code"))
                retries -= 1
                time.sleep(_RETRY_PAUSE)
        except HubFailure:
            raise
        except Exception as error:  # Which HTTP library raises depends on the hub's version.
            raise self._unreachable(f"{type(error).__name__}: {error}") from error

    def _refusal(self, status: int, code: str | None) -> HubFailure:
        if code == "GatedRepo":
            return HubFailure(
                f"{self._name} is gated. Accept its terms at {constants.ENDPOINT}/{self._name}, "
                "then set HF_TOKEN or run `hf auth login`."
            )
        if code == "RevisionNotFound":
            return HubFailure(
                f"{self._name} has no revision {self._revision!r}. Name a branch, a tag or a "
                "commit that it has."
            )
        if status in (401, 403, 404):
            return HubFailure(
                f"{self._name!r} is no file or folder, and was not found on the hub (HTTP "
                f"{status}). Check the name; for a private repository, set HF_TOKEN."
            )
        return self._unreachable(f"HTTP {status}")

    def _unreachable(self, cause: str) -> HubFailure:
        return HubFailure(
            f"{self._name!r} is no file or folder, and cannot be fetched from the hub ({cause}). "
            "Check the network and HF_ENDPOINT, or pass a local folder."
        )


def _body(reply: Any, deadline: float, start: int, count: int | None) -> bytes:
    # A server may ignore the range, and send the file from its first byte.
    skip = start if reply.status_code == 200 else 0
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if count is not None and len(body) >= skip + count:
            return bytes(body[skip : skip + count])
        if len(body) > MAX_FILE_BYTES:
            raise ValueError(f"a file is over {MAX_FILE_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError("the reply is too slow")
    return bytes(body[skip:])
