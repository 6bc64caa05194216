"""Tools that a record has both in its system text and in `tools`.

The template lists `tools`, and says how its model calls them. So the copies in the text are taken
out, and with them Hermes' stock instructions. All other words of the text stay.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenlane.datasets.calls import json_or_python
from tokenlane.datasets.turns import role_of
from tokenlane.errors import InvalidInput
from tokenlane.tools import Tool, function_of, tool_name

_OBJECT_START = re.compile(r"""\{\s*["'](?:type|function|name|description|parameters)["']\s*:""")
_STRING_OR_BRACE = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[{}]""", re.DOTALL)
_TAGGED_LIST = re.compile(r"<tools>\s*[\[{](?:(?!</?tools>).)*+</tools>", re.DOTALL)
# It stands where a tool was. No valid text has half of a surrogate pair.
_GAP = "\udfff"
_GAPS = rf"{_GAP}(?:[\s,]*+{_GAP})*+"
_BRACKETED_GAPS = rf"(?:\[\s*+{_GAPS}\s*+\]|{_GAPS})"
# These are tried in order: a list that is now empty, then gaps beside the tools that stay.
_LEFT_BEHIND = re.compile(
    rf"<tools>\s*+{_BRACKETED_GAPS}\s*+</tools>\s*|\[\s*+{_GAPS}\s*+\]\s*"
    rf"|,\s*+{_GAPS}(?=\s*+\])|{_GAPS},?\s*"
)
# The sentences in which Hermes' data sets introduce the list, and ask for Hermes' form of a call.
_STOCK_SENTENCES = (
    r"You are a function calling AI model\.",
    r"You are provided with function signatures within (?:<tools> </tools> )?XML tags[.:]",
    r"You may call one or more functions to assist with the user query\.",
    r"Don't make assumptions about what values to plug into functions\.",
    r"Here are the available tools:",
    r"Use the following pydantic model json schema for each tool call you will make: "
    r"\{[^\n<]{0,400}\}",
    r"For each function call,? return a json object with function name and arguments within "
    r"(?:<tool_call> </tool_call> )?(?:XML )?tags[\w\s]{0,40}: "
    r"<tool_call>.{0,200}?</tool_call>",
)
_STOCK = re.compile(
    "|".join(sentence.replace(" ", r"\s*+") + r"\s*" for sentence in _STOCK_SENTENCES), re.DOTALL
)


def without_listed_tools(messages: list[Any], tools: list[Tool]) -> list[Any]:
    """A system message that said nothing else is left out."""
    functions = {tool_name(tool): function_of(tool) for tool in tools}
    kept = []
    for message in messages:
        if role_of(message) in ("system", "developer") and message.get("content"):
            content = _content_without(message["content"], functions)
            if not content:
                continue
            message = message | {"content": content}
        kept.append(message)
    return kept


def _content_without(content: object, functions: dict[str, Tool]) -> object:
    match content:
        case str():
            return _text_without(content, functions)
        case {"text": str(text)} if text and isinstance(content, dict):
            rest = _text_without(text, functions)
            return content | {"text": rest} if rest else ""
        case list():
            parts = [_content_without(part, functions) for part in content]
            return [part for part in parts if part != ""]
    return content


def _text_without(text: str, functions: dict[str, Tool]) -> str:
    if _GAP in text:
        return text  # The renderer says what is wrong with it.
    pieces = []
    at = 0
    has_other_tools = False
    for start, end, function in _definitions(text):
        if function["name"] not in functions:
            has_other_tools = True
            continue
        if not _is_within(function, functions[function["name"]]):
            raise _disagreement(function["name"])
        pieces.append(text[at:start])
        at = end
    rest = _LEFT_BEHIND.sub("", _GAP.join([*pieces, text[at:]]))
    _check_none_is_left(rest, functions)
    if not pieces:
        return text
    # The tools that stay in the text still need their instructions.
    return (rest if has_other_tools else _STOCK.sub("", rest)).strip()


def _definitions(text: str) -> Iterator[tuple[int, int, Tool]]:
    """Where each tool that is written as JSON or Python starts and ends, and its function."""
    at = 0
    while (found := _OBJECT_START.search(text, at)) and (end := _object_end(text, found.start())):
        at = end
        value = None
        with suppress(ValueError):
            value = json_or_python(text[found.start() : end])
        if isinstance(value, dict) and _is_definition(function_of(value)):
            yield found.start(), end, function_of(value)


def _object_end(text: str, start: int) -> int | None:
    depth = 0
    for found in _STRING_OR_BRACE.finditer(text, start):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 0:
            return found.end()
    return None


def _is_definition(function: object) -> bool:
    """An example of a call has a name too, but neither a description nor a schema."""
    match function:
        case {"name": str(), "description": _}:
            return True
        case {"name": str(), "parameters": {"type": "object"} | {"properties": dict()}}:
            return True
    return False


def _is_within(part: object, whole: object) -> bool:
    """Whether the whole says all that the part does. A table adds nulls to what it holds."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(_is_within(value, whole.get(key)) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) == len(whole) and all(map(_is_within, part, whole))
    return part is None or part == whole


def _check_none_is_left(text: str, functions: dict[str, Tool]) -> None:
    """A list in Hermes' tags may be too damaged to be read, and still name one of the tools."""
    for listed in _TAGGED_LIST.findall(text):
        for name in re.findall(r"""["']name["']\s*:\s*["']([^"']+)""", listed):
            if name in functions:
                raise _disagreement(name)


def _disagreement(name: str) -> InvalidInput:
    return InvalidInput(
        f'Its tool {name!r:.80} is both in its system text and in "tools", and the two do not '
        "read the same. Remove one of them."
    )
