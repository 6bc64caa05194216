"""Fetching a hub repository's small files into the Hugging Face cache."""

import re
from pathlib import Path

from tokenlane.errors import LoadError

_REPOSITORY_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SMALL_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def fetch(repository: str, revision: str | None) -> Path:
    """The cached folder of a repository. With no network, the cache alone is used."""
    if not _REPOSITORY_ID.fullmatch(repository):
        raise LoadError(
            f"{repository!r} is no file or folder, and no hub id such as 'owner/name'. "
            "Check the path."
        )
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=_SMALL_FILES))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise LoadError(
            f"{repository!r} is no file or folder, and cannot be fetched from the hub "
            f"({type(error).__name__}). Check the name, the revision and the network; "
            "for a private or gated model, set HF_TOKEN."
        ) from error
