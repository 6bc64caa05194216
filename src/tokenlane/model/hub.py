"""Fetching a hub repository's small files into the Hugging Face cache."""

import contextlib
import re
import uuid
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenlane import forks
from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.files import Folder
from tokenlane.model.gguf.header import header_bytes
from tokenlane.model.loaders import vocabulary_files
from tokenlane.model.weights import safetensors_header

if TYPE_CHECKING:
    from tokenlane.model.hub_client import Repository

_PART = r"\w[\w.+-]*"
_SOURCE = re.compile(rf"({_PART}(?:/{_PART})?)(?:/((?:{_PART}/)*{_PART}\.gguf))?", re.ASCII)
_FILE_NAME = re.compile(r"[^/]*\.(gguf|json|model|txt)")
_SAFE_PATH = re.compile(r"(?!.*\.\.)\w[^\\:\0]*")


class _Unwritable(LoadError):
    """The cache is full or read-only."""


def fetch(repository: str, revision: str | None, *, inspecting: bool = False) -> Path:
    """The cached folder of a repository, or the file for `owner/name/file.gguf`.

    If the hub fails, the cache alone is used. `inspecting` adds what shows the modalities.
    """
    match = _SOURCE.fullmatch(repository)
    if not match or _FILE_NAME.fullmatch(repository):
        raise LoadError(
            f"{repository!r} is no file or folder, and no hub id such as 'owner/name'. "
            "Check the path."
        )
    revision = "main" if revision is None else revision
    if not isinstance(revision, str) or not _SAFE_PATH.fullmatch(revision):
        raise LoadError(f"The revision {revision!r} is no branch, tag or commit. Check it.")
    with forks.held_off():
        from huggingface_hub import constants

        from tokenlane.model.hub_client import HubFailure, Repository

    name, file = match.groups()
    cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    cached = _cached(cache, revision, file, inspecting)
    try:
        remote = Repository(name, revision, cached=cached is not None)
        snapshot = cache / "snapshots" / remote.commit
        for wanted in _wanted(name, remote.names, file, inspecting):
            _download(remote, wanted, snapshot)
    except (HubFailure, _Unwritable):
        if cached is None:
            raise
        return cached
    if revision != remote.commit:
        with contextlib.suppress(_Unwritable):
            _store(cache / "refs" / revision, remote.commit.encode())
    return (Folder(snapshot).header_of(file) if file else None) or snapshot


def _cached(cache: Path, revision: str, file: str | None, inspecting: bool) -> Path | None:
    """Other libraries fill the same cache, so any files may be missing but the vocabulary."""
    with contextlib.suppress(OSError, ValueError):
        revision = (cache / "refs" / revision).read_text().strip()
    folder = Folder(cache / "snapshots" / revision)
    if file:
        return folder.header_of(file)
    names = folder.names()
    usable = layout.gguf_models(names) or vocabulary_files(names)
    return folder.path if usable or (inspecting and "config.json" in names) else None


def _wanted(repository: str, names: set[str], file: str | None, inspecting: bool) -> list[str]:
    """The vocabulary is last, so that a download that broke off never looks complete."""
    names = set(filter(_SAFE_PATH.fullmatch, names))
    if file and file not in names:
        raise LoadError(f"{repository} has no file {file}. Check the name.")
    vocabulary = [file] if file else list(vocabulary_files(names))
    if not vocabulary and names.isdisjoint(layout.CONFIGS):
        raise LoadError(f"{repository} has no tokenizer and no configs. Name a language model.")
    if any(map(layout.is_gguf, vocabulary)):
        projector = layout.projector_of(vocabulary[0], names) if inspecting else None
        return [projector, *vocabulary] if projector else vocabulary
    wanted = [*layout.CONFIGS, *filter(layout.NAMED_TEMPLATE.fullmatch, names)]
    if "tokenizer.json" not in names:
        wanted.append("added_tokens.json")
    if inspecting:
        wanted.append("video_preprocessor_config.json")
        wanted += [name for name in (*layout.WEIGHT_INDEXES, layout.WEIGHTS) if name in names][:1]
    return [name for name in wanted if name in names] + vocabulary


def _download(remote: "Repository", name: str, snapshot: Path) -> None:
    if Folder(snapshot).header_of(name):
        return
    read = partial(remote.read, name)
    if layout.is_gguf(name):
        _store(snapshot / (name + layout.HEADER), header_bytes(read, name))
    elif name == layout.WEIGHTS:
        _store(snapshot / (name + layout.HEADER), safetensors_header(read, name))
    else:
        _store(snapshot / name, read())


def _store(path: Path, data: bytes) -> None:
    """Other processes see the whole file or none of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise _Unwritable(
            f"Cannot write {path}: {error.strerror}. Set HF_HOME to a folder with room."
        ) from error
