"""OpenAI's built-in tools that the client runs. Other models need each as a function."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.api.translation import object_schema

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_INTEGER = {"type": "integer"}


class _Shell(Struct):
    commands: list[str] | str
    timeout_ms: int | None = None
    max_output_length: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.commands, str):
            self.commands = [self.commands]


class _LocalShell(Struct, tag="exec"):
    command: list[str]
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    working_directory: str | None = None


class _Patch(Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    def __post_init__(self) -> None:
        if self.type == "delete_file":
            self.diff = None
        elif self.diff is None:
            raise ValueError("It needs a diff.")


class BuiltIn(NamedTuple):
    description: str
    parameters: Object
    # The field of a call's item that holds the arguments, and their type there.
    key: str
    arguments: Any
    # The item's other fields.
    more: Object
    id_prefix: str

    def item_fields(self, arguments: str) -> Object | None:
        """None if the model's arguments do not fit."""
        try:
            value = msgspec.json.decode(arguments, type=self.arguments, strict=False)
        except (ValueError, RecursionError):
            return None
        return {self.key: msgspec.to_builtins(value), **self.more}


# By their types, which are also their names in the prompt.
BUILT_IN = {
    "shell": BuiltIn(
        "Run shell commands in order, and get the output of each.",
        object_schema(
            ["commands"], commands=_TEXTS, timeout_ms=_INTEGER, max_output_length=_INTEGER
        ),
        "action",
        _Shell,
        {"environment": None},
        "sh",
    ),
    "local_shell": BuiltIn(
        "Run one program. The command is a list of its name and its arguments.",
        object_schema(["command"], command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
        "action",
        _LocalShell,
        {},
        "lsh",
    ),
    "apply_patch": BuiltIn(
        'Create, update or delete one file. In the diff of a new file, each line begins with "+". '
        'In that of an update, a line "@@" begins each hunk, whose lines begin with " " if they '
        'stay, "-" if they go, and "+" if they are new. A deletion has no diff.',
        object_schema(
            ["type", "path"],
            type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
        "operation",
        _Patch,
        {},
        "apc",
    ),
    "tool_search": BuiltIn(
        "Search for more tools. You can then call those that it finds.",
        object_schema(["query"], query=_TEXT),
        "arguments",
        Object,
        {"execution": "client"},
        "tsc",
    ),
}
