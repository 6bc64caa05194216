"""All that a parser knows, as plain values that can be saved, and the conditions that read them."""

import re
from typing import Annotated

import msgspec

from tokenlane.reply.arguments.elements import Elements
from tokenlane.reply.arguments.json_text import Envelope, JsonValue, Wrapper
from tokenlane.reply.arguments.loose import Loose, Short
from tokenlane.reply.arguments.value import Value
from tokenlane.reply.rules import Mode
from tokenlane.reply.scanner import Rule
from tokenlane.tools import DeclaredTools

SavedCount = Annotated[int, msgspec.Meta(ge=0, le=2**32)]
# A reader of all the arguments of a call.
ArgumentsReader = JsonValue | Envelope | Loose | Elements
_NUMBER_AT_END = re.compile(r"(.*?)(\d+)")


class Unnamed(msgspec.Struct):
    """A call whose name is still to come: all its text, and the arguments among that."""

    is_weak: bool
    text: list[str]
    arguments: list[str] = []


class DraftedCalls(msgspec.Struct):
    """What may be calls inside reasoning. They count only if the reply ends with them."""

    # The state of a second parser, which reads the text as calls.
    trial: "ParserState"
    text: list[str] = []
    # How many characters of the text are the prompt's.
    borrowed: SavedCount = 0
    # The whitespace since the reasoning was closed.
    spaces: Short = ""


class ParserState(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    mode: Mode = "opening"
    in_reasoning: bool = False
    has_reasoned: bool = False
    # Whether the answer has the opener of reasoning as text, and not yet the closer.
    mentions_opener: bool = False
    draft: DraftedCalls | None = None
    held: Short = ""
    # Whitespace to drop, if it comes next.
    padding: Short = ""
    # How many characters of the held text are the prompt's, and so are never sent.
    borrowed: SavedCount = 0
    # The open call.
    name: str = ""
    has_arguments: bool = False
    unnamed: Unnamed | None = None
    body: ArgumentsReader | None = None
    wrapper: Wrapper | None = None
    # The declared keys that the call has had, and its open value.
    keys: list[str] = []
    value: Value | None = None
    # Closers of the call, met inside the value. What follows them tells if they are its text.
    closers: Short = ""
    # Whether the value holds a closer as text. If its own is then missing, its end is unknown.
    is_doubtful: bool = False


def holds(rule: Rule, match: re.Match[str], state: ParserState, tools: DeclaredTools) -> bool:
    match rule.when:
        case "plausible_name":
            name = match["name"]
            return name not in rule.not_named and (name in tools or not _is_prose(match))
        case "declared_name":
            return match["name"] in tools
        case "garbled_name":
            return ungarbled(match["name"], rule.namespace, tools) is not None
        case "new_key":
            key = key_of(match)
            return key in tools.keys_of(state.name) and key not in state.keys
        case "same_key":
            return state.keys[-1:] == [key_of(match)]
        case "whole_value":
            return state.value is not None and state.value.is_whole()
        case "not_text":
            return state.value is not None and not state.value.may_be_text()
        case "has_reasoned":
            return state.has_reasoned
        case "has_not_reasoned":
            return not state.has_reasoned
        case "mentions_opener":
            return state.mentions_opener
        case None:
            return True


def key_of(match: re.Match[str]) -> str:
    """A key may hold an apostrophe, so its slot also takes one that closes a quotation."""
    key = match["key"].strip()
    is_quoted = match.string.endswith("'", 0, match.start("key"))
    return key.removesuffix("'") if is_quoted else key


def ungarbled(header: str, namespace: str, tools: DeclaredTools) -> tuple[str, str | None] | None:
    """The one tool that a header such as `functions_find_1` can mean, and the call's number.

    Models copy such headers from ids whose punctuation a client has replaced or removed.
    """
    numbered = (re.fullmatch(r"(.*)[\W_](\d+)", header), _NUMBER_AT_END.fullmatch(header))
    parted, joined = ((found[1], found[2]) if found else None for found in numbered)
    for text, number in filter(None, (parted, (header, None), joined)):
        if text in tools:
            return text, number
        spellings = (_letters(text), _letters(text).removeprefix(_letters(namespace)))
        names = [name for name in tools if _letters(name) in spellings]
        names = [name for name in names if text.endswith(name)] or names
        if len(names) == 1:
            return names[0], number
    return None


def _is_prose(match: re.Match[str]) -> bool:
    """As in `<tool_call> and </tool_call>`, or `<tool_call>...</tool_call>`."""
    start, end = match.span("name")
    stands_apart = match.string[start - 1 : start] == match.string[end : end + 1] == " "
    return stands_apart or not _letters(match["name"])


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))
