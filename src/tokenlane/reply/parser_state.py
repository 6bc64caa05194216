"""All that a parser knows, as plain values that can be saved."""

from typing import Annotated

import msgspec

from tokenlane.reply.arguments.elements import Elements
from tokenlane.reply.arguments.envelope import Envelope
from tokenlane.reply.arguments.json_value import JsonValue
from tokenlane.reply.arguments.loose import Loose, Short
from tokenlane.reply.arguments.value import Value
from tokenlane.reply.arguments.wrapper import Wrapper
from tokenlane.reply.rules import Mode

Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]
# A reader of all the arguments of a call.
Body = JsonValue | Envelope | Loose | Elements


class Unnamed(msgspec.Struct):
    """A call whose name is still to come: all its text, and the arguments among that."""

    is_weak: bool
    text: list[str]
    arguments: list[str] = []


class ParserState(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    mode: Mode = "opening"
    in_reasoning: bool = False
    has_reasoned: bool = False
    held: Short = ""
    # Whitespace to drop, if it comes next.
    padding: Short = ""
    # How many characters of the held text are the prompt's, and so are never sent.
    borrowed: Count = 0
    # Whether the calls come as a JSON list, and not in the format's own way.
    in_json_list: bool = False
    # The open call.
    name: str = ""
    has_arguments: bool = False
    unnamed: Unnamed | None = None
    body: Body | None = None
    wrapper: Wrapper | None = None
    # The declared keys that the call has had, and its open value.
    keys: list[str] = []
    value: Value | None = None
    # Closers of the call, met inside the value. What follows them tells if they are its text.
    closers: Short = ""
    # Whether the value holds a closer as text. If its own is then missing, its end is unknown.
    is_doubtful: bool = False
