"""From what a user names to a `Model`."""

import os
from pathlib import Path
from typing import NamedTuple

from tokenlane.errors import LoadError
from tokenlane.model import hub
from tokenlane.model.added_tokens import apply_config
from tokenlane.model.files import Folder, read_bytes
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.pipeline import Pipeline, parse_pipeline


class Model(NamedTuple):
    info: ModelInfo
    pipeline: Pipeline


def load_model(source: str, revision: str | None = None) -> Model:
    """`source` is a hub id, a folder or a file. A file brings the configs beside it."""
    path = Path(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        path = hub.fetch(source, revision)
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.exists():
        raise LoadError(f"{source} has no tokenizer.json. Name a model that has one.")
    folder = Folder(file.parent)
    config = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    pipeline = apply_config(parse_pipeline(read_bytes(file), str(file)), config)
    return Model(read_info(source, folder, config, pipeline), pipeline)
