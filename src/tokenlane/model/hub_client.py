"""Requests to the hub, each with a deadline and a bound on its size.

The hub library's own downloads retry for minutes, ignore a timeout that is passed to them, and
leave threads and a semaphore behind. So only its session, endpoint and credentials are used.
"""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tokenlane.errors import LoadError
from tokenlane.model.files import MAX_FILE_BYTES

if TYPE_CHECKING:
    from httpx2 import Response

T = TypeVar("T")

# Seconds for the list of files when the cache can stand in, and for any other request.
LISTING_DEADLINE = 10.0
DOWNLOAD_DEADLINE = 300.0
_ATTEMPTS = 5
_ATTEMPTS_IF_CACHED = 2
_FIRST_PAUSE = 0.25
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Which HTTP library raises depends on the hub library's version, so its errors go by their names.
_BROKEN_CONNECTION = ("ReadError", "ReadTimeout", "RemoteProtocolError", "WriteError")
_MAX_REASON_CHARS = 300


class HubFailure(LoadError):
    """The hub gave no answer, or refused. A cached copy may stand in."""


class _Refusal(Exception):
    """An answer that is not the file or the list that was asked for."""

    def __init__(self, reply: "Response") -> None:
        self.status = reply.status_code
        self.code: str = reply.headers.get("X-Error-Code", "")
        self.reason = _reason(reply)
        self.pause = _requested_pause(reply)


class _File(msgspec.Struct):
    rfilename: str


class _Listing(msgspec.Struct):
    sha: str
    siblings: list[_File]


class _ErrorBody(msgspec.Struct):
    error: str


class Repository:
    """One commit of a repository: its `commit` id, the `names` of its files, and their bytes."""

    def __init__(self, name: str, revision: str, *, cached: bool, usual: Iterable[str]) -> None:
        """The `usual` files are looked for one by one, on a mirror that lists no files."""
        self._name = name
        self._revision = revision
        if constants.HF_HUB_OFFLINE:
            raise HubFailure(
                f"{name!r} is no file or folder, its files are not all in the cache, and "
                "HF_HUB_OFFLINE is set. Unset it for one load, or pass a local folder."
            )
        # What stands for the commit in a file's URL.
        self._reference = quote(revision, safe="")
        deadline = time.monotonic() + (LISTING_DEADLINE if cached else DOWNLOAD_DEADLINE)
        attempts = _ATTEMPTS_IF_CACHED if cached else _ATTEMPTS
        try:
            self.commit, self.names = self._list(usual, deadline, attempts)
        except _Refusal as refusal:
            raise self._explain(refusal) from None
        if not (self.commit.isascii() and self.commit.isalnum()):
            raise self._unreachable("its reply names no commit")

    def read(self, file: str, start: int = 0, count: int | None = None) -> bytes:
        """A whole file, or up to `count` of its bytes."""
        deadline = time.monotonic() + DOWNLOAD_DEADLINE
        span = None if count is None else range(start, start + count)
        try:
            return self._get(
                self._path_of(file), lambda reply: _body(reply, deadline, span), deadline, span
            )
        except _Refusal as refusal:
            if refusal.status == 416:  # The range starts past the end of the file.
                return b""
            raise self._explain(refusal) from None

    def _list(self, usual: Iterable[str], deadline: float, attempts: int) -> tuple[str, set[str]]:
        path = f"api/models/{self._name}/revision/{self._reference}"
        try:
            body = self._get(path, lambda reply: _body(reply, deadline), deadline, None, attempts)
        except _Refusal as refusal:
            is_the_hubs = refusal.code or (refusal.reason and refusal.status in (401, 403))
            if is_the_hubs or refusal.status in _PASSING_STATUSES:
                raise
            # This may be a mirror, which has the files but not the hub's API.
            commits = self._look_for(usual, deadline, attempts)
            if not commits:
                raise
            return max(commits.values()), set(commits)
        try:
            listing = msgspec.json.decode(body, type=_Listing)
        except (ValueError, RecursionError) as error:
            raise self._unreachable("its reply is not a list of files") from error
        self._reference = listing.sha
        return listing.sha, {file.rfilename for file in listing.siblings}

    def _look_for(self, files: Iterable[str], deadline: float, attempts: int) -> dict[str, str]:
        """Those of the files that exist, each with the commit that its answer names."""
        commits = {}
        for file in files:
            try:
                commits[file] = self._get(
                    self._path_of(file), _commit_of, deadline, range(1), attempts
                )
            except _Refusal as refusal:
                # Any other refusal says nothing about the file, which must not count as absent.
                if refusal.status not in (404, 416):
                    raise
        return commits

    def _path_of(self, file: str) -> str:
        return f"{self._name}/resolve/{self._reference}/{quote(file)}"

    def _get(
        self,
        path: str,
        read: Callable[["Response"], T],
        deadline: float,
        span: range | None = None,
        attempts: int = _ATTEMPTS,
    ) -> T:
        """A failure that may pass is tried again, if the pause before that ends in time."""
        pause = _FIRST_PAUSE
        while True:
            attempts -= 1
            failure: Exception
            try:
                return _request(path, read, deadline, span)
            except _Refusal as refusal:
                failure = refusal
                may_pass = refusal.status in _PASSING_STATUSES
                pause = max(pause, refusal.pause)
            except Exception as error:
                failure = self._unreachable(f"{type(error).__name__}: {error}")
                may_pass = type(error).__name__ in _BROKEN_CONNECTION
            if not (may_pass and attempts and time.monotonic() + pause < deadline):
                raise failure
            time.sleep(pause)
            pause = _FIRST_PAUSE * 2 ** (_ATTEMPTS - attempts)

    def _explain(self, refusal: _Refusal) -> HubFailure:
        said = f"HTTP {refusal.status}"
        if refusal.reason:
            said += f": {refusal.reason}"
        if refusal.code == "GatedRepo":
            return HubFailure(
                f"{self._name} is gated ({said}). Accept its terms at "
                f"{constants.ENDPOINT}/{self._name}, then set HF_TOKEN or run `hf auth login`."
            )
        if refusal.code == "RevisionNotFound":
            return HubFailure(
                f"{self._name} has no revision {self._revision!r}. Name a branch, a tag or a "
                "commit that it has."
            )
        if refusal.status == 429:
            wait = f"in {refusal.pause:.0f} seconds" if refusal.pause else "later"
            return HubFailure(
                f"{self._name} cannot be fetched from the hub, whose rate limit is reached "
                f"({said}). Try again {wait}, or set HF_TOKEN for a higher limit."
            )
        if refusal.status not in (401, 403, 404):
            return self._unreachable(said)
        # To hide private repositories, the hub gives this reason for any that it does not show.
        is_hidden = refusal.code == "RepoNotFound" or "username or password" in refusal.reason
        is_about_access = refusal.status != 404 and refusal.reason and not is_hidden
        if is_about_access or "credentials" in refusal.reason:
            return HubFailure(
                f"The hub refuses access to {self._name} ({said}). Check the token in HF_TOKEN, "
                "or run `hf auth login`."
            )
        return HubFailure(
            f"{self._name!r} is no file or folder, and was not found on the hub ({said}). "
            "Check the name; for a private repository, set HF_TOKEN."
        )

    def _unreachable(self, cause: str) -> HubFailure:
        return HubFailure(
            f"{self._name!r} is no file or folder, and cannot be fetched from the hub ({cause}). "
            "Check the network and HF_ENDPOINT, or pass a local folder."
        )


def _request(path: str, read: Callable[["Response"], T], deadline: float, span: range | None) -> T:
    extra = {"Connection": "close"}
    if span is not None:
        extra |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    headers = build_hf_headers(library_name="tokenlane", headers=extra)
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("the replies are too slow")
    silence = min(left, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    url = f"{constants.ENDPOINT}/{path}"
    with get_session().stream("GET", url, headers=headers, timeout=silence) as reply:
        if reply.status_code not in (200, 206):
            raise _Refusal(reply)
        return read(reply)


def _body(reply: "Response", deadline: float, span: range | None = None) -> bytes:
    # A server may ignore the range, and send the file from its first byte.
    skip = span.start if span and reply.status_code == 200 else 0
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if span is not None and len(body) >= skip + len(span):
            return bytes(body[skip : skip + len(span)])
        if len(body) > MAX_FILE_BYTES:
            raise ValueError(f"a file is over {MAX_FILE_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError("the reply is too slow")
    return bytes(body[skip:])


def _commit_of(reply: "Response") -> str:
    """A large file is a redirect to a storage server, and only the first answer has the commit."""
    return max(step.headers.get("X-Repo-Commit", "") for step in (*reply.history, reply))


def _reason(reply: "Response") -> str:
    """The hub's own words, from its header or else from the start of a JSON body."""
    reason: str = reply.headers.get("X-Error-Message", "")
    if not reason:
        with suppress(Exception):  # The body may be a proxy's page, or may never arrive.
            reason = msgspec.json.decode(next(reply.iter_bytes()), type=_ErrorBody).error
    return "".join(filter(str.isprintable, reason[:_MAX_REASON_CHARS])).rstrip(".")


def _requested_pause(reply: "Response") -> float:
    """The seconds that the hub asks us to wait, or 0."""
    retry_after: str = reply.headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    # The hub sends this header with every answer. Its `t` is the time until the quota is renewed.
    renewal = re.search(r"\bt=([0-9]{1,9})", reply.headers.get("RateLimit", ""))
    return float(renewal[1]) if renewal and reply.status_code == 429 else 0
