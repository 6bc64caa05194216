"""Raw text to reasoning, content and tool calls. `machine.py` lists the modes.

Nothing that a model writes makes it raise. A call that breaks off before its name is complete
is text. After that it is a call, and what cannot be read stays in its arguments as written.
"""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from json.encoder import encode_basestring
from typing import Any, Literal

from tokenlane.reply.arguments.envelope import Envelope
from tokenlane.reply.arguments.json_value import JsonValue
from tokenlane.reply.arguments.loose import Loose
from tokenlane.reply.arguments.schema import allowed_types, parameters_by_name
from tokenlane.reply.arguments.value import Value
from tokenlane.reply.machine import FALLS_TO, Machine
from tokenlane.reply.parser_state import ParserState, Unnamed
from tokenlane.reply.scanner import SPACES, Marker

# A call begins with an "id" piece and a "name" piece. The text of a piece is raw.
Kind = Literal["content", "reasoning", "id", "name", "arguments"]
Piece = tuple[Kind, str]

_TYPES = {"string": ["string"], "json": ["array", "boolean", "null", "number", "object"]}
_IN_CALL = ("body", "pairs", "value", "last_value", "broken")
_ESCAPED = frozenset('"\\' + "".join(map(chr, range(32))))
_JSON_SYNTAX = frozenset('"{}[]<`')


class Parser:
    def __init__(self, machine: Machine, tools: Sequence[Any]) -> None:
        self.machine = machine
        self._scanners = machine.scanners
        self._format = machine.format
        self._tools = tools
        self.state = ParserState()
        self.pieces: list[Piece] = []

    def feed(self, text: str, final: bool = False) -> None:
        state = self.state
        text, state.held = state.held + text, ""
        while text := self._unpad(text) if state.padding else text:
            text = self._read(state.body, text) if state.body else self._scan(text, final)

    def finish(self, is_complete: bool) -> None:
        """`is_complete` if the model ended the reply itself, so that a call may be closed."""
        state = self.state
        if state.mode == "value":
            state.mode = "last_value"
        self.feed("", final=True)
        if state.unnamed:
            self._abandon(state.unnamed)
        elif isinstance(state.body, Envelope):
            self._write(state.body.flush(self._format))
        elif reader := state.body or state.value:
            self._write(reader.flush())
        if is_complete:
            self._end_call()

    @property
    def in_call(self) -> bool:
        return self.state.mode in _IN_CALL and not self.state.unnamed

    def go_to(self, state: ParserState) -> bool:
        """Take over a state from outside, and say whether this parser can go on from it."""
        self.state = state
        if state.in_json_list and not self.machine.json_list:
            return False
        self._read_as_json_list(state.in_json_list)
        if state.mode == "body":
            return state.body is not None and self.machine.parse_tools
        return state.mode in self._scanners and not (state.body or state.unnamed)

    def forget(self) -> None:
        """Drop the open call and whatever is held back."""
        self.state = ParserState(mode="content")

    def passage(self) -> tuple[Kind, frozenset[str]] | None:
        """If text now passes through unchanged: as what, and which characters end that."""
        state = self.state
        if state.held or state.padding or state.borrowed or state.unnamed:
            return None
        if state.mode == "content" or state.mode == "reasoning":
            return state.mode, self._scanners[state.mode].first_chars
        if state.mode == "value" and state.value and state.value.is_string:
            return "arguments", self._chars_ending_value
        body = state.body
        if isinstance(body, Loose) and body.open_quote and not body.held:
            return "arguments", _ESCAPED | {body.open_quote[0]}
        if isinstance(body, Envelope):
            body = body.item if body.passing else None
        if isinstance(body, JsonValue) and (body.in_string or body.depth) and not body.escaped:
            return "arguments", _ESCAPED if body.in_string else _JSON_SYNTAX
        return None

    @cached_property
    def _chars_ending_value(self) -> frozenset[str]:
        return _ESCAPED | self._scanners["value"].first_chars

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return parameters_by_name(self._tools)

    def _unpad(self, text: str) -> str:
        state = self.state
        if " " in state.padding:
            rest = text.lstrip(SPACES)
        else:
            rest = text[: len(state.padding)].lstrip("\n") + text[len(state.padding) :]
            state.padding = state.padding[len(text) :]
        if rest:
            state.padding = ""
        return rest

    def _scan(self, text: str, final: bool) -> str:
        """Take one step, and give the text that is left."""
        state = self.state
        end, found = self._scanners[state.mode].find(text, final)
        if end and state.mode in FALLS_TO:
            state.mode = FALLS_TO[state.mode]
            return text
        if end:
            self._emit(text[:end])
        if found:
            self._act(*found)
            return text[found[1].end() :]
        state.held = text[end:]
        return ""

    def _emit(self, text: str) -> None:
        state = self.state
        if state.value:
            self._write(state.value.write(text))
        elif state.mode == "broken":
            self._write(text)
        else:
            text, state.borrowed = text[state.borrowed :], max(state.borrowed - len(text), 0)
            self.pieces.append(("reasoning" if state.in_reasoning else "content", text))

    def _act(self, marker: Marker, match: re.Match[str]) -> None:
        state = self.state
        if marker.action == "json_list":
            self._read_as_json_list(True)
        if marker.action in ("call", "json_list"):
            self._end_call()
            self._begin_call(marker, match)
            return
        state.padding, state.borrowed = marker.padding, 0
        match marker.action:
            case "think":
                state.mode, state.in_reasoning = "thinking", True
            case "answer":
                state.mode, state.in_reasoning = "opening", False
            case "pair":
                self._begin_value(match["key"].strip(), marker.body)
            case "end_value":
                self._write(state.value.close() if state.value else "")
                state.mode, state.value, state.padding = "pairs", None, " "
            case "close" | "leave":
                self._end_call()
                state.mode, state.padding = "between" if marker.action == "close" else "after", " "

    def _read_as_json_list(self, is_list: bool) -> None:
        machine = self.machine.json_list if is_list and self.machine.json_list else self.machine
        self._scanners = machine.scanners
        self._format = machine.format
        self.state.in_json_list = is_list

    def _begin_call(self, marker: Marker, match: re.Match[str]) -> None:
        state, slots = self.state, match.groupdict()
        state.unnamed = Unnamed(marker.is_weak, [match[0]])
        if marker.body == "call":
            state.mode, state.body = "body", Envelope()
        elif not self._announce(state.unnamed, slots["name"], slots.get("id")):
            self._abandon(state.unnamed)
        elif marker.body == "pairs":
            state.mode, state.padding = "pairs", " "
        elif marker.body == "arguments":
            state.mode, state.body, state.padding = "body", JsonValue(), " "
        else:
            state.mode, state.body = "body", Loose(self.machine.quote, "{", wants_key=True)
            self._write("{")

    def _announce(self, unnamed: Unnamed, name: str, given_id: str | None = None) -> bool:
        if unnamed.is_weak and name not in self._parameters:
            return False
        state, own_id = self.state, given_id or secrets.token_hex(5)[:9]
        call_id = self._format.call_id.replace("{id}", own_id).replace("{name}", name)
        self.pieces += [("id", call_id), ("name", name)]
        state.name, state.unnamed, state.has_arguments = name, None, False
        state.in_reasoning, state.borrowed = False, 0
        self._write("".join(unnamed.arguments))
        return True

    def _abandon(self, unnamed: Unnamed) -> None:
        state = self.state
        state.mode = "reasoning" if state.in_reasoning else "content"
        state.unnamed = state.body = None
        self._read_as_json_list(False)
        self._emit("".join(unnamed.text))

    def _read(self, body: JsonValue | Envelope | Loose, text: str) -> str:
        state = self.state
        if isinstance(body, Envelope):
            arguments, rest = body.read(text, self._format)
            if unnamed := state.unnamed:
                unnamed.arguments.append(arguments)
                if not (body.name and self._announce(unnamed, body.name)):
                    return self._wait_for_name(unnamed, text, rest, bool(body.name))
                arguments = ""
        else:
            arguments, rest = body.read(text)
        self._write(arguments)
        if rest is None:
            return ""
        state.mode, state.body = "broken", None
        if body.closed:
            self._end_call()
            state.mode, state.padding = "between", " "
        return rest

    def _wait_for_name(self, unnamed: Unnamed, text: str, rest: str | None, refused: bool) -> str:
        if rest is None and not refused:
            unnamed.text.append(text)
            return ""
        # It was no call. The newest text is read again, since it may hold the next marker.
        self._abandon(unnamed)
        return text

    def _begin_value(self, key: str, body: str) -> None:
        state = self.state
        types = _TYPES.get(body) or allowed_types(self._parameters.get(state.name), key)
        state.mode, state.value = "value", Value(types)
        lead = ", " if state.has_arguments else "{"
        self._write(f"{lead}{encode_basestring(key)}: {state.value.open()}")

    def _end_call(self) -> None:
        state = self.state
        if self.in_call and not state.has_arguments:
            self._write("{}")
        elif state.mode == "pairs":
            self._write("}")
        state.name, state.has_arguments = "", False

    def _write(self, arguments: str) -> None:
        if arguments:
            self.state.has_arguments = True
            self.pieces.append(("arguments", arguments))
