"""Fetching a hub repository's small files into the Hugging Face cache."""

import contextlib
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenlane import forks
from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.files import Folder
from tokenlane.model.gguf.header import header_bytes
from tokenlane.model.hub_cache import Snapshot, Unwritable, store
from tokenlane.model.info import read_templates
from tokenlane.model.kinds import refuse_unread_vocabulary
from tokenlane.model.loaders import LOADERS, vocabulary_files
from tokenlane.model.mistral_files import TEKKEN
from tokenlane.model.weights import safetensors_header

if TYPE_CHECKING:
    from tokenlane.model.hub_client import Repository

_ADDED_TOKENS = "added_tokens.json"
_VIDEO_CONFIG = "video_preprocessor_config.json"
_PART = r"\w[\w.+-]*"
_SOURCE = re.compile(rf"({_PART}(?:/{_PART})?)(?:/((?:{_PART}/)*{_PART}\.gguf))?", re.ASCII)
_FILE_NAME = re.compile(r"[^/]*\.(gguf|json|model|model\.v\w+|tiktoken|txt)")
_SAFE_PATH = re.compile(r"(?!.*\.\.)\w[^\\:\0]*")


def fetch(repository: str, revision: str | None, *, inspecting: bool = False) -> Path:
    """The cached folder of a repository, or the file for `owner/name/file.gguf`.

    If the hub fails, the cache alone is used. `inspecting` adds the files that show modalities.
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
    old = Snapshot.of_revision(cache, revision)
    cached = old.source(file, inspecting)
    unknown = old.unknown_configs() if cached and not file else []
    try:
        is_whole = cached is not None and not unknown
        remote = Repository(name, revision, cached=is_whole, usual=_usual_files(file))
        new = Snapshot(cache, remote.commit)
        wanted = _wanted(name, remote.names, file, inspecting)
        new.record_absent(config for config in layout.CONFIGS if config not in remote.names)
        for wanted_file in wanted:
            if wanted_file == "tokenizer.json" and TEKKEN in remote.names:
                _download_tekken_if_needed(remote, new.folder)
            _download(remote, wanted_file, new.folder.path)
    except (HubFailure, Unwritable) as failure:
        if cached is None:
            raise
        if unknown:
            accepted = constants.HF_HUB_OFFLINE or old.lacks_records()
            _report_unknown(name, unknown, failure, accepted)
        return cached
    if revision != remote.commit:
        with contextlib.suppress(Unwritable):
            store(cache / "refs" / revision, remote.commit.encode())
    header = new.folder.header_of(file) if file else None
    return header or new.folder.path


def _report_unknown(name: str, unknown: list[str], failure: LoadError, accepted: bool) -> None:
    """A warning if a cache with gaps is `accepted` and has the main config. Otherwise an error."""
    gaps = f"The cached copy of {name} lacks {', '.join(unknown)}"
    if not accepted or "tokenizer_config.json" in unknown:
        raise LoadError(f"{gaps}, so its template or end ids could be wrong. {failure}") from None
    import logging  # Only a hub load needs it, and the hub's own library has imported it.

    advice = "If the model has such files, load it once with the hub in reach."
    logging.getLogger("tokenlane").warning("%s. %s", gaps, advice)


def _usual_files(file: str | None) -> list[str]:
    """Every file that `_wanted` could choose and whose name is known beforehand."""
    if file:
        return [file]
    vocabularies = [name for loader in LOADERS for name in loader.files]
    weights = [*layout.WEIGHT_INDEXES, layout.WEIGHTS]
    others = [_ADDED_TOKENS, _VIDEO_CONFIG, layout.SENTENCE_MODULES]
    return [*layout.CONFIGS, *vocabularies, *others, *weights]


def _wanted(repository: str, names: set[str], file: str | None, inspecting: bool) -> list[str]:
    """The vocabulary is last, so that a download that broke off never looks complete."""
    names = set(filter(_SAFE_PATH.fullmatch, names))
    if file and file not in names:
        raise LoadError(f"{repository} has no file {file}. Check the name.")
    vocabulary = [file] if file else list(vocabulary_files(names))
    if not vocabulary and not inspecting:
        refuse_unread_vocabulary(repository, names)
    if not vocabulary and names.isdisjoint(layout.CONFIGS):
        raise LoadError(f"{repository} has no tokenizer and no configs. Name a language model.")
    if any(map(layout.is_gguf, vocabulary)):
        projector = layout.projector_of(vocabulary[0], names) if inspecting else None
        return [projector, *vocabulary] if projector else vocabulary
    wanted = [*layout.CONFIGS, *filter(layout.NAMED_TEMPLATE.fullmatch, names)]
    if "tokenizer.json" not in names:
        wanted.append(_ADDED_TOKENS)
    if inspecting:
        wanted += [_VIDEO_CONFIG, layout.SENTENCE_MODULES]
        wanted += [name for name in (*layout.WEIGHT_INDEXES, layout.WEIGHTS) if name in names][:1]
    return [name for name in wanted if name in names] + vocabulary


def _download_tekken_if_needed(remote: "Repository", folder: Folder) -> None:
    """Beside a tokenizer.json, it is read only to choose a template for a model that has none."""
    if not read_templates(folder, folder.json("tokenizer_config.json")):
        _download(remote, TEKKEN, folder.path)


def _download(remote: "Repository", name: str, snapshot: Path) -> None:
    if Folder(snapshot).header_of(name):
        return
    read = partial(remote.read, name)
    if layout.is_gguf(name):
        store(snapshot / (name + layout.HEADER), header_bytes(read, name))
    elif name == layout.WEIGHTS:
        store(snapshot / (name + layout.HEADER), safetensors_header(read, name))
    else:
        store(snapshot / name, read())
