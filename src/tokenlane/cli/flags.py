"""The flags that several commands share, and how a dataclass's fields become flags."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import CHAT_TEMPLATE_HELP, REVISION_HELP, flag_names, flags_of

ModelArgument = Annotated[
    str, Argument(help="A hub id, a folder, a tokenizer's file or a GGUF file.")
]
Revision = Annotated[str | None, Option(help=REVISION_HELP)]
ChatTemplate = Annotated[str | None, Option(help=CHAT_TEMPLATE_HELP)]
File = Annotated[Path | None, Option("--file", "-f", help="Read this file, not standard input.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

# The headings of the help, in their order.
_PANELS = (None, "Model", "HTTP", "Trust", "TLS", "Engine", "Training", "Pool")


def with_dataclass_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes a command's flags from its signature, and knows no dataclasses.

    So this gives it a signature in which each dataclass is replaced by its `flag` fields. The
    dataclass must be the parameter's default, whose values become the defaults of the flags.
    """
    plain: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.default):
            groups[parameter.name] = parameter.default
        else:
            plain.append(parameter)

    @wraps(command)
    def call(**typed: Any) -> None:
        for name, group in groups.items():
            values = {each.name: _read(each, typed.pop(each.name)) for each in flags_of(group)}
            typed[name] = type(group)(**values)
        command(**typed)

    flags = [(each, group) for group in groups.values() for each in flags_of(group)]
    flags.sort(key=lambda pair: _PANELS.index(pair[0].metadata["details"]["rich_help_panel"]))
    parameters = plain + [_parameter(each, getattr(group, each.name)) for each, group in flags]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _parameter(declared: Field[Any], default: object) -> inspect.Parameter:
    typed_as: Any = declared.type
    details = declared.metadata["details"]
    if typed_as == tuple[str, ...]:
        typed_as, default = list[str] | None, None
    elif typed_as == Mapping[str, Any] | None:
        typed_as = str | None
        details = details | {"metavar": "JSON"}
    annotation = Annotated[typed_as, Option(*flag_names(declared), **details)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(declared.name, keyword, default=default, annotation=annotation)


def _read(declared: Field[Any], typed: Any) -> object:
    if declared.type == tuple[str, ...]:
        typed = tuple(typed or ())
    read = declared.metadata["read"]
    if read is None or typed is None:
        return typed
    try:
        return read(typed)
    except InvalidInput as error:
        raise InvalidInput(f"{flag_names(declared)[0]}: {error}") from None
