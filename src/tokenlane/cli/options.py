"""Arguments and options that several commands take, and reading what they name."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenlane.errors import InvalidInput
from tokenlane.model.files import read_text
from tokenlane.tools.bulk_files import standard_input

Model = Annotated[str, Argument(help="A hub id, a folder, a tokenizer.json or a GGUF file.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub repository.")]
File = Annotated[Path | None, Option("--file", "-f", help="Read this file, not standard input.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ChatTemplate = Annotated[
    str | None, Option(help="A Jinja file, Jinja source, or the name of one of the model's own.")
]


def template_source(chat_template: str | None) -> str | None:
    if chat_template and os.path.isfile(chat_template):
        return read_text(Path(chat_template))
    return chat_template


def read_input(given: str | None, file: Path | None) -> str:
    """An argument, or else a file, or else standard input. Line ends are kept as they are."""
    if given is not None and file is not None:
        raise InvalidInput("Give the input as an argument or with --file, not both.", param="file")
    if given is not None and given != "-":
        return given
    try:
        return (file.read_bytes() if file else standard_input().read()).decode("utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}.", param="file") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{file or 'Standard input'} is not UTF-8 (byte {error.start}). Convert it to UTF-8.",
            param="file",
        ) from error
