"""Calls of huggingface-hub, which downloads files into its cache.

The library sets no limit on the time or the size of a download, and it gives up on some failures
that pass. This module adds both limits, and tries again.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
    tqdm,
)

from tokenlane.errors import LoadError
from tokenlane.model.files import MAX_FILE_BYTES

T = TypeVar("T")

# Seconds for the list of files when the model is cached, and for any other request.
LISTING_DEADLINE = 10.0
DOWNLOAD_DEADLINE = 300.0
# Without this header, the library's session would keep a socket open.
_HEADERS = {"Connection": "close"}
# The seconds to wait before each further try.
_PAUSES = (0.25, 0.5, 1.0, 2.0)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Which HTTP library raises depends on huggingface-hub's version, so its errors go by their names.
_BROKEN_CONNECTION = ("ReadError", "ReadTimeout", "RemoteProtocolError", "WriteError")


class DownloadError(LoadError):
    """The hub failed or refused, or the cache cannot be written. A cached copy may still load."""


class _ListedFile(msgspec.Struct):
    rfilename: str


class _Listing(msgspec.Struct):
    sha: str
    siblings: list[_ListedFile]


class _SizeCheck(tqdm):
    """A progress bar that shows nothing, and ends a download that is too large."""

    # By default tqdm makes a lock that is a semaphore, and starts a thread.
    _lock = threading.RLock()
    monitor_interval = 0

    def __init__(self, *, total: int | None = None, **_: object) -> None:
        super().__init__(total=total, disable=True)  # type: ignore[no-untyped-call]
        _check_size(total or 0)

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        _check_size(self.n)


class Repository:
    """One commit of a repository: its `commit` id, the `names` of its files, and the files."""

    def __init__(self, name: str, revision: str, *, cached: bool, usual: Iterable[str]) -> None:
        """The `usual` files are looked for one by one, on a mirror that lists no files."""
        self._name = name
        self._revision = revision
        self._is_listed = False
        if constants.HF_HUB_OFFLINE:
            raise DownloadError(
                f"{name!r} is no file or folder, its files are not all in the cache, and "
                "HF_HUB_OFFLINE is set. Unset it for one load, or pass a local folder."
            )
        seconds = LISTING_DEADLINE if cached else DOWNLOAD_DEADLINE
        self.commit, self.names = self._within(seconds, lambda: self._list(usual))
        if not (self.commit.isascii() and self.commit.isalnum()):
            raise self._explain(ValueError("its reply names no commit"))

    def existing(self, files: list[str]) -> list[str]:
        """Those that the commit has, of files that were not among the usual ones."""
        if self._is_listed:
            return [file for file in files if file in self.names]
        return list(self._within(DOWNLOAD_DEADLINE, lambda: self._look_for(files)))

    def download(self, file: str) -> None:
        def download() -> None:
            hf_hub_download(
                self._name, file, revision=self._revision, headers=_HEADERS, tqdm_class=_SizeCheck
            )

        self._within(DOWNLOAD_DEADLINE, download)

    def read(self, file: str, start: int, count: int) -> bytes:
        """Up to `count` bytes of a file, which is not cached."""
        span = range(start, start + count)
        return self._within(DOWNLOAD_DEADLINE, lambda: _get(self._url_of(file), span))

    def _list(self, usual: Iterable[str]) -> tuple[str, set[str]]:
        revision = quote(self._revision, safe="")
        url = f"{constants.ENDPOINT}/api/models/{self._name}/revision/{revision}"
        try:
            listing = msgspec.json.decode(_get(url), type=_Listing)
        except errors.HfHubHTTPError as error:
            # A mirror may have the files without the hub's API, and it sends no error codes.
            is_refused = error.response.status_code in (400, 401, 403, 404, 405, 501)
            may_be_mirror = is_refused and "X-Error-Code" not in error.response.headers
            if may_be_mirror and (commits := self._look_for(usual)):
                return max(commits.values()), set(commits)
            raise
        self._revision = listing.sha
        self._is_listed = True
        return listing.sha, {file.rfilename for file in listing.siblings}

    def _look_for(self, files: Iterable[str]) -> dict[str, str]:
        """Those of the files that exist, each with the commit that its answer names."""
        commits = {}
        for file in files:
            url = self._url_of(file)
            try:
                found = get_hf_file_metadata(url, headers=_HEADERS)
                commits[file] = found.commit_hash or ""
            except errors.HfHubHTTPError as error:
                # Any other refusal says nothing about the file, which must not count as absent.
                if error.response.status_code != 404:
                    raise
        return commits

    def _url_of(self, file: str) -> str:
        return hf_hub_url(self._name, file, revision=self._revision)

    def _within(self, seconds: float, call: Callable[[], T]) -> T:
        """Nothing can interrupt the library, so a late call is left to end in its own thread."""
        outcome: Future[T] = Future()
        deadline = time.monotonic() + seconds

        def run() -> None:
            try:
                outcome.set_result(_with_retries(call, deadline))
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="tokenlane-hub", daemon=True)
        thread.start()
        thread.join(seconds)
        if not outcome.done():
            raise self._explain(TimeoutError(f"no whole answer came in {seconds:g} seconds"))
        if error := outcome.exception():
            raise self._explain(error) from error
        return outcome.result()

    def _explain(self, error: BaseException) -> DownloadError:
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        if isinstance(error, OSError) and error.errno:  # Errors of the network have other types.
            return _cannot_write(error)
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, errors.HfHubHTTPError):
            cause = _status_and_reason(error)
            if message := self._explain_refusal(error, cause):
                return DownloadError(message)
        return DownloadError(
            f"{self._name!r} is no file or folder, and cannot be fetched from the hub ({cause}). "
            "Check the network and HF_ENDPOINT, or pass a local folder."
        )

    def _explain_refusal(self, error: errors.HfHubHTTPError, said: str) -> str | None:
        name, status = self._name, error.response.status_code
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated ({said}). Accept its terms at {constants.ENDPOINT}/{name}, "
                "then set HF_TOKEN or run `hf auth login`."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{name} has no revision {self._revision!r}. Name a branch, a tag or a commit "
                "that it has."
            )
        if status == 429:
            seconds = _requested_pause(error)
            when = f"in {seconds:.0f} seconds" if seconds > 0 else "later"
            return (
                f"{name} cannot be fetched from the hub, whose rate limit is reached ({said}). "
                f"Try again {when}, or set HF_TOKEN for a higher limit."
            )
        is_hidden = isinstance(error, errors.RepositoryNotFoundError)
        if status in (401, 403) and error.server_message and not is_hidden:
            return (
                f"The hub refuses access to {name} ({said}). Check the token in HF_TOKEN, or run "
                "`hf auth login`."
            )
        if status in (401, 403, 404):
            return (
                f"{name!r} is no file or folder, and was not found on the hub ({said}). Check "
                "the name; for a private repository, set HF_TOKEN."
            )
        return None


def store(path: Path, data: bytes) -> None:
    """Add a file to the cache that the library does not write. No process sees a part of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> DownloadError:
    return DownloadError(f"Cannot write to the cache ({error}). Set HF_HOME to a folder with room.")


def _with_retries(call: Callable[[], T], deadline: float) -> T:
    """A failure that may pass is tried again, if the pause before that ends in time."""
    for pause in _PAUSES:
        try:
            return call()
        except Exception as error:
            may_pass = type(error).__name__ in _BROKEN_CONNECTION
            if isinstance(error, errors.HfHubHTTPError):
                may_pass = error.response.status_code in _PASSING_STATUSES
                pause = max(pause, _requested_pause(error))
            if not may_pass or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
    return call()


def _requested_pause(error: errors.HfHubHTTPError) -> float:
    """The seconds that the hub asks us to wait, or 0."""
    retry_after = error.response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    quota = parse_ratelimit_headers(error.response.headers)
    return quota.reset_in_seconds if quota and error.response.status_code == 429 else 0


def _get(url: str, span: range | None = None) -> bytes:
    """A whole body, or the bytes of it in `span`."""
    headers = build_hf_headers(library_name="tokenlane", headers=_HEADERS)
    if span is not None:
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    silence = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=silence) as reply:
        if reply.status_code == 416:  # The range starts past the end of the file.
            return b""
        hf_raise_for_status(reply)
        # A server may ignore the range, and send the file from its first byte.
        skip = span.start if span and reply.status_code == 200 else 0
        body = bytearray()
        for chunk in reply.iter_bytes():
            body += chunk
            if span is not None and len(body) >= skip + len(span):
                return bytes(body[skip : skip + len(span)])
            _check_size(len(body))
        return bytes(body[skip:])


def _check_size(size: float) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"a file is over {MAX_FILE_BYTES >> 20} MiB")


def _status_and_reason(error: errors.HfHubHTTPError) -> str:
    status = f"HTTP {error.response.status_code}"
    reason = "".join(filter(str.isprintable, (error.server_message or "")[:300])).rstrip(".")
    return f"{status}: {reason}" if reason else status
