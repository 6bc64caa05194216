"""From what a user names to a `Model`."""

import os
from pathlib import Path
from typing import NamedTuple

from tokenlane import forks
from tokenlane.errors import LoadError
from tokenlane.model import layout, mistral_files
from tokenlane.model.added_tokens import apply_config
from tokenlane.model.files import Config, Folder, open_ranges
from tokenlane.model.gguf.header import MAGIC, read_metadata
from tokenlane.model.gguf.load import load_gguf
from tokenlane.model.info import ModelInfo, read_info, read_templates
from tokenlane.model.loaders import (
    LOADERS,
    loader_for,
    main_file,
    refuse_unread_vocabulary,
    vocabulary_files,
)
from tokenlane.model.older_files import refuse_remote_code
from tokenlane.model.pipeline import Pipeline


class Model(NamedTuple):
    info: ModelInfo
    pipeline: Pipeline


def load_model(source: str, revision: str | None = None) -> Model:
    """`source` is a hub id, a folder or a file."""
    folder, file = locate(source, revision)
    if file is None:
        raise no_vocabulary(source, folder)
    return read_model(source, file)


def no_vocabulary(source: str, folder: Folder) -> LoadError:
    """The error for a folder that has none of the files in `LOADERS`."""
    try:
        refuse_unread_vocabulary(source, folder.names())
        refuse_remote_code(source, tokenizer_config(folder))
    except LoadError as error:
        return error
    others = ", ".join(" with ".join(loader.files) for loader in LOADERS[1:])
    return LoadError(
        f"{source} has no tokenizer.json, and no tokenizer files of another kind that tokenlane "
        f"reads: {others} or GGUF. Name a model that has one."
    )


def locate(
    source: str, revision: str | None, *, inspecting: bool = False
) -> tuple[Folder, Path | None]:
    """A model's folder, and the file that holds its vocabulary, if there is one."""
    if "\0" not in source and os.path.exists(os.path.expanduser(source)):
        path = Path(os.path.expanduser(source))
    else:
        with forks.held_off():
            from tokenlane.model import hub  # huggingface-hub is slow to import.

        path = hub.fetch(source, revision, inspecting=inspecting)
    if not path.is_dir():
        if layout.is_gguf(path.name) and layout.is_quantization(path.parent.name):
            return Folder(path.parents[1]), path
        return Folder(path.parent), main_file(path)
    names = vocabulary_files(Folder(path).names())
    return Folder(path), path / names[0] if names else None


def read_model(name: str, file: Path) -> Model:
    """A GGUF file stands alone. Any other brings the configs beside it."""
    if holds_gguf(file):
        return Model(*load_gguf(name, read_metadata(file)))
    folder = Folder(file.parent)
    pipeline, config = loader_for(file).read(file, tokenizer_config(folder))
    # Without a template of its own, a Mistral model follows the version in its tekken file.
    has_both = file.name == "tokenizer.json" and folder.has(mistral_files.TEKKEN)
    if has_both and not read_templates(folder, config):
        config |= mistral_files.tekken_chat_settings(folder.path / mistral_files.TEKKEN)
    pipeline = apply_config(pipeline, config)
    return Model(read_info(name, folder, config, pipeline.added_tokens), pipeline)


def holds_gguf(file: Path) -> bool:
    """Ollama's files, and the hub cache's blobs, have no suffix."""
    with open_ranges(file) as read:
        return layout.is_gguf(file.name) or read(0, len(MAGIC)) == MAGIC


def tokenizer_config(folder: Folder) -> Config:
    return folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
