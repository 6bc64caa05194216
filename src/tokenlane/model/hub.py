"""Which files of a hub repository are fetched, and when the Hugging Face cache is enough."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.downloads import DownloadError, Repository, store
from tokenlane.model.files import Config, Folder
from tokenlane.model.gguf.header import header_bytes
from tokenlane.model.info import read_sentence_files, read_templates
from tokenlane.model.loaders import LOADERS, refuse_unread_vocabulary, vocabulary_files
from tokenlane.model.mistral_files import TEKKEN
from tokenlane.model.modalities import safetensors_header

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
    name, file = match.groups()
    cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    old = _CachedCommit(cache, revision)
    cached = old.source(file, inspecting)
    missing = old.missing_files(name) if cached and not file else []
    try:
        is_whole = cached is not None and not missing
        remote = Repository(name, revision, cached=is_whole, usual=_usual_files(file))
        new = _CachedCommit(cache, remote.commit)
        for wanted in _wanted(name, remote.names, file, inspecting):
            if wanted == "tokenizer.json" and TEKKEN in remote.names and _needs_tekken(new.folder):
                _download(remote, TEKKEN, new.folder)
            _download(remote, wanted, new.folder)
            if wanted == layout.SENTENCE_MODULES:
                for settings in remote.existing(_sentence_files(new.folder)):
                    _download(remote, settings, new.folder)
    except DownloadError as failure:
        if cached is None:
            raise
        if missing:
            raise LoadError(
                f"The cached copy of {name} lacks {', '.join(missing)}, so its results could be "
                f"wrong. {failure} If the model needs no such file, give the folder in place of "
                f"the name: {cached}"
            ) from None
        return cached
    with suppress(DownloadError):  # A read-only cache that has the files is good enough.
        new.record_files(remote.names)
        if revision != remote.commit:
            store(cache / "refs" / revision, remote.commit.encode())
    header = new.folder.header_of(file) if file else None
    return header or new.folder.path


class _CachedCommit:
    """The files of a branch, a tag or a commit in the cache. Any of them may be missing."""

    def __init__(self, repository: Path, revision: str) -> None:
        commit = revision
        with suppress(OSError, ValueError):
            commit = (repository / "refs" / revision).read_text().strip()
        self.folder = Folder(repository / "snapshots" / commit)
        # An empty file in here says that the commit has no file of that name.
        self._absent = Folder(repository / ".no_exist" / commit)
        # Each of these names the commit's files. The hub library's has more than we know of them.
        self._librarys_listing = repository / "trees" / f"{commit}.json"
        self._our_listing = repository / "tokenlane" / f"{commit}.json"

    def source(self, file: str | None, inspecting: bool) -> Path | None:
        """The file or folder to load, if its vocabulary is here."""
        if file:
            return self.folder.header_of(file)
        names = self.folder.names()
        has_vocabulary = layout.gguf_models(names) or vocabulary_files(names)
        if has_vocabulary or (inspecting and "config.json" in names):
            return self.folder.path
        return None

    def missing_files(self, repository: str) -> list[str]:
        """Files that would change a result, and are neither here nor known to be absent."""
        names = self.folder.names()
        if not vocabulary_files([name for name in names if not layout.is_gguf(name)]):
            return []  # A GGUF file needs no configs, and an inspection no tokenizer.
        if listed := self._listed_files():
            needed = self._needed_of(repository, listed)
        else:
            needed = [name for name in self._usually_needed() if not self._absent.has(name)]
        return [name for name in needed if not self.folder.has(name)]

    def record_files(self, names: set[str]) -> None:
        if not self._listed_files():
            store(self._our_listing, json.dumps({"files": sorted(names)}).encode())

    def _listed_files(self) -> set[str]:
        """The names of the commit's files on the hub. Empty if the cache has no list of them."""
        for path in (self._librarys_listing, self._our_listing):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return set(map(str, json.loads(path.read_bytes())["files"]))
        return set()

    def _needed_of(self, repository: str, listed: set[str]) -> list[str]:
        """Those of the commit's files that loading it reads."""
        needed = _wanted(repository, listed, None, inspecting=False)
        if "config.json" in listed:
            needed = [name for name in needed if name != "params.json"]
        with suppress(LoadError):  # The loader reports a damaged file if it comes to use it.
            needed += _sentence_files(self.folder)
            if _needs_tekken(self.folder):
                needed.append(TEKKEN)
        return [name for name in dict.fromkeys(needed) if name in listed]

    def _usually_needed(self) -> list[str]:
        """With no list of the commit's files, those that are here tell which others to expect."""
        needed = ["tokenizer_config.json", "config.json", "generation_config.json"]
        settings = self._config("tokenizer_config.json")
        if settings and "eos_token" not in settings:
            needed.append("special_tokens_map.json")
        if not ("chat_template" in settings or self.folder.has("chat_template.json")):
            needed.append("chat_template.jinja")
        has_images = "vision_config" in self._config("config.json")
        if has_images and not self.folder.has("processor_config.json"):
            needed.append("preprocessor_config.json")
        return needed

    def _config(self, name: str) -> Config:
        """Empty if the file is damaged, which the loader reports if it comes to use it."""
        with suppress(LoadError):
            return self.folder.json(name)
        return {}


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
    wanted.append(layout.SENTENCE_MODULES)
    if "tokenizer.json" not in names:
        wanted.append(_ADDED_TOKENS)
    if inspecting:
        wanted.append(_VIDEO_CONFIG)
        wanted += [name for name in (*layout.WEIGHT_INDEXES, layout.WEIGHTS) if name in names][:1]
    return [name for name in wanted if name in names] + vocabulary


def _needs_tekken(folder: Folder) -> bool:
    """Beside a tokenizer.json, it is read only to choose a template for a model that has none."""
    return not read_templates(folder, folder.json("tokenizer_config.json"))


def _sentence_files(folder: Folder) -> list[str]:
    """The files that the folder's modules.json leads to, if it has one."""
    modules = read_sentence_files(folder).get(layout.SENTENCE_MODULES)
    return [] if modules is None else layout.sentence_files(modules)


def _download(remote: Repository, name: str, folder: Folder) -> None:
    """Of a file with weights, only the metadata at its start is fetched."""
    if folder.header_of(name):
        return
    read = partial(remote.read, name)
    if layout.is_gguf(name):
        store(folder.path / (name + layout.HEADER), header_bytes(read, name))
    elif name == layout.WEIGHTS:
        store(folder.path / (name + layout.HEADER), safetensors_header(read, name))
    else:
        remote.download(name)
