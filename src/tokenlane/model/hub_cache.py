"""One repository's part of the Hugging Face cache, which other libraries read and fill too."""

import contextlib
import uuid
from collections.abc import Iterable
from pathlib import Path

from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.files import Folder
from tokenlane.model.loaders import vocabulary_files


class Unwritable(LoadError):
    """The cache is full or read-only."""


class Snapshot:
    """The cached files of one commit. Any of them may be missing."""

    def __init__(self, repository: Path, commit: str) -> None:
        self.folder = Folder(repository / "snapshots" / commit)
        # An empty file in here says that the commit has no file of that name.
        self._absent = Folder(repository / ".no_exist" / commit)

    @classmethod
    def of_revision(cls, repository: Path, revision: str) -> "Snapshot":
        with contextlib.suppress(OSError, ValueError):
            revision = (repository / "refs" / revision).read_text().strip()
        return cls(repository, revision)

    def source(self, file: str | None, inspecting: bool) -> Path | None:
        """The file or folder to load, if its vocabulary is here."""
        if file:
            return self.folder.header_of(file)
        names = self.folder.names()
        has_vocabulary = layout.gguf_models(names) or vocabulary_files(names)
        if has_vocabulary or (inspecting and "config.json" in names):
            return self.folder.path
        return None

    def unknown_configs(self) -> list[str]:
        """Files that matter to the model, and are neither here nor known to be absent."""
        names = self.folder.names()
        if not vocabulary_files([name for name in names if not layout.is_gguf(name)]):
            return []  # A GGUF file needs no configs, and an inspection no tokenizer.
        needed = ["tokenizer_config.json", "config.json", "generation_config.json"]
        has_template = "chat_template" in self._config("tokenizer_config.json")
        if not (has_template or "chat_template.json" in names):
            needed.append("chat_template.jinja")
        if "vision_config" in self._config("config.json") and "processor_config.json" not in names:
            needed.append("preprocessor_config.json")
        return [name for name in needed if name not in names and not self._absent.has(name)]

    def lacks_records(self) -> bool:
        """Whether it was filled by a program that records no absent files, such as 0.1.0.

        The hub library does record them, and keeps its files as links into `blobs`.
        """
        blobs = self.folder.path.parents[1] / "blobs"
        return not (self._absent.path.exists() or blobs.exists())

    def record_absent(self, names: Iterable[str]) -> None:
        with contextlib.suppress(Unwritable):
            for name in names:
                if not self._absent.has(name):
                    store(self._absent.path / name, b"")

    def _config(self, name: str) -> dict[str, object]:
        """Empty if the file is damaged, which the loader reports if it comes to use it."""
        with contextlib.suppress(LoadError):
            return self.folder.json(name)
        return {}


def store(path: Path, data: bytes) -> None:
    """Other processes see the whole file or none of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise Unwritable(
            f"Cannot write {path}: {error.strerror}. Set HF_HOME to a folder with room."
        ) from error
