"""The tools of a Messages request, as a chat's functions."""

import json

import msgspec
from msgspec import Raw, Struct

from tokenlane.api.fields import Object
from tokenlane.api.ignored import FIELDS_HEADER, TOOLS_HEADER
from tokenlane.api.json_parts import encode
from tokenlane.api.reading import Fields, NoEffect, Reader, Unread, refusing
from tokenlane.api.toolbox import Offer, Tools, tools_of
from tokenlane.api.translation import allows_direct_calls, described, function_tool, object_schema

_TEXT = {"type": "string"}
_FILE_FIELDS: dict[str, Object] = {
    "path": _TEXT,
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "description": "For view: the first and the last line, from 1. -1 is the end.",
    },
    "file_text": _TEXT | {"description": "For create: the whole file."},
    "old_str": _TEXT | {"description": "For str_replace: text that the file has exactly once."},
    "new_str": _TEXT | {"description": "For str_replace: the new text."},
    "insert_line": {"type": "integer", "description": "For insert: the line before, or 0."},
    "insert_text": _TEXT | {"description": "For insert: the new text."},
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDITOR = "View a file or a folder, create a file, or edit one."
# Claude knows these tools by their types, and the client runs them. Other models need a schema.
# A whole type is looked up first, and then the type without its date.
_BUILT_IN: dict[str, tuple[str, Object]] = {
    "bash": (
        "Run a command in a bash session, which keeps its state between calls.",
        object_schema(
            [],
            command=_TEXT,
            restart={"type": "boolean", "description": "Start a new session instead."},
        ),
    ),
    "text_editor": (
        _EDITOR,
        object_schema(
            ["command", "path"], command=_TEXT | {"enum": _FILE_COMMANDS}, **_FILE_FIELDS
        ),
    ),
    "memory": (
        "Keep notes for later conversations, as files under /memories. View that folder first.",
        object_schema(
            ["command"],
            command=_TEXT | {"enum": [*_FILE_COMMANDS, "delete", "rename"]},
            **_FILE_FIELDS,
            old_path=_TEXT | {"description": "For rename, in place of path."},
            new_path=_TEXT | {"description": "For rename."},
        ),
    ),
    "wait": (
        "Wait until a call that is still running has a result.",
        object_schema([], timeout_seconds={"type": "integer"}),
    ),
}
_BUILT_IN["text_editor_20241022"] = _BUILT_IN["text_editor_20250124"] = (
    _EDITOR,
    object_schema(
        ["command", "path"],
        command=_TEXT | {"enum": [*_FILE_COMMANDS, "undo_edit"]},
        **_FILE_FIELDS | {"new_str": _TEXT | {"description": "For str_replace and insert."}},
    ),
)


class ToolKind(Struct):
    type: str | None = None
    name: str = ""


class AnthropicTool(Fields):
    refused = refusing("allowed_callers", advice='Allow "direct".', unless=allows_direct_calls)

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Object | None = None
    input_examples: list[Object] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None
    # That of the editor, and that of the tool that waits.
    max_characters: int | None = None
    max_wait_seconds: int | None = None
    cache_control: NoEffect = None


_TOOLS = Reader[AnthropicTool](AnthropicTool, "tools")


def translate_anthropic_tools(tools: bytes) -> Tools:
    offers = []
    hosted = []
    has_search = False
    unread = Unread()
    for given in msgspec.json.decode(tools, type=list[Raw] | None) or ():
        if offer := offer_of(given, unread):
            offers.append(offer)
        else:
            kind = msgspec.json.decode(given, type=ToolKind)
            hosted.append((TOOLS_HEADER, kind.name or kind.type or ""))
            has_search = has_search or str(kind.type).startswith("tool_search_tool")
    ignored = [(FIELDS_HEADER, name) for name in unread.ignored]
    return tools_of(offers, (*ignored, *hosted), has_hosted_search=has_search)


def offer_of(given: bytes | Raw, unread: Unread) -> Offer | None:
    """None for a tool that only Anthropic's servers or Anthropic's models can use."""
    kind = msgspec.json.decode(given, type=ToolKind).type or "custom"
    built_in = _BUILT_IN.get(kind) or _BUILT_IN.get(kind.rpartition("_")[0])
    if kind != "custom" and not built_in:
        return None
    tool = _TOOLS.read(given, unread)
    description, schema = built_in or (tool.description, tool.input_schema)
    if not tool.name or schema is None:
        raise ValueError("each tool needs a name and an input_schema.")
    more = []
    if tool.max_characters is not None:
        more.append(f"A view shows at most {tool.max_characters} characters.")
    if tool.max_wait_seconds is not None:
        more.append(f"A wait lasts at most {tool.max_wait_seconds} seconds.")
    if tool.input_examples:
        lines = [json.dumps(example, ensure_ascii=False) for example in tool.input_examples]
        more.append("\n".join(["Examples of its arguments:", *lines]))
    function = function_tool(tool.name, described(description, *more), schema, tool.strict)
    return Offer(
        tool.name,
        encode(function),
        is_deferred=bool(tool.defer_loading),
        is_eager=tool.eager_input_streaming,
    )
