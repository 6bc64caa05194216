"""Arguments and options that several commands take, and reading what they name."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenlane.cli.display import warn
from tokenlane.datasets.inputs import encoding_of, standard_input
from tokenlane.errors import InvalidInput
from tokenlane.model.files import Folder, read_text
from tokenlane.model.info import templates_by_name

Model = Annotated[str, Argument(help="A hub id, a folder, a tokenizer's file or a GGUF file.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub repository.")]
File = Annotated[Path | None, Option("--file", "-f", help="Read this file, not standard input.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ChatTemplate = Annotated[
    str | None, Option(help="A Jinja or JSON file, Jinja source, or one of the model's by name.")
]


def template_source(chat_template: str | None) -> str | None:
    if not chat_template or not os.path.isfile(chat_template):
        return chat_template
    path = Path(chat_template)
    if path.suffix.lower() != ".json":
        return read_text(path)
    # A chat_template.json or a tokenizer_config.json holds the template under a key.
    templates = templates_by_name(Folder(path.parent).json(path.name).get("chat_template"))
    if "default" not in templates:
        raise InvalidInput(f'{path} has no default "chat_template".', param="chat_template")
    return templates["default"]


def read_input(given: str | None, file: Path | None) -> str:
    """An argument, or else a file, or else standard input. Line ends are kept as they are."""
    if given is not None and file is not None:
        raise InvalidInput("Give the input as an argument or with --file, not both.", param="file")
    if given is not None and given != "-":
        if os.path.isfile(given):
            warn(f"{given} is taken as text. To read the file of that name, pass it with --file.")
        return given
    try:
        data = file.read_bytes() if file else standard_input().read()
        return data.decode(encoding_of(data))
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}.", param="file") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{file or 'Standard input'} is not UTF-8 (byte {error.start}). Convert it to UTF-8.",
            param="file",
        ) from error
